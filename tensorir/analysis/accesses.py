"""The reads and writes of a body, in terms of its loop variables. Signatures are not used."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tensorir import arith
from tensorir.analysis.effects import ALONE, Context, Reach, callee_of, effects_of
from tensorir.analysis.layouts import byte_range
from tensorir.analysis.memory import Memory, Placement, Pointer
from tensorir.analysis.reductions import Reduction, reduction_of
from tensorir.analysis.sites import CALL_WRITES, EFFECT, OPERANDS, RETEST, Site, walk
from tensorir.arith import Poly
from tensorir.ir import (
    HANDLE,
    INT64,
    Address,
    Binary,
    Block,
    Body,
    Broadcast,
    Buffer,
    Call,
    Expr,
    IntImm,
    Let,
    Load,
    PrimFunc,
    Ramp,
    Select,
    Stmt,
    Store,
    Var,
    While,
    calls,
)
from tensorir.ir.pointers import claimed_mask
from tensorir.ir.traverse import own_exprs


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    """A static read or write of `buffer[indices]`, executed whenever its site is reached.

    `buffer` is a base in `memory`, and may differ from the buffer that `node` names. A node that
    may reach several memories has one access for each. `lanes` are the variables that range over a
    vector or over a pointer's extent. `indices` is None if the element is unknown. `reduction` is
    set on the loads and stores of a commutative reduction's accumulators.
    """

    memory: Memory
    buffer: Buffer
    indices: tuple[Poly, ...] | None
    is_write: bool
    site: Site
    stmt: Stmt
    node: Store | Load | Call
    lanes: tuple[Var, ...] = ()
    reduction: Reduction | None = None

    @property
    def block(self) -> Block | None:
        return next((s for s in reversed(self.site.path) if isinstance(s, Block)), None)

    def commutes_with(self, other: Access) -> bool:
        """Whether the two may run in either order, though not concurrently."""
        return bool(
            self.reduction and other.reduction and self.reduction.commutes_with(other.reduction)
        )

    def under(self, node: Stmt) -> bool:
        return node is self.stmt or node in self.site.path

    def free(self, depth: int) -> list[Var]:
        """The variables that vary while the first `depth` entries of the time are fixed."""
        return [entry for entry in self.site.time[depth:] if isinstance(entry, Var)] + [*self.lanes]


def accesses_of(func: PrimFunc, context: Context = ALONE) -> list[Access]:
    """Without a context, calls to other functions are opaque and parameters do not alias."""
    return collect(func.body, Site.of(func, context=context))


def collect(body: Body, start: Site) -> list[Access]:
    return [access for stmt, site in walk(body, start) for access in own_accesses(stmt, site)]


def block_accesses(block: Block, site: Site) -> list[Access]:
    """The accesses of a block's init and body to memory that outlives it. `site` is its site."""
    bodies = [collect(body, site.inside(block, slot)) for slot, body in enumerate(block.bodies)]
    return [access for found in bodies for access in found if access.memory.born <= len(site.time)]


def by_memory(accesses: Iterable[Access]) -> dict[Memory, list[Access]]:
    groups: dict[Memory, list[Access]] = {}
    for access in accesses:
        groups.setdefault(access.memory, []).append(access)
    return groups


def own_accesses(stmt: Stmt, site: Site) -> Iterator[Access]:
    """A statement's own accesses. Its reads precede its writes and its nested bodies."""
    reduction = reduction_of(stmt, site.path[-1] if site.path else None)
    reduction = reduction if reduction and reduction.commutes else None
    for node, here in _evaluated(stmt, site):
        if isinstance(node, Load):
            is_running = reduction and node in reduction.running
            yield from _element(node, stmt, here, reduction if is_running else None)
        elif isinstance(node, Call) and node.op not in calls.LANEWISE:
            yield from _of_call(node, stmt, here)
    if isinstance(stmt, Store):
        yield from _element(stmt, stmt, site.at(EFFECT), reduction)


def calls_in(stmt: Stmt, site: Site) -> Iterator[tuple[Call, Site]]:
    return ((node, here) for node, here in _evaluated(stmt, site) if isinstance(node, Call))


def _evaluated(stmt: Stmt, site: Site) -> Iterator[tuple[Expr, Site]]:
    """Each node of a statement's expressions, bounds and shapes, with when it is evaluated."""
    roots, before = own_exprs(stmt), site.at(OPERANDS)
    if isinstance(stmt, While):  # Its condition is evaluated again after each iteration.
        yield from _nodes(roots, site.inside(stmt).at(RETEST))
    if isinstance(stmt, Block):  # Its other expressions are evaluated only if the predicate holds.
        yield from _nodes(roots[:1], before._replace(path=(*site.path, stmt)))
        if roots := tuple(expr for expr in roots[1:] if not expr.is_index):
            before = site.inside(stmt)._replace(time=before.time)
    yield from _nodes(roots, before)


def _nodes(roots: Sequence[Expr], start: Site) -> Iterator[tuple[Expr, Site]]:
    seen: dict[tuple[int, int], Site] = {}
    pending = [(root, start) for root in reversed(roots)]
    while pending:
        node, site = pending.pop()
        if node.is_index or (id(node), id(site)) in seen:
            continue
        seen[id(node), id(site)] = site
        if isinstance(node, Let) and node.var.dtype is HANDLE:
            site.scope.memory.bind(node.var, node.value, site.facts)
        yield node, site
        pending += reversed(operand_sites(node, site))


