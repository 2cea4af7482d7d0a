"""Insert the prefetches that annotated loops ask for.

A tile's results are all stored at once, and the core would stall on their cache misses. With
`PREFETCH`, their lines are requested at the start of the enclosing body, and arrive while the tile
is computed. With `PREFETCH_LOADS`, each iteration requests the vectors of a later one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensorir.ir import (
    INT64,
    VOID,
    Address,
    Body,
    Buffer,
    Call,
    Evaluate,
    For,
    IntImm,
    Load,
    PrimFunc,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import fresh_copy, map_bodies, updated
from tensorir.ir.traverse import (
    body_exprs,
    defined_buffers,
    defined_variables,
    subexprs,
    substmts,
    variables,
)

PREFETCH, PREFETCH_LOADS = "tir.prefetch_stores", "tir.prefetch_loads"
_LINE = 64  # bytes

Accesses = Callable[[Store], Sequence[Load | Store]]


def insert_prefetches(func: PrimFunc) -> PrimFunc:
    def visit(body: Body) -> Body:
        body = tuple(_with_loads_ahead(map_bodies(stmt, visit)) for stmt in body)
        marked = [s for s in body if isinstance(s, For) and s.annotations.get(PREFETCH)]
        if not marked:
            return body
        undefined = _defined(body)
        fetches = (new for loop in marked for new in _fetches(loop, undefined, lambda x: [x], 1))
        return *fresh_copy(tuple(fetches)), *body

    return updated(func, body=visit(func.body))


def _with_loads_ahead(loop: Stmt) -> Stmt:
    distance = loop.annotations.get(PREFETCH_LOADS) if isinstance(loop, For) else None
    if not isinstance(loop, For) or not isinstance(distance, int) or not 0 < distance < 2**31:
        return loop
    inner = (stmt for stmt in substmts(loop.body) if isinstance(stmt, For))
    lanes = {stmt.loop_var for stmt in inner if stmt.kind == "vectorized"}

    def streams(store: Store) -> list[Load]:
        loads = [node for node in subexprs(store.value) if isinstance(node, Load)]
        used = [(load, variables(*load.indices)) for load in loads]
        return [x for x, found in used if loop.loop_var in found and not lanes.isdisjoint(found)]

    undefined = _defined(loop.body)
    fetches = tuple(new for stmt in loop.body for new in _fetches(stmt, undefined, streams, 0))
    ahead = fresh_copy(fetches, {loop.loop_var: loop.loop_var + distance})
    return replace(loop, body=(*ahead, *loop.body))


def _defined(body: Body) -> set[Var | Buffer]:
    buffers = (buffer for stmt in substmts(body) for buffer in defined_buffers(stmt))
    return {*defined_variables(body), *buffers}


def _fetches(stmt: Stmt, undefined: set[Var | Buffer], accesses: Accesses, spare: int) -> Body:
    """The prefetches for some accesses in `stmt`. A prefetch cannot fault, so drop the conditions.

    `spare` is 1 to fetch the extra line that an unaligned vector may span.
    """
    if isinstance(stmt, Store):
        return tuple(
            Evaluate(Call("prefetch", (Address(x.buffer, x.indices),), VOID))
            for x in accesses(stmt)
            if x.indices[0].is_index and undefined.isdisjoint([x.buffer, *variables(*x.indices)])
        )

    def inside(defined: set[Var]) -> Body:
        nested = (inner for body in stmt.bodies for inner in body)
        return tuple(
            new for x in nested for new in _fetches(x, undefined - defined, accesses, spare)
        )

    if not isinstance(stmt, For):
        return inside(set())
    bounds = stmt.min, stmt.extent
    if not all(bound.is_index for bound in bounds) or not undefined.isdisjoint(variables(*bounds)):
        return ()
    if not (body := inside({stmt.loop_var})):
        return ()
    loop = replace(stmt, body=body, kind="serial", annotations={})
    if stmt.kind != "vectorized":
        return (loop,)
    widest = max(n.buffer.dtype.bytes for n in body_exprs(body) if isinstance(n, Address))
    step = max(_LINE // widest, 1)
    lines = (stmt.extent + (step - 1)) // step + spare
    element = stmt.min + build.binary("min", stmt.loop_var * step, stmt.extent - 1)
    body = fresh_copy(body, {stmt.loop_var: element})
    return (replace(loop, min=IntImm(0, INT64), extent=lines, body=body),)
