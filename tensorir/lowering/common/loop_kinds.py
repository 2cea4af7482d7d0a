"""Decide the final form of each vectorized or unrolled loop.

Afterwards a vectorized loop has a constant extent that suits the target and contains no other
vectorized loop, and an unrolled loop has a constant extent.
"""

from __future__ import annotations

from dataclasses import replace

from tensorir import arith
from tensorir.analysis.sites import leaves
from tensorir.ir import (
    INT64,
    Bind,
    Body,
    Expr,
    For,
    If,
    IntImm,
    Load,
    PrimFunc,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import fresh_copy, map_bodies, map_stmts, updated
from tensorir.ir.traverse import body_exprs, substmts
from tensorir.lowering.common.open_blocks import named
from tensorir.lowering.common.remarks import LANE_SUFFIX, remark

_WHOLE_VECTOR_REGISTERS = 8  # A loop that fits in this many becomes one vector.
_AUTO_UNROLL = "pragma_auto_unroll_max_step"


def settle_loop_kinds(func: PrimFunc, vector_bits: int) -> PrimFunc:
    def settle(stmt: Stmt) -> Body:
        if not isinstance(stmt, For):
            return (stmt,)
        stmt = with_unroll_pragma(stmt)
        if stmt.kind == "vectorized":
            return _vector_loops(stmt, vector_bits)
        is_constant = isinstance(stmt.extent, IntImm)
        if stmt.kind == "unroll" and (not is_constant or any(map(leaves, stmt.body))):
            return (replace(stmt, kind="serial"),)
        return (stmt,)

    return updated(func, body=map_stmts(func.body, settle))


def natural_lanes(loop: For, vector_bits: int) -> int:
    """How many of the narrowest values that a loop loads or stores fill a register."""
    moved = [stmt.value for stmt in substmts(loop.body) if isinstance(stmt, Store)]
    moved += [node for node in body_exprs(loop.body) if isinstance(node, Load)]
    narrowest = min((value.dtype.scalar.bytes * 8 for value in moved), default=32)
    return max(vector_bits // narrowest, 2)


def _vector_loops(loop: For, vector_bits: int) -> Body:
    inner = substmts(loop.body)
    if any(isinstance(stmt, For) and stmt.kind in ("vectorized", "parallel") for stmt in inner):
        remark(loop, "stays a loop, as it contains a vectorized or parallel one")
        return (replace(loop, kind="serial"),)
    lanes = natural_lanes(loop, vector_bits)
    extent = arith.simplify(loop.extent)
    if isinstance(extent, IntImm) and extent.value <= lanes * _WHOLE_VECTOR_REGISTERS:
        return (replace(loop, extent=extent, kind="vectorized" if extent.value > 1 else "serial"),)

    lets: list[Bind] = []
    start, extent = (named(bound, "bound", lets) for bound in (loop.min, extent))
    zero, width = IntImm(0, INT64), IntImm(lanes, INT64)
    count = extent // width

    def vector(chunk: Expr, is_tail: bool) -> Stmt:
        lane = Var(loop.loop_var.name + LANE_SUFFIX, INT64)
        body = fresh_copy(loop.body, {loop.loop_var: start + chunk * width + lane})
        if is_tail:
            body = (If(lane < extent % width, body),)
        return For(lane, zero, width, body, "vectorized")

    chunk = Var(f"{loop.loop_var.name}_chunk", INT64)
    has_tail = build.all_of([extent > zero, extent % width > zero])
    whole = For(chunk, zero, count, (vector(chunk, False),))
    return *lets, whole, If(has_tail, (vector(count, True),))


def with_unroll_pragma(loop: For) -> For:
    """Mark the loops that the loop's auto-unroll annotation asks to unroll."""
    limit = loop.annotations.get(_AUTO_UNROLL)
    new = _auto_unrolled(loop, int(limit))[0] if isinstance(limit, int | IntImm) else loop
    assert isinstance(new, For)
    return new


def _auto_unrolled(stmt: Stmt, limit: int) -> tuple[Stmt, int]:
    """Mark inner loops of at most `limit` steps for unrolling. Also returns the step count."""
    steps = 0 if stmt.bodies else 1

    def visit(body: Body) -> Body:
        nonlocal steps
        results = [_auto_unrolled(inner, limit) for inner in body]
        steps += sum(count for _, count in results)
        return tuple(new for new, _ in results)

    stmt = map_bodies(stmt, visit)
    if not isinstance(stmt, For) or stmt.kind == "vectorized":
        return stmt, steps
    if isinstance(stmt.extent, IntImm) and stmt.kind in ("serial", "unroll"):
        steps *= stmt.extent.value
        if steps <= limit and not any(map(leaves, stmt.body)):
            return replace(stmt, kind="unroll"), steps
    return stmt, limit + 1
