"""Expand the loops that are marked as unrolled."""

from __future__ import annotations

from tensorir.errors import BuildError
from tensorir.ir import INT64, Bind, Body, For, If, IntImm, PrimFunc, Stmt, Var
from tensorir.ir.rewrite import fresh_copy, map_stmts, updated

MAX_STATEMENTS = 20_000  # from one loop


def unroll(func: PrimFunc) -> PrimFunc:
    require_small(func.body)
    return updated(func, body=map_stmts(func.body, _unrolled))


def require_small(body: Body) -> int:
    """The number of statements that a body will have."""
    total = 0
    for stmt in body:
        size = sum(map(require_small, stmt.bodies))
        if isinstance(stmt, For) and stmt.kind == "unroll" and isinstance(stmt.extent, IntImm):
            size *= max(stmt.extent.value, 0)
            if size > MAX_STATEMENTS:
                raise BuildError(
                    f"unrolling loop {stmt.loop_var.name} would make {size} statements, "
                    f"more than the limit of {MAX_STATEMENTS}",
                    hint="Split the loop and unroll the inner part.",
                )
        total += size + 1
    return total


def _unrolled(stmt: Stmt) -> Body:
    if not isinstance(stmt, For) or stmt.kind != "unroll":
        return (stmt,)
    assert isinstance(stmt.extent, IntImm)
    result: list[Stmt] = []
    start = stmt.min
    if not start.is_index:
        result.append(Bind(start := Var("start", INT64, is_data=True), stmt.min))
    for step in range(stmt.extent.value):
        result += map_stmts(fresh_copy(stmt.body, {stmt.loop_var: start + step}), _decided)
    return tuple(result)


def _decided(stmt: Stmt) -> Body:
    if isinstance(stmt, If) and isinstance(stmt.condition, IntImm):
        return stmt.then_case if stmt.condition else stmt.else_case
    return (stmt,)
