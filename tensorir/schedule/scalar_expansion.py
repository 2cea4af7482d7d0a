"""Removing the lets and temporaries that tie the statements of a plain loop together.

A let is substituted if that is cheap. A temporary moves into the loops whose iterations each start
it afresh. One that is then live across an inner loop gets an element for each iteration.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.analysis import bounds, races
from tensorir.analysis.accesses import Access, by_memory, collect
from tensorir.analysis.accumulations import fusable, with_rounded_products
from tensorir.analysis.allocation import is_movable
from tensorir.analysis.coverage import uncovered
from tensorir.analysis.plain_nests import names_used
from tensorir.analysis.regions import Span
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import Site, jumps_out, walk
from tensorir.arith import Poly, variable
from tensorir.ir import (
    COMPARISONS,
    Allocate,
    Assert,
    Binary,
    Bind,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Expr,
    For,
    Let,
    Load,
    Select,
    Stmt,
    Store,
    Var,
    build,
    calls,
)
from tensorir.ir.rewrite import Rewriter, as_data, is_index_comparison, map_stmts, updated
from tensorir.ir.traverse import (
    defined_variables,
    own_exprs,
    subexprs,
    substmts,
    used_buffers,
    variables,
)
from tensorir.schedule.primitives import queries
from tensorir.schedule.program import Change, Program
from tensorir.schedule.verify.redirected import Privatized

_LARGEST_LET = 64  # nodes
# An axis starts at 0 if its loop nearly does, so that its index is the variable.
_MOST_PADDING = 16


def is_plain(stmt: Stmt) -> bool:
    """Whether a statement has no block, and no loop that its author has scheduled."""
    return not any(
        isinstance(x, Block)
        or (isinstance(x, For) and (x.kind not in ("serial", "parallel") or bool(x.annotations)))
        for x in substmts((stmt,))
    )


def has_loops(body: Sequence[Stmt]) -> bool:
    return any(isinstance(stmt, For) for stmt in substmts(body))


def is_divisible(loop: For) -> bool:
    """Whether the loop may be distributed. One over the rows of a sparse matrix stays whole, since
    a second pass over the rows costs more than it could gain."""
    stmts = list(substmts((loop,)))
    keys = variables(
        *(y for x in stmts if isinstance(x, For) and x.is_ragged for y in own_exprs(x))
    )
    own = set(defined_variables((loop,)))
    if loop.is_ragged or any(var is loop.loop_var or (var.is_data and var in own) for var in keys):
        return False
    return not jumps_out(loop.body) and not any(type(x) is Assert for x in stmts)


def live_range(body: Body, position: int) -> range:
    """The statements from a definition, or the first use of an allocation, to its last use."""
    stmt = body[position]
    name = stmt.var if isinstance(stmt, Bind) else getattr(stmt, "buffer").data  # noqa: B009
    uses = [n for n in range(position + 1, len(body)) if name in names_used(body[n])]
    can_move = isinstance(stmt, Allocate) and all(x.is_index for x in stmt.buffer.layout)
    start = uses[0] if uses and can_move else position
    return range(start, max(uses, default=position) + 1)


def without_scalars(program: Program) -> tuple[Program, list[Change]]:
    """The function's body must be a root block."""
    program = program.with_func(_Lets(program).function(program.func, program.context))
    program, changes = _privatized(program)
    return _expanded(program), changes


def _is_in_plain_nest(site: Site, stmt: Stmt) -> bool:
    return bool(site.path) and is_plain([*site.path, stmt][1])


# Lets


