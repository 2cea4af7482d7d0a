"""Check the range of a loop whose bounds are loaded once, instead of each index that it takes.

The loop is versioned. If the whole range is in bounds, a copy without those checks runs. Otherwise
the original does, and fails at the same access.
"""

from __future__ import annotations

from dataclasses import replace

from tensorir.ir import (
    INT64,
    Bind,
    Body,
    Call,
    Expr,
    For,
    If,
    IntImm,
    PrimFunc,
    Stmt,
    Store,
    Var,
    build,
    calls,
)
from tensorir.ir.rewrite import Rewriter, fresh_copy, map_stmts, updated
from tensorir.ir.traverse import body_exprs, defined_variables, substmts, variables

_UNROLL = 4


def version_range_checks(func: PrimFunc) -> PrimFunc:
    return updated(func, body=map_stmts(func.body, _versioned))


def is_ragged(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.is_ragged


def _versioned(loop: Stmt) -> Body:
    if not (isinstance(loop, For) and is_ragged(loop)) or any(map(is_ragged, substmts(loop.body))):
        return (loop,)
    own = {loop.loop_var, *defined_variables(loop.body)}
    checks = [x for x in body_exprs(loop.body) if _checks(x, loop.loop_var)]
    checks = [
        x for x in checks if x.children[1].is_index and own.isdisjoint(variables(x.children[1]))
    ]
    if not checks or loop.loop_var.dtype is not INT64:
        return (loop,)
    start, count = (Var(name, INT64, is_data=True) for name in ("start", "count"))
    lets = Bind(start, loop.min), Bind(count, loop.extent)
    loop = replace(loop, min=start, extent=count)
    fits = [start >= 0, *(count <= check.children[1] - start for check in checks)]
    unchecked = replace(loop, body=_Unchecked(set(checks)).body(loop.body))
    return *lets, If(build.all_of(fits), fresh_copy(_unrolled(unchecked)), (loop,))


def _unrolled(loop: For) -> Body:
    """A short scalar body is repeated, so that more of its loads can wait for memory at once."""
    is_scalar = all(isinstance(stmt, Store | Bind) for stmt in loop.body) and len(loop.body) <= 4
    if loop.kind != "serial" or not is_scalar:
        return (loop,)
    step, var = Var("step", INT64), loop.loop_var
    steps = build.binary("max", loop.extent, 0) // _UNROLL
    values = (loop.min + (step * _UNROLL + n) for n in range(_UNROLL))
    body = tuple(stmt for value in values for stmt in fresh_copy(loop.body, {var: value}))
    rest = replace(loop, min=loop.min + steps * _UNROLL, extent=loop.extent - steps * _UNROLL)
    return For(step, IntImm(0, INT64), steps, body), rest


def _checks(node: Expr, var: Var) -> bool:
    return isinstance(node, Call) and node.op == calls.CHECK_BOUNDS and node.args[0] is var


class _Unchecked(Rewriter):
    def __init__(self, checks: set[Expr]) -> None:
        super().__init__()
        self.checks = checks

    def node(self, node: Expr) -> Expr:
        return node.children[0] if node in self.checks else node