def operand_sites(node: Expr, site: Site) -> list[tuple[Expr, Site]]:
    """A node's operands, each with the conditions under which it is evaluated."""

    def lazily(operand: Expr, condition: Expr, holds: bool) -> tuple[Expr, Site]:
        return operand, site.given(condition, holds) if operand.children else site

    if isinstance(node, Select):
        condition, yes, no = node.children
        return [(condition, site), lazily(yes, condition, True), lazily(no, condition, False)]
    if isinstance(node, Binary) and node.op in ("and", "or"):
        op, parts = node.op, list[Expr]()
        while isinstance(node, Binary) and node.op == op:
            parts.append(node.b)
            node = node.a
        operands = [(node, site)]
        for part in reversed(parts):
            site = site.given(operands[-1][0], holds=op == "and")
            operands.append((part, site))
        return operands
    return [(child, site) for child in node.children]


def element_polys(node: Load | Store, site: Site) -> tuple[list[Poly], Site, tuple[Var, ...]]:
    """The indices as written, with the site and the lane variable that they need."""
    if node.predicate is not None:
        site = site.given(node.predicate)
    polys: list[Poly] = []
    lanes: tuple[Var, ...] = ()
    for index in node.indices:
        if isinstance(index, Ramp):
            lanes = (Var("lane", INT64),)
            site = site.ranging(lanes[0], Poly.of(0), Poly.of(index.lanes))
            base, stride = (arith.index_poly(part, site.facts) for part in index.children)
            polys.append(base + stride * arith.variable(lanes[0]))
        else:
            scalar = index.value if isinstance(index, Broadcast) else index
            polys.append(arith.index_poly(scalar, site.facts))
    return polys, site, lanes


def _element(
    node: Load | Store, stmt: Stmt, site: Site, reduction: Reduction | None
) -> Iterator[Access]:
    polys, site, lanes = element_polys(node, site)
    for place in site.placements(node.buffer):
        here = site if place.is_certain else site.assuming((None,))
        indices = place.locate(polys)
        yield Access(
            place.memory, place.base, indices, node is stmt, here, stmt, node, lanes, reduction
        )


def _of_call(call: Call, stmt: Stmt, site: Site) -> Iterator[Access]:
    memory = site.scope.memory
    reaches, touches_world = effects_of(call, memory.context)
    for position, reach in reaches.items():
        yield from through_pointer(call, position, reach, stmt, site)
    if touches_world and not _is_declared(call, site):
        for pointer in memory.unknown_pointers():
            yield from _through(pointer, Reach(calls.READ | calls.WRITE), call, stmt, site)


def _is_declared(call: Call, site: Site) -> bool:
    """Whether a call is external code that is trusted to do only what its block declares: it is
    passed a matched view, or it is an LLVM intrinsic in a block that has matched views."""
    if call.op == "call_llvm_intrin":
        return any(isinstance(stmt, Block) and stmt.match_buffers for stmt in site.path)
    is_foreign = callee_of(call) not in site.scope.memory.context.callees
    return is_foreign and any(x.view for arg in call.args for x in site.pointers(arg))


def through_pointer(
    call: Call, position: int, reach: Reach, stmt: Stmt, site: Site
) -> Iterator[Access]:
    for pointer in site.pointers(call.args[position]):
        yield from _through(pointer, reach, call, stmt, site)


def _through(
    pointer: Pointer, reach: Reach, call: Call, stmt: Stmt, site: Site
) -> Iterator[Access]:
    """Opaque code is assumed to stay inside a matched view, and to fill one that it writes. Through
    any other pointer it may access any element of that memory, or none."""
    mask, extent, fills = reach
    places: Sequence[Placement] = ()
    if pointer.view and (extent is None or is_whole_view(pointer, extent, site)):
        view, block = pointer.view
        is_opaque = extent is None and callee_of(call) not in site.scope.memory.context.callees
        mask = claimed_mask(block, view, mask & pointer.mask) if is_opaque else mask
        places = [x for x in site.placements(view) if x.memory == pointer.memory]
        extent, fills = view, fills or is_opaque
    elif extent is not None:
        places = [site.scope.memory.overlay(extent, pointer, site.facts, site.time)]
    else:
        mask &= pointer.mask
    base, regions = pointer.memory.owner, [every_element(x, extent, site) for x in places if extent]
    for n, (here, indices, lanes) in enumerate(regions or [(site, None, ())]):
        base = places[n].base if places else base
        if not (fills and pointer.is_certain and places[n].is_certain):
            here = here.assuming((None,))
        for bit, moment in (calls.READ, EFFECT), (calls.WRITE, CALL_WRITES):
            if mask & bit:
                is_write = bit == calls.WRITE
                yield Access(
                    pointer.memory, base, indices, is_write, here.at(moment), stmt, call, lanes
                )


def is_whole_view(pointer: Pointer, extent: Buffer, site: Site) -> bool:
    """Whether a buffer at a pointer covers exactly the bytes of the pointer's view."""
    if pointer.view is None or extent.strides:
        return False
    view = pointer.view[0]
    first = site.pointers(Address(view, (IntImm(0),) * len(view.shape)))[0].start
    dense = replace(view, strides=(), elem_offset=IntImm(0))
    ends = zip(byte_range(extent, site.facts), byte_range(dense, site.facts), strict=True)
    return all(pointer.start + mine == first + theirs for mine, theirs in ends)


def every_element(
    place: Placement, buffer: Buffer, site: Site
) -> tuple[Site, tuple[Poly, ...], tuple[Var, ...]]:
    """The site, the indices and the lanes of an access to all of a buffer."""
    lanes = tuple(Var("cell", INT64) for _ in buffer.shape)
    for lane, size in zip(lanes, buffer.shape, strict=True):
        site = site.ranging(lane, Poly.of(0), arith.index_poly(size, site.facts))
    return site, place.locate([*map(arith.variable, lanes)]), lanes