class _Lets(SiteRewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.values: dict[Expr, Expr] = {}
        self.movable: set[Var] = set()
        for stmt, site in walk(program.func.body, Site.of(program.func, context=program.context)):
            for slot, body in enumerate(stmt.bodies if _is_in_plain_nest(site, stmt) else ()):
                self.movable.update(_worth_substituting(body, site.inside(stmt, slot)))

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Bind) and _is_in_plain_nest(self.site, stmt):
            value = self.expr(stmt.value)
            if self._is_exact(value):
                self.values[stmt.var] = value
                return ()
            if stmt.var in self.movable and value.tree_size <= _LARGEST_LET:
                self.values[stmt.var] = as_data(value)
                return ()
        (new,) = super().stmt(stmt)
        if isinstance(stmt, Store) and isinstance(new, Store) and new is not stmt:
            new = with_rounded_products(new, fusable(stmt))
        return (new,)

    def _is_exact(self, value: Expr) -> bool:
        """Whether it is index arithmetic that cannot wrap, and so is the same as data."""
        return value.is_index and not arith.data_poly(value, self.site.facts).is_data

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Binary) and node.op in COMPARISONS and isinstance(node.a, Cast):
            a = node.a.value
            if a.dtype is node.a.dtype and self._is_exact(a) and self._is_exact(node.b):
                return node.with_children((a, node.b))
        if isinstance(node, Select) and all(map(self._is_exact, node.children[1:])):
            return self._as_extreme(node)
        return self.values.get(node, node) if isinstance(node, Var) else node

    def _as_extreme(self, select: Select) -> Expr:
        """`max(x - 1, 0)` for `x - 1 if x > 0 else 0`: index arithmetic, which can be analysed."""
        condition, yes, no = select.children
        if not is_index_comparison(condition) or len(self.site.path) < 2:
            return select
        if not is_plain(self.site.path[1]):
            return select
        lead = self.site.poly(yes) - self.site.poly(no)
        holds, fails = (self.site.given(condition, side).facts for side in (True, False))
        for sign in 1, -1:
            if holds.nonnegative(lead * sign) and fails.nonnegative(lead * -sign):
                return Binary("max" if sign > 0 else "min", yes, no)
        return select

    def data_index(self, index: Expr) -> Expr:
        return index if self._is_exact(index) else as_data(index)


def _worth_substituting(body: Body, start: Site) -> Iterator[Var]:
    """The lets that are cheap or used once, and whose value is the same wherever they are used."""
    lets = [(n, stmt) for n, stmt in enumerate(body) if isinstance(stmt, Bind)]
    accesses = collect(body, start) if lets else []
    depth, reads = len(start.time), dict[Expr, set[object]]()
    for position, let in lets:
        nodes, span = list(subexprs(let.value)), live_range(body, position)
        users = body[position + 1 : span.stop]
        if calls.has_effects(let.value) or any(_is_opaque(node) for node in nodes):
            continue
        # A let that it uses may be substituted too, and its loads then move as far as this one's.
        read = {a.memory for a in accesses if a.stmt is let}.union(
            *(reads.get(x, ()) for x in nodes)
        )
        last = span.stop - isinstance(body[span.stop - 1], Store)
        written = (
            a for a in accesses if a.is_write and a.site.time[depth] in range(position, last)
        )
        if any(access.memory in read for access in written):
            continue
        roots = (root for stmt in substmts(users) for root in own_exprs(stmt))
        uses = Counter(
            x for root in roots for n in (None, *subexprs(root)) for x in _below(n, root)
        )
        is_cheap = not any(isinstance(x, Call) or getattr(x, "op", "") == "/" for x in nodes)
        is_load = isinstance(let.value, Load)
        if is_cheap if has_loops(users) else is_load or uses[let.var] <= 1:
            reads[let.var] = read
            yield let.var


def _below(node: Expr | None, root: Expr) -> Sequence[Expr]:
    return (root,) if node is None else node.children


def _is_opaque(node: Expr) -> bool:
    is_number = node.dtype.lanes == 1 and node.dtype.kind not in ("handle", "void")
    return not is_number or isinstance(node, Let)


# Privatization


def _temporaries(program: Program) -> Iterator[Sequence[Access]]:
    """The accesses to each temporary that only plain nests use, and only by its own name."""
    sizes = set(queries.sizes(program))
    for memory, accesses in by_memory(program.accesses).items():
        owner = memory.owner
        if not is_movable(accesses[0]) or not sizes.issuperset(variables(*owner.layout)):
            continue
        is_own = all(a.named is owner and not a.lanes for a in accesses) and not owner.strides
        is_usual = owner.scope in ("global", "local") and build.equals(owner.elem_offset, 0)
        # An expanded scalar loses its index, and with that its bounds check.
        if all(build.equals(size, 1) for size in owner.shape) and any(bounds.doubtful(accesses)):
            continue
        if is_own and is_usual and all(_is_in_plain_nest(a.site, a.stmt) for a in accesses):
            yield accesses


