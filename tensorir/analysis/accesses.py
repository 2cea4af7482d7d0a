"""Every read and write that a body makes, in terms of its loops. Signatures play no part."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensorir import arith
from tensorir.analysis.reductions import accumulation, selection, through_lets
from tensorir.analysis.sites import (
    BODY,
    CALL_WRITES,
    EFFECT,
    OPERANDS,
    RETEST,
    Memory,
    Site,
    offset,
    walk,
)
from tensorir.arith import Poly
from tensorir.ir import (
    INT64,
    Binary,
    Block,
    Body,
    Broadcast,
    Buffer,
    Call,
    Expr,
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
from tensorir.ir.pointers import claimed_mask, escaping_pointers
from tensorir.ir.traverse import own_exprs, subexprs


@dataclass(frozen=True, slots=True, eq=False)
class Access:
    """One place in the text that reads or writes `buffer[indices]` whenever its site is reached.

    Views are resolved. `lanes` are the variables that run over a vector or over what a pointer
    reaches. `indices` is None where the element is unknown. Accesses with the same `reduction`
    may be made in any order, though not at once.
    """

    memory: Memory
    buffer: Buffer
    indices: tuple[Poly, ...] | None
    is_write: bool
    site: Site
    stmt: Stmt
    node: Store | Load | Call
    lanes: tuple[Var, ...] = ()
    reduction: object = None

    @property
    def block(self) -> Block | None:
        return next((s for s in reversed(self.site.path) if isinstance(s, Block)), None)

    def under(self, node: Stmt) -> bool:
        return node is self.stmt or node in self.site.path

    def free(self, depth: int) -> list[Var]:
        """The variables that change while the first `depth` entries of the time do not."""
        return [entry for entry in self.site.time[depth:] if isinstance(entry, Var)] + [*self.lanes]


def accesses_of(func: PrimFunc) -> list[Access]:
    return collect(func.body, Site.of(func))


def collect(body: Body, start: Site) -> list[Access]:
    return [access for stmt, site in walk(body, start) for access in own_accesses(stmt, site)]


def block_accesses(block: Block, site: Site) -> list[Access]:
    """What a block's init and body do to memory that outlives it. `site` is the block's."""
    bodies = [collect(body, site.inside(block, slot)) for slot, body in enumerate(block.bodies)]
    return [access for found in bodies for access in found if access.memory.born <= len(site.time)]


def by_memory(accesses: Iterable[Access]) -> dict[Memory, list[Access]]:
    groups: dict[Memory, list[Access]] = {}
    for access in accesses:
        groups.setdefault(access.memory, []).append(access)
    return groups


def own_accesses(stmt: Stmt, site: Site) -> Iterator[Access]:
    """A statement reads all that it reads before it writes, and before its bodies run."""
    if isinstance(stmt, While):  # Its condition is read again after each iteration.
        again = site.inside(stmt)
        yield from _reads(stmt, [stmt.condition], again.at(RETEST))
    if isinstance(stmt, Block):  # All else that a block evaluates waits for its predicate.
        predicate, *others = own_exprs(stmt)
        before = site._replace(time=(*site.time, OPERANDS), path=(*site.path, stmt))
        yield from _reads(stmt, [predicate], before)
        if others := [expr for expr in others if not expr.is_index]:
            inside = site.inside(stmt)._replace(time=before.time)
            yield from _reads(stmt, others, inside)
        return
    tag, olds = _reduction(stmt, site)
    yield from _reads(stmt, own_exprs(stmt), site.at(OPERANDS), olds, tag)
    if isinstance(stmt, Store):
        yield _element(stmt, stmt, site.at(EFFECT), tag)


def _reduction(stmt: Stmt, site: Site) -> tuple[object, Container[Expr]]:
    """The reduction that a statement is part of, if any, and its loads of the running values."""
    block = site.path[-1] if site.path else None
    if isinstance(block, Block) and site.slot == BODY and selection(block):
        outputs = [other.buffer for other in block.body if isinstance(other, Store)]
        nodes = subexprs(*own_exprs(stmt))
        return block.id, {n for n in nodes if isinstance(n, Load) and n.buffer in outputs}
    update = through_lets(block).get(stmt) if isinstance(block, Block) else None
    if update := update or (accumulation(stmt) if isinstance(stmt, Store) else None):
        return (update.op, update.old.dtype.scalar), {update.old}
    return None, ()


def _reads(
    stmt: Stmt, roots: Sequence[Expr], start: Site, olds: Container[Expr] = (), tag: object = None
) -> Iterator[Access]:
    seen: dict[tuple[int, int], Site] = {}
    pending = [(root, start) for root in reversed(roots)]
    while pending:
        node, site = pending.pop()
        if node.is_index or (id(node), id(site)) in seen:
            continue
        seen[id(node), id(site)] = site
        if isinstance(node, Load):
            yield _element(node, stmt, site, tag if node in olds else None)
        elif isinstance(node, Call):
            yield from _through_pointers(node, stmt, site)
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


def _element(node: Load | Store, stmt: Stmt, site: Site, tag: object) -> Access:
    polys, site, lanes = element_polys(node, site)
    memory, base, origin, _ = site.placement(node.buffer)
    indices = None if origin is None else offset(origin, polys)
    return Access(memory, base, indices, node is stmt, site, stmt, node, lanes, tag)


def _through_pointers(call: Call, stmt: Stmt, site: Site) -> Iterator[Access]:
    """Foreign code keeps to a matched view, and fills one that it writes. Given any other
    pointer, it may touch any cell of that memory, or none."""
    for target, mask in escaping_pointers(call):
        memory, base, origin, block = site.placement(target)
        view = site.scope.buffers.get(target) if isinstance(target, Var) else target
        here, indices, lanes = site.assuming((None,)), None, []
        if block is not None and view is not None and origin is not None:
            here, mask = site, claimed_mask(block, view, mask)
            for size in view.shape:
                lanes.append(Var("cell", INT64))
                here = here.ranging(lanes[-1], Poly.of(0), arith.index_poly(size, site.facts))
            indices = offset(origin, [*map(arith.variable, lanes)])
        if mask & calls.READ:
            early = here.at(EFFECT)
            yield Access(memory, base, indices, False, early, stmt, call, tuple(lanes))
        if mask & calls.WRITE:
            late = here.at(CALL_WRITES)
            yield Access(memory, base, indices, True, late, stmt, call, tuple(lanes))
