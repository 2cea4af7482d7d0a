"""Turn the strided vector loads of an unrolled loop into contiguous ones and shuffles.

If each iteration loads the elements adjacent to the previous one's, the vectors of four iterations
are the columns of 4 x 4 squares. Most CPUs can transpose those within 128-bit lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from tensorir import arith
from tensorir.analysis.effects import Context
from tensorir.analysis.sites import memory_map
from tensorir.arith import Facts
from tensorir.ir import (
    INT64,
    Bind,
    Body,
    Buffer,
    Expr,
    For,
    If,
    IntImm,
    Load,
    PrimFunc,
    Ramp,
    Select,
    Shuffle,
    Stmt,
    Store,
    Var,
    calls,
)
from tensorir.ir.rewrite import Rewriter, fresh_copy, map_stmts, substitute, updated
from tensorir.ir.traverse import defined_variables, own_exprs, substmts, variables

_SIDE = 4
_MOST_LANES = 32


MayAlias = Callable[[Buffer, Buffer], bool]


def transpose_loads(func: PrimFunc, context: Context) -> PrimFunc:
    memory = cache(lambda: memory_map(func, context))
    visit = partial(_in_squares, may_alias=lambda a, b: memory().may_alias(a, b))
    return updated(func, body=map_stmts(func.body, visit))


def _in_squares(loop: Stmt, may_alias: MayAlias) -> Body:
    if not isinstance(loop, For) or loop.kind != "unroll" or not isinstance(loop.extent, IntImm):
        return (loop,)
    is_tiled = loop.extent.value % _SIDE == 0 and loop.min.is_index
    if not is_tiled or not (loads := [*_columns(loop, may_alias)]):
        return (loop,)
    square = Var(f"{loop.loop_var.name}_square", INT64)
    first = loop.min + square * _SIDE
    body: list[Stmt] = []
    columns = {load: _transposed(load, {loop.loop_var: first}, body) for load in loads}
    for step in range(_SIDE):
        given = _Given({load: vectors[step] for load, vectors in columns.items()})
        body += fresh_copy(given.body(loop.body), {loop.loop_var: first + step})
    start, count = IntImm(0, INT64), IntImm(loop.extent.value // _SIDE, INT64)
    return (replace(loop, loop_var=square, min=start, extent=count, body=tuple(body)),)


def _columns(loop: For, may_alias: MayAlias) -> Iterator[Load]:
    """The strided loads that advance one element per iteration, from memory the loop only reads."""
    stmts = list(substmts(loop.body))
    if not all(isinstance(stmt, Store | Bind | If) for stmt in stmts) or calls.has_effects(
        *(x for stmt in stmts for x in own_exprs(stmt))
    ):
        return
    written = {stmt.buffer for stmt in stmts if isinstance(stmt, Store)}
    own, counter = set(defined_variables(loop.body)), arith.variable(loop.loop_var).atom
    pending = [stmt.value for stmt in loop.body if isinstance(stmt, Store | Bind)]
    seen = set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        is_lazy = isinstance(node, Select) or getattr(node, "op", "") in ("and", "or")
        pending += node.children[:1] if is_lazy else node.children
        if not isinstance(node, Load) or node.predicate is not None:
            continue
        ramp = node.indices[0]
        if not isinstance(ramp, Ramp) or node.buffer.dtype.lanes > 1 or counter is None:
            continue
        if not _SIDE <= ramp.lanes <= _MOST_LANES:
            continue
        if isinstance(ramp.stride, IntImm) and abs(ramp.stride.value) <= 1:
            continue
        is_fixed = ramp.stride.is_index and loop.loop_var not in variables(ramp.stride)
        if is_fixed and ramp.base.is_index and own.isdisjoint(variables(ramp)):
            step, rest = arith.index_poly(ramp.base, Facts()).factor(counter)
            is_column = step == 1 and loop.loop_var not in rest.variables
            if is_column and not any(may_alias(node.buffer, other) for other in written):
                yield node


def _transposed(load: Load, start: dict[Var, Expr], lets: list[Stmt]) -> list[Expr]:
    """The values of a load in four consecutive iterations. Appends their bindings to `lets`."""
    ramp = substitute(load.indices[0], start)
    assert isinstance(ramp, Ramp)
    lanes, one = -(-ramp.lanes // _SIDE) * _SIDE, IntImm(1, INT64)

    def named(vectors: tuple[Expr, ...], order: tuple[int, ...]) -> Expr:
        value = Shuffle(vectors, order)
        lets.append(Bind(var := Var("square", value.dtype, is_data=True), value))
        return var

    def rows(first: int) -> Expr:
        real = (min(lane, ramp.lanes - 1) for lane in range(first, lanes, _SIDE))
        starts = (ramp.base + ramp.stride * lane for lane in real)
        parts = tuple(Load(load.buffer, (Ramp(base, one, _SIDE),)) for base in starts)
        return named(parts, tuple(range(lanes)))

    def mixed(a: Expr, b: Expr, pattern: tuple[int, ...]) -> Expr:
        """Apply `pattern` to each group of four lanes: 0 to 3 select from `a`, 4 to 7 from `b`."""
        groups = range(0, lanes, _SIDE)
        return named((a, b), tuple(g + p % 4 + lanes * (p // 4) for g in groups for p in pattern))

    a, b, c, d = map(rows, range(_SIDE))
    halves = [(mixed(a, b, p), mixed(c, d, p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
    columns = [mixed(x, y, p) for x, y in halves for p in ((0, 1, 4, 5), (2, 3, 6, 7))]
    if lanes == ramp.lanes:
        return columns
    return [named((column,), tuple(range(ramp.lanes))) for column in columns]


class _Given(Rewriter):
    def __init__(self, values: dict[Load, Expr]) -> None:
        super().__init__()
        self.values = values

    def node(self, node: Expr) -> Expr:
        return self.values.get(node, node) if isinstance(node, Load) else node
