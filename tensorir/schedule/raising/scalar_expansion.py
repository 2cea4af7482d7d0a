"""Give a let or a temporary that is live across an inner loop an element for each iteration."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from tensorir import arith
from tensorir.analysis import races
from tensorir.analysis.accesses import Access
from tensorir.analysis.regions import Span
from tensorir.analysis.simple_nests import names_used
from tensorir.analysis.sites import Site, walk
from tensorir.arith import Poly, variable
from tensorir.ir import (
    Allocate,
    Bind,
    Block,
    Body,
    Buffer,
    Expr,
    For,
    Load,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import Rewriter, updated
from tensorir.schedule.primitives import queries
from tensorir.schedule.program import Program
from tensorir.schedule.raising.nests import (
    can_distribute,
    has_loops,
    is_in_plain_nest,
    is_opaque,
    live_range,
)
from tensorir.schedule.raising.privatization import temporaries

# An axis starts at 0 if its loop nearly does, so that its index is the variable.
_MOST_PADDING = 16


def expanded(program: Program) -> Program:
    """Move out of their loops the temporaries and lets that are live across inner loops."""
    (root,) = program.func.body
    assert isinstance(root, Block)
    movable = {accesses[0].memory.owner for accesses in temporaries(program)}
    sizes, expander = set(queries.sizes(program)), _Expander()
    for stmt, site in walk(program.func.body, Site.of(program.func, context=program.context)):
        if stmt is root:
            kept = (x for x in root.body if isinstance(x, Allocate) and x.buffer in movable)
            for allocation in kept:
                expander.add(allocation, {}, None)
        elif isinstance(stmt, For) and is_in_plain_nest(site, stmt) and can_distribute(stmt):
            for definition, accesses in _live_across_loops(program, stmt, movable):
                axes = _axes(definition, accesses, site.inside(stmt), sizes)
                # An outer loop that gets no axis stays parallel only if it keeps the allocation.
                loops = [x for x in (*site.path, stmt) if isinstance(x, For) and not x.is_unit]
                shared = (
                    x for x in reversed(loops) if x.loop_var not in axes or not can_distribute(x)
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
        is_let = isinstance(stmt, Bind) and not is_opaque(stmt.var)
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
