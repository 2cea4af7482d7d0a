"""Prefetch for the loop over the entries of a sparse row. Buffers are flat here."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensorir.ir import (
    VOID,
    Address,
    Bind,
    Body,
    Buffer,
    Call,
    Evaluate,
    Expr,
    For,
    If,
    IntImm,
    Load,
    PrimFunc,
    Stmt,
    build,
    calls,
)
from tensorir.ir.rewrite import map_stmts, rebuilt, updated
from tensorir.ir.traverse import (
    body_exprs,
    defined_buffers,
    defined_variables,
    fold_expr,
    subexprs,
    substmts,
    variables,
)
from tensorir.lowering.common.open_blocks import named

_LINE, _STREAM_AHEAD = 64, 2048  # bytes
_CACHED_ENTRIES = 2**20
_ENTRIES_AHEAD = 16
_MOST_LINES = 8


def prefetch_rows(func: PrimFunc) -> PrimFunc:
    def visit(stmt: Stmt) -> Body:
        if not (isinstance(stmt, For) and stmt.is_ragged):
            return (stmt,)
        if stmt.kind == "vectorized":
            return _with_later_entries(stmt)
        return (replace(stmt, body=(*_later_dense_rows(stmt), *stmt.body)),)

    return updated(func, body=map_stmts(func.body, visit))


def _prefetch(buffer: Buffer, index: Expr) -> Stmt:
    return Evaluate(Call("prefetch", (Address(buffer, (index,)),), VOID))


def _unchecked(node: Expr) -> Expr:
    return node.args[0] if isinstance(node, Call) and node.op == calls.CHECK_BOUNDS else node


def _outer_loads(body: Body) -> list[Load]:
    own = {buffer for stmt in substmts(body) for buffer in defined_buffers(stmt)}
    return [x for x in body_exprs(body) if isinstance(x, Load) and x.buffer not in own]


def _with_later_entries(loop: For) -> Body:
    """Gathers take up the core's outstanding misses, so the hardware's prefetcher falls behind on
    the arrays of entries."""
    loads, lets = _outer_loads(loop.body), list[Bind]()
    streams = [*{x.buffer: 0 for x in loads if _unchecked(x.indices[0]) is loop.loop_var}]
    if not streams:
        return (loop,)
    start = named(loop.min, "start", lets)
    ahead = _STREAM_AHEAD, _STREAM_AHEAD + _LINE
    fetches = [_prefetch(x, start + size // x.dtype.bytes) for x in streams for size in ahead]
    return (
        *lets,
        If(streams[0].shape[0] > _CACHED_ENTRIES, tuple(fetches)),
        replace(loop, min=start),
    )


def _later_dense_rows(loop: For) -> Iterator[Stmt]:
    """For each vector such as `X[Columns[p], :]`, request the one that a later entry selects."""
    lanes, own = loop.body[0], set(defined_variables(loop.body))
    if not (isinstance(lanes, For) and lanes.kind == "vectorized"):
        return
    if not (isinstance(lanes.extent, IntImm) and lanes.min.is_index):
        return
    later = loop.loop_var + _ENTRIES_AHEAD
    for load in _outer_loads(lanes.body):
        inner = [x for x in subexprs(*load.indices) if isinstance(x, Load)]
        if len(inner) != 1 or _unchecked((column := inner[0]).indices[0]) is not loop.loop_var:
            continue
        if own & {*variables(*load.indices), column.buffer.data} != {lanes.loop_var}:
            continue
        last, step = lanes.extent.value - 1, max(_LINE // load.dtype.bytes, 1)
        fetches = []
        for lane in [*range(0, last, step), last][:_MOST_LINES]:
            values: dict[Expr, Expr] = {loop.loop_var: later, lanes.loop_var: lanes.min + lane}
            index = fold_expr(
                load.indices[0], lambda x, parts: _unchecked(rebuilt(x, parts)), values.get
            )
            fetches.append(_prefetch(load.buffer, index))
        if not calls.has_effects(index):
            yield If(build.all_of([later >= 0, later < column.buffer.shape[0]]), tuple(fetches))
