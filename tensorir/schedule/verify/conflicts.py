"""Shared by the legality checks: whether accesses can be swapped, and the error if not."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NoReturn

from tensorir.analysis import races
from tensorir.analysis.accesses import Access
from tensorir.analysis.coverage import Gap
from tensorir.analysis.dependences import Conflict, evidently_follows, may_precede
from tensorir.analysis.memory import WORLD
from tensorir.ir import Call, Expr, Stmt, calls
from tensorir.ir.traverse import subexprs
from tensorir.schedule.program import Program

Pairs = Sequence[tuple[Access, Access]]


def both_possible(these: Pairs, those: Pairs, depth: int) -> Conflict | None:
    """A pair of `these` that can conflict in the given order, if a pair of `those` can too."""
    if any(all(evidently_follows(a, b, depth) for a, b in pairs) for pairs in (these, those)):
        return None
    return _any_precedes(those, depth) and _any_precedes(these, depth)


def _any_precedes(pairs: Pairs, depth: int) -> Conflict | None:
    return next((found for a, b in pairs if (found := may_precede(a, b, depth))), None)


def require_no_effects(program: Program, accesses: Iterable[Access]) -> None:
    for access in accesses:
        if access.memory is WORLD and access.is_write:
            cause = f"{races.actor(access)} would run a different number of times, but it "
            program.refuse(cause + races.describe_effects(access), access.node)


def require_no_calls(program: Program, roots: Iterable[Stmt | Expr]) -> None:
    """Require that some expressions have no effects of any kind, even on the program's buffers."""
    for node in subexprs(*(root for root in roots if isinstance(root, Expr))):
        if isinstance(node, Call) and calls.is_effectful(node):
            cause = (
                f"the call of {calls.name_of(node)} has effects, and must run exactly as written"
            )
            program.refuse(cause, node, hint="Put the call in a let, or in a block of its own.")


def require_distinct_elements(program: Program, accesses: Iterable[Access]) -> None:
    """Require that no store goes through a buffer whose elements overlap in memory."""
    for access in accesses:
        if access.is_write and (named := access.named) and access.buffer is not named:
            place = access.site.placement(named)
            if place.strides is not None and place.relative is None:
                program.refuse(f"different elements of {named.name} may overlap", access.node)


def refuse_reversal(
    program: Program, conflict: Conflict, *places: object, hint: str = ""
) -> NoReturn:
    """Refuse a step that would run the second access of a conflict before the first."""
    first, second, cell = conflict
    what = cell or first.access.buffer.name
    if first.access.memory is WORLD:
        effect, hint = "have its effects in a different order", ""
    elif not second.access.is_write:
        effect = f"read {what} before it is written"
    elif first.access.is_write:
        effect = f"write {what} before an earlier write, which would overwrite it"
    else:
        effect = f"overwrite {what} before it is read"
    cause = f"{races.actor(second.access)} {'would' if cell else 'might'} {effect}."
    detail = races.describe(conflict, ", and would now run first")
    program.refuse(f"{cause}\n  {detail}", *places, hint=hint)


def describe_gap(gap: Gap) -> str:
    return gap.cell or f"an element of {gap.at.access.buffer.name}"
