"""A thread cannot abort its kernel, so it reports a failed check and skips the guarded code."""

from __future__ import annotations

from dataclasses import replace

from tensorir.ir import (
    Assert,
    Body,
    Call,
    Expr,
    If,
    Load,
    PrimFunc,
    Select,
    Stmt,
    Store,
    build,
    calls,
)
from tensorir.ir.rewrite import Rewriter
from tensorir.ir.traverse import fold_expr
from tensorir.lowering.gpu.kernels import map_kernels


def skip_failed_accesses(func: PrimFunc) -> PrimFunc:
    return map_kernels(func, lambda kernel, body: _Skipper().body(body))


class _Skipper(Rewriter):
    """On a GPU, a failed bounds check evaluates to -1."""

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            index, tests = _unchecked(node.indices[0])
            if tests:
                load = replace(node, indices=(index,))
                return Select(build.all_of(tests), load, build.const(0, node.dtype))
        return node

    def stmt(self, stmt: Stmt) -> Body:
        new = self.parts(stmt)
        if isinstance(new, Store):
            index, tests = _unchecked(new.indices[0])
            return (If(build.all_of(tests), (replace(new, indices=(index,)),)) if tests else new,)
        return (new,)

    def body(self, body: Body) -> Body:
        rest: Body = ()
        for stmt in reversed(super().body(body)):
            rest = (stmt, If(stmt.condition, rest)) if isinstance(stmt, Assert) else (stmt, *rest)
        return rest


def _unchecked(index: Expr) -> tuple[Expr, list[Expr]]:
    tests: list[Expr] = []

    def whole(node: Expr) -> Expr | None:
        match node:
            case Call(calls.CHECK_BOUNDS, (value, *_)):
                tests.append(node >= 0)
                return value
            case Select(_, Call(calls.CHECK_BOUNDS) as check):  # The access has that condition too.
                return whole(check)
        return node if isinstance(node, Load | Select) or node.is_index else None

    return fold_expr(index, lambda node, operands: node.with_children(operands), whole), tests
