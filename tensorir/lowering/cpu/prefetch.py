"""Prefetch the cache lines that an annotated loop stores to, at the start of the enclosing body.

A tile's results are all stored at once, and the core would stall on their cache misses. With the
prefetches, the lines arrive while the tile is computed.
"""

from __future__ import annotations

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
    PrimFunc,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import fresh_copy, map_bodies, updated
from tensorir.ir.traverse import body_exprs, defined_buffers, defined_variables, substmts, variables

PREFETCH = "tir.prefetch_stores"
_LINE = 64  # bytes


def prefetch_stores(func: PrimFunc) -> PrimFunc:
    def visit(body: Body) -> Body:
        body = tuple(map_bodies(stmt, visit) for stmt in body)
        marked = [s for s in body if isinstance(s, For) and s.annotations.get(PREFETCH)]
        if not marked:
            return body
        defined: set[Var | Buffer] = set(defined_variables(body))
        defined.update(buffer for stmt in substmts(body) for buffer in defined_buffers(stmt))
        fetches = tuple(new for loop in marked for new in _fetches(loop, defined))
        return *fresh_copy(fetches), *body

    return updated(func, body=visit(func.body))


def _fetches(stmt: Stmt, undefined: set[Var | Buffer]) -> Body:
    """The prefetches for the stores in `stmt`. A prefetch cannot fault, so drop the conditions."""
    if isinstance(stmt, Store):
        index = stmt.indices[0]
        if not index.is_index or not undefined.isdisjoint([stmt.buffer, *variables(index)]):
            return ()
        return (Evaluate(Call("prefetch", (Address(stmt.buffer, (index,)),), VOID)),)
    if not isinstance(stmt, For):
        return tuple(new for body in stmt.bodies for s in body for new in _fetches(s, undefined))
    bounds = stmt.min, stmt.extent
    if not all(bound.is_index for bound in bounds) or not undefined.isdisjoint(variables(*bounds)):
        return ()
    body = tuple(new for s in stmt.body for new in _fetches(s, undefined - {stmt.loop_var}))
    if not body:
        return ()
    loop = replace(stmt, body=body, kind="serial", annotations={})
    if stmt.kind != "vectorized":
        return (loop,)
    # An array need not be aligned to a cache line, so its elements may span one extra line.
    widest = max(n.buffer.dtype.bytes for n in body_exprs(body) if isinstance(n, Address))
    step = max(_LINE // widest, 1)
    lines = (stmt.extent + (step - 1)) // step + 1
    element = stmt.min + build.binary("min", stmt.loop_var * step, stmt.extent - 1)
    body = fresh_copy(body, {stmt.loop_var: element})
    return (replace(loop, min=IntImm(0, INT64), extent=lines, body=body),)
