"""Structural preconditions of primitives. The legality checks are in `verify`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorir.analysis.accesses import Access
from tensorir.analysis.sites import leaves
from tensorir.errors import ScheduleError
from tensorir.ir import Block, Buffer, Call, Expr, For, Jump, Stmt, calls
from tensorir.ir.traverse import body_exprs, fold_expr, substmts
from tensorir.schedule.program import Program, name_of
from tensorir.schedule.redirect import is_plain

MAX_GROWTH = 10_000


def require_no_jumps(program: Program, *nodes: For | Block) -> None:
    """Require that no jump exits a node, or one of its iterations, early."""
    for node in nodes:
        if any(leaves(stmt) for body in node.bodies for stmt in body):
            jump = next(stmt for stmt in substmts((node,)) if isinstance(stmt, Jump))
            program.refuse(f'{name_of(node)} can be left early by "{jump.kind}"', jump)


def require_movable(program: Program, block: Block) -> None:
    """Require that only loops lie between a block and its scope, and that no jump exits them."""
    scope = program.scope(block)
    path = program.ancestors(block)
    for stmt in path[path.index(scope) + 1 :]:
        if not isinstance(stmt, For):
            hint = "Write the condition as T.where(...) inside the block."
            program.refuse(
                f"{name_of(block)} is under a statement that is not a loop", stmt, hint=hint
            )
    if any(stmt in scope.init for stmt in program.paths[block.id]):
        program.refuse(f"{name_of(block)} is part of the init of {name_of(scope)}", block)
    require_no_jumps(program, block, scope, *program.loops(block))


def require_pure(program: Program, stmt: Stmt) -> None:
    for node in body_exprs((stmt,)):
        if isinstance(node, Call) and node.op not in calls.PURE:
            program.refuse(f"the call of {node.op} may have effects, and must run once", node)


def require_plain(program: Program, accesses: Iterable[Access], buffer: Buffer) -> None:
    """Require that each access names the buffer directly, so that it can be redirected."""
    for access in (access for access in accesses if not is_plain(access, buffer)):
        named = getattr(access.node, "buffer", None)
        if named is buffer:
            program.refuse(f"different elements of {buffer.name} may overlap", access.node)
        if named is not None and named in program.func.params:
            cause = f"a caller may pass overlapping memory for {buffer.name} and {named.name}"
            program.refuse(cause, access.node)
        cause = f"{buffer.name} is also reached through a view or a pointer"
        program.refuse(cause, access.node, hint="Apply this step before tensorize.")


def require_temporary(program: Program, access: Access, hint: str) -> None:
    if not access.memory.is_temporary:
        cause = f"{access.memory.owner.name} is a parameter, so all of it is visible to the caller"
        program.refuse(cause, access.node, hint=hint)


def require_small(value: Expr, *parts: Expr) -> Expr:
    """Limit the growth of an expression, since repeated inlining is exponential."""
    size, *sizes = (fold_expr(root, _count_nodes) for root in (value, *parts))
    if size > MAX_GROWTH + sum(sizes):
        cause = f"an expression would grow by more than the limit of {MAX_GROWTH} nodes"
        raise ScheduleError(cause, hint="Keep the block, and place it with compute_at.")
    return value


def _count_nodes(_: Expr, below: Sequence[int]) -> int:
    return 1 + sum(below)
