"""Move the bounds checks that a vector loop does not change out of it, and out of the loops around.

A check moves only if the loop's first iteration is certain to make it, before any check that
stays. So the same programs fail, with the same message.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from tensorir.analysis.effects import Context
from tensorir.analysis.sites import memory_map
from tensorir.ir import (
    Address,
    Allocate,
    Binary,
    Bind,
    Body,
    Buffer,
    Call,
    Expr,
    For,
    If,
    IntImm,
    Let,
    Load,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
    calls,
)
from tensorir.ir.rewrite import Rewriter, map_stmts, rebuilt, updated
from tensorir.ir.traverse import (
    body_exprs,
    defined_buffers,
    defined_variables,
    fold_expr,
    own_exprs,
    subexprs,
    substmts,
)
from tensorir.lowering.cpu.lanes import zero_unless

MayAlias = Callable[[Buffer, Buffer], bool]


def hoist_checks(func: PrimFunc, context: Context) -> PrimFunc:
    if not any(map(_is_check, body_exprs(func.body))):
        return func
    memory = cache(lambda: memory_map(func, context))

    def visit(stmt: Stmt) -> Body:
        if isinstance(stmt, For) and _is_plain_vector_nest(stmt):
            return _hoisted(stmt, lambda a, b: memory().may_alias(a, b))
        return (stmt,)

    return updated(func, body=map_stmts(func.body, visit))


def _is_check(node: Expr) -> bool:
    return isinstance(node, Call) and node.op == calls.CHECK_BOUNDS


def _is_plain_vector_nest(loop: For) -> bool:
    """Whether it has a vectorized loop, and only its stores and its checks have effects."""
    stmts = list(substmts((loop,)))
    return (
        loop.min.is_index
        and loop.extent.is_index
        and any(isinstance(stmt, For) and stmt.kind == "vectorized" for stmt in stmts)
        and all(isinstance(stmt, For | If | Store | Bind | Allocate) for stmt in stmts)
        and not calls.has_effects(*(x for stmt in stmts for x in own_exprs(stmt)))
    )


def _hoisted(loop: For, may_alias: MayAlias) -> Body:
    stmts = list(substmts(loop.body))
    written = {stmt.buffer for stmt in stmts if isinstance(stmt, Store)}
    own: set[Var | Buffer] = {loop.loop_var, *defined_variables(loop.body)}
    own.update(buffer for stmt in stmts for buffer in defined_buffers(stmt))

    def varies(node: Expr) -> bool:
        if isinstance(node, Load):
            return node.buffer in own or any(may_alias(node.buffer, other) for other in written)
        if isinstance(node, Var):
            return node in own
        is_opaque = isinstance(node, Call) and node.op not in calls.LANEWISE and not _is_check(node)
        return is_opaque or isinstance(node, Address | Let)

    runs = None if isinstance(loop.extent, IntImm) and loop.extent.value > 0 else loop.extent > 0
    lets, moved = [], _Moved()
    for check in _first_checks(loop.body):
        if check is None or any(map(varies, subexprs(check))):
            break
        if check not in moved.values:
            var = Var("checked", check.dtype, is_data=True)
            lets.append(Bind(var, zero_unless(runs, moved.expr(check))))
            moved.values[check] = var
    return (*lets, moved.parts(loop)) if lets else (loop,)


def _first_checks(body: Body) -> Iterator[Expr | None]:
    """The checks of a body in the order that they run, with None for one that may not run."""
    for stmt in body:
        pending = [(root, False) for root in reversed(own_exprs(stmt))]
        seen: set[int] = set()
        while pending:
            node, is_done = pending.pop()
            if is_done:
                yield node
            elif id(node) not in seen:
                seen.add(id(node))
                is_lazy = isinstance(node, Binary) and node.op in ("and", "or")
                if (is_lazy or isinstance(node, Select)) and any(map(_is_check, subexprs(node))):
                    yield None
                pending += [(node, True)] * _is_check(node)
                pending += ((child, False) for child in reversed(node.children))
        if any(any(map(_is_check, body_exprs(inner))) for inner in stmt.bodies):
            yield None


class _Moved(Rewriter):
    """Replaces the checks that have moved with their variables."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Expr, Expr] = {}

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Bind) and stmt.value in self.values:
            self.values[stmt.var] = self.values[stmt.value]
            return ()
        return super().stmt(stmt)

    def expr(self, root: Expr) -> Expr:
        return fold_expr(root, rebuilt, self.values.get)