def _privatized(program: Program) -> tuple[Program, list[Change]]:
    homes: dict[int, list[Buffer]] = {}
    changes: list[Change] = []
    for accesses in _temporaries(program):
        for loop in _fresh_in(accesses):
            homes.setdefault(loop.id, []).append(accesses[0].memory.owner)
            changes.append(Privatized([a for a in accesses if a.under(loop)], loop))
    privatizer = _Privatizer(homes)
    body = privatizer.body(program.func.body)
    dead = privatizer.moved.difference(used_buffers(body))
    body = map_stmts(body, lambda x: () if isinstance(x, Allocate) and x.buffer in dead else (x,))
    return program.with_body(body), changes


def _fresh_in(accesses: Sequence[Access]) -> list[For]:
    """Loops that contain all the reads, and whose iterations write whatever they read."""
    writes, loops = [access for access in accesses if access.is_write], dict[For, Site]()
    for read in (access for access in accesses if not access.is_write):
        time = read.site.time
        around = (x for x in reversed(read.site.path) if isinstance(x, For))
        for loop in (x for x in around if x.loop_var in time[read.memory.born :]):
            own = [write for write in writes if loop in write.site.path]
            if own and uncovered([read], own, time.index(loop.loop_var) + 1) is None:
                loops[loop] = read.site
                break
        else:
            return []
    return [
        x for x, site in loops.items() if loops.keys().isdisjoint(site.path[: site.path.index(x)])
    ]


class _Privatizer(Rewriter):
    def __init__(self, homes: Mapping[int, Sequence[Buffer]]) -> None:
        super().__init__()
        self.homes = homes
        self.moved = {buffer for buffers in homes.values() for buffer in buffers}

    def stmt(self, stmt: Stmt) -> Body:
        if (
            isinstance(stmt, Store)
            and stmt.buffer in self.moved
            and stmt.buffer not in self.buffers
        ):
            is_constant = all(x.is_index or not x.children for x in own_exprs(stmt))
            return () if is_constant else super().stmt(stmt)  # Nothing reads it.
        if not isinstance(stmt, For) or stmt.id not in self.homes:
            return super().stmt(stmt)
        own = {old: replace(old, data=replace(old.data)) for old in self.homes[stmt.id]}
        self.buffers |= own
        body = *map(Allocate, own.values()), *self.body(stmt.body)
        self.buffers = {old: new for old, new in self.buffers.items() if old not in own}
        return (replace(stmt, body=body),)

    def declared(self, buffer: Buffer) -> Buffer:
        return buffer


# Expansion


def _expanded(program: Program) -> Program:
    """Move out of their loops the temporaries and lets that are live across inner loops."""
    (root,) = program.func.body
    assert isinstance(root, Block)
    movable = {accesses[0].memory.owner for accesses in _temporaries(program)}
    sizes, expander = set(queries.sizes(program)), _Expander()
    for stmt, site in walk(program.func.body, Site.of(program.func, context=program.context)):
        if stmt is root:
            kept = (x for x in root.body if isinstance(x, Allocate) and x.buffer in movable)
            for allocation in kept:
                expander.add(allocation, {}, None)
        elif isinstance(stmt, For) and _is_in_plain_nest(site, stmt) and is_divisible(stmt):
            for definition, accesses in _live_across_loops(program, stmt, movable):
                axes = _axes(definition, accesses, site.inside(stmt), sizes)
                # An outer loop that gets no axis stays parallel only if it keeps the allocation.
                loops = [x for x in (*site.path, stmt) if isinstance(x, For) and not x.is_unit]
                shared = (
                    x for x in reversed(loops) if x.loop_var not in axes or not is_divisible(x)
                )
                home = next((x for x in shared if _is_parallel(program, x)), None)
                inner = [x.loop_var for x in loops[loops.index(home) + 1 if home else 0 :]]
                if home is not stmt:
                    expander.add(definition, {x: axes[x] for x in inner if x in axes}, home)
    body = expander.body(root.body)
    used = set().union(*map(names_used, body))
    buffers = [
        x
        for x in (*root.alloc_buffers, *expander.made.get(None, ()))
        if x.data in used or x not in movable
    ]
    new = updated(root, body=body, alloc_buffers=tuple(buffers))
    return program.with_body((new,))


