"""Structural preconditions of primitives. The legality checks are in `verify`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorir import arith
from tensorir.analysis.accesses import Access
from tensorir.analysis.sites import jumps_out
from tensorir.arith import Facts
from tensorir.errors import ScheduleError
from tensorir.ir import Block, Buffer, Call, Expr, For, Jump, Stmt, calls
from tensorir.ir.traverse import fold_expr, own_exprs, substmts
from tensorir.schedule.program import Program, name_of
from tensorir.schedule.redirect import is_plain
from tensorir.schedule.verify.conflicts import require_no_calls

MAX_GROWTH = 10_000


def require_no_jumps(program: Program, *nodes: For | Block, may_continue: bool = False) -> None:
    """Require that no jump exits a node, or one of its iterations, early. The function may end in a
    return. With `may_continue`, the caller keeps each iteration's statements together."""
    for node in nodes if program.outline.has_jumps else ():
        stmts = [stmt for body in node.bodies for stmt in body]
        is_root = isinstance(node, Block) and not program.ancestors(node)
        if is_root and stmts and isinstance(stmts[-1], Jump):
            stmts.pop()
        if kinds := jumps_out(stmts) - ({"continue"} if may_continue else set()):
            jump = next(x for x in substmts(stmts) if isinstance(x, Jump) and x.kind in kinds)
            hint = "Put the statements that it skips under an if, or a T.where."
            program.refuse(f'{name_of(node)} can be left early by "{jump.kind}"', jump, hint=hint)


def require_movable(program: Program, block: Block) -> None:
    """Require that only loops lie between a block and its scope, and that no jump exits them."""
    scope = program.scope(block)
    path = program.ancestors(block)
    for stmt in path[path.index(scope) + 1 :]:
        if not isinstance(stmt, For):
            hint = "Write the condition as T.where(...) inside the block."
            cause = f"{name_of(block)} is under a statement that is not a loop"
            program.refuse(cause, stmt, hint=hint)
    if any(stmt in scope.init for stmt in program.paths[block.id]):
        program.refuse(f"{name_of(block)} is part of the init of {name_of(scope)}", block)
    require_no_jumps(program, block, scope, *program.loops(block))


def require_pure(program: Program, stmt: Stmt) -> None:
    require_no_calls(program, (x for inner in substmts((stmt,)) for x in own_exprs(inner)))


def require_plain(program: Program, accesses: Iterable[Access], buffer: Buffer) -> None:
    """Require that each access names the buffer directly, so that it can be redirected."""
    for access in (access for access in accesses if not is_plain(access, buffer)):
        cause, hint = f"{buffer.name} is also reached through a view or a pointer", ""
        if isinstance(access.node, Call) and not access.is_through_view:
            cause = f"{calls.name_of(access.node)} may access {buffer.name} through a pointer"
        elif access.named is buffer:
            cause = f"different elements of {buffer.name} may overlap"
        elif access.named and {access.named, buffer} <= {*program.func.buffers}:
            cause = f"a caller may pass the same memory for {buffer.name} and {access.named.name}"
        elif access.is_through_view:
            hint = "Apply this step before tensorize."
        program.refuse(cause, access.node, hint=hint)


def require_scalar(program: Program, accesses: Iterable[Access]) -> None:
    for access in (access for access in accesses if access.lanes):
        program.refuse(f"{access.buffer.name} is accessed as a vector", access.node)


def require_known_shape(program: Program, buffer: Buffer) -> None:
    """Require a shape that means the same wherever it is evaluated, so that it can be reused."""
    if not all(arith.is_expressible(arith.index_poly(size, Facts())) for size in buffer.shape):
        program.refuse(f"the shape of {buffer.name} depends on data", *buffer.shape)


def require_temporary(program: Program, access: Access, hint: str) -> None:
    if not access.memory.is_temporary:
        cause = f"{access.memory.owner.name} is a parameter, and this step needs a temporary"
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
