"""Check the range of a loop whose bounds are loaded once, instead of each index that it takes.

The loop is versioned. If the whole range is in bounds, a copy without those checks runs. Otherwise
the original does, and fails at the same access.
"""

from __future__ import annotations

from dataclasses import replace

from tensorir.ir import (
    BOOL,
    INT64,
    Bind,
    Body,
    Call,
    Expr,
    For,
    If,
    PrimFunc,
    Stmt,
    Var,
    build,
    calls,
)
from tensorir.ir.rewrite import Rewriter, fresh_copy, map_stmts, updated
from tensorir.ir.traverse import body_exprs, defined_variables, ragged_loops, variables


def version_range_checks(func: PrimFunc) -> PrimFunc:
    return updated(func, body=map_stmts(func.body, _versioned))


def _versioned(loop: Stmt) -> Body:
    if not (isinstance(loop, For) and loop.is_ragged) or ragged_loops(loop.body):
        return (loop,)
    own = {loop.loop_var, *defined_variables(loop.body)}
    checks = [x for x in body_exprs(loop.body) if _checks(x, loop.loop_var)]
    checks = [
        x for x in checks if x.children[1].is_index and own.isdisjoint(variables(x.children[1]))
    ]
    if not checks or loop.loop_var.dtype is not INT64 or loop.kind == "parallel":
        return (loop,)
    start, count = (Var(name, INT64, is_data=True) for name in ("start", "count"))
    lets = Bind(start, loop.min), Bind(count, loop.extent)
    loop = replace(loop, min=start, extent=count)
    sizes = dict.fromkeys(check.children[1] for check in checks)
    fits = [start >= 0, *(count <= size - start for size in sizes)]
    unchecked = replace(loop, body=_Unchecked(set(checks)).body(loop.body))
    # Only the fast copy keeps the ids, by which `split_reductions` finds the loops with sums.
    slow = map_stmts(fresh_copy((loop,)), _serial)
    is_inside = Call("likely", (build.all_of(fits),), BOOL)
    return *lets, If(is_inside, (unchecked,), slow)


def _serial(stmt: Stmt) -> Body:
    is_concurrent = isinstance(stmt, For) and stmt.kind in ("parallel", "vectorized")
    return (replace(stmt, kind="serial") if is_concurrent and isinstance(stmt, For) else stmt,)


def _checks(node: Expr, var: Var) -> bool:
    return isinstance(node, Call) and node.op == calls.CHECK_BOUNDS and node.args[0] is var


class _Unchecked(Rewriter):
    def __init__(self, checks: set[Expr]) -> None:
        super().__init__()
        self.checks = checks

    def node(self, node: Expr) -> Expr:
        return node.children[0] if node in self.checks else node