def _live_across_loops(
    program: Program, loop: For, movable: Container[Buffer]
) -> Iterator[tuple[Bind | Allocate, list[Access]]]:
    """The definitions in a loop's body that an inner loop uses, with the accesses meanwhile."""
    for position, stmt in enumerate(loop.body):
        is_let = isinstance(stmt, Bind) and not _is_opaque(stmt.var)
        if is_let or (isinstance(stmt, Allocate) and stmt.buffer in movable):
            assert isinstance(stmt, Bind | Allocate)
            span = live_range(loop.body, position)
            if has_loops(users := loop.body[span.start : span.stop]):
                yield stmt, [a for a in program.accesses_in(loop) if any(map(a.under, users))]


def _axes(
    definition: Bind | Allocate, accesses: Sequence[Access], site: Site, sizes: set[Var]
) -> dict[Var, Span]:
    """The loops to expand along. An array that is used meanwhile must have an axis for each, so
    that the expanded temporary is no larger than the data. The innermost loop must be one."""
    own = () if isinstance(definition, Bind) else definition.buffer.shape
    rank, best = sum(not build.equals(size, 1) for size in own), list[Var]()
    for indices in (a.indices for a in accesses if a.indices and site.loops):
        apart = [x for x in indices if len(x.variables & {*site.loops}) == 1 or _is_flattened(x)]
        loops = [var for var in site.loops if any(_is_linear_in(x, var) for x in apart)]
        flat = sum(len(x.variables & {*loops}) - 1 for x in indices if _is_flattened(x))
        if site.loops[-1] in loops and len(best) < len(loops) <= len(indices) + flat - rank:
            best = loops
    axes = {}
    for var in best:
        low, high = arith.bounds(variable(var), set(site.loops), site.facts)
        if low is None or high is None or not sizes >= low.variables | high.variables:
            return {}
        is_near = low.value is not None and 0 < low.const <= _MOST_PADDING
        axes[var] = Span(Poly.of(0) if is_near else low, high)
    return axes


def _is_linear_in(index: Poly, var: Var) -> bool:
    return any(atom.var is var for monomial in index.terms for atom in monomial)


def _is_flattened(index: Poly) -> bool:
    return any(len(monomial) > 1 or abs(weight) > 4 for monomial, weight in index.terms.items())


def _is_parallel(program: Program, loop: For) -> bool:
    inside = program.accesses_in(loop)
    private = races.private_memories(loop, inside, program.memories)
    return not any(races.races(replace(loop, kind="parallel"), inside, private))


class _Expander(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.cells: dict[Buffer | Expr, Load] = {}  # with only the new, leading indices
        self.made: dict[For | None, list[Buffer]] = {}  # by the loop that allocates them

    def add(self, definition: Bind | Allocate, axes: Mapping[Var, Span], home: For | None) -> None:
        shape = [build.binary("max", arith.to_expr(span.extent), 0) for span in axes.values()]
        indices = tuple(arith.to_expr(variable(var) - span.low) for var, span in axes.items())
        old = definition.var if isinstance(definition, Bind) else definition.buffer
        if isinstance(old, Buffer) and not (axes and all(build.equals(x, 1) for x in old.shape)):
            shape += old.shape
        buffer = build.new_buffer(old.name, old.dtype, [*map(arith.simplify, shape)])
        self.made.setdefault(home, []).append(buffer)
        self.cells[old] = Load(buffer, indices)

    def _cell(self, old: Buffer | Expr, indices: Sequence[Expr] = ()) -> Load:
        cell = self.cells[old]
        return Load(cell.buffer, (*cell.indices, *indices)[: len(cell.buffer.shape)])

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in self.cells:
            return replace(self._cell(node.buffer, node.indices), predicate=node.predicate)
        return self._cell(node) if isinstance(node, Var) and node in self.cells else node

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Allocate) and stmt.buffer in self.cells:
            return ()
        new = self.parts(stmt)
        if isinstance(stmt, For) and isinstance(new, For) and stmt in self.made:
            return (replace(new, body=(*map(Allocate, self.made[stmt]), *new.body)),)
        if isinstance(new, Bind) and new.var in self.cells:
            cell = self._cell(new.var)
            return (Store(cell.buffer, cell.indices, new.value),)
        if isinstance(new, Store) and new.buffer in self.cells:
            cell = self._cell(new.buffer, new.indices)
            return (replace(new, buffer=cell.buffer, indices=cell.indices),)
        return (new,)
