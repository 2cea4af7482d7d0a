"""Checking that a new execution order preserves every dependence."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from tensorir.analysis import races
from tensorir.analysis.accesses import Access
from tensorir.analysis.allocation import is_private
from tensorir.analysis.dependences import (
    Conflict,
    conflicting_pairs,
    distinct,
    may_meet,
    may_precede,
    reversed_by,
)
from tensorir.analysis.memory import WORLD
from tensorir.ir import For
from tensorir.schedule.changes import Concurrent, Interleaved, Moved, Permuted, Reordered, Unordered
from tensorir.schedule.program import Program
from tensorir.schedule.verify.conflicts import (
    both_possible,
    common_depth,
    refuse_reversal,
    require_distinct_elements,
)
from tensorir.schedule.verify.stability import read_settled_values


def check_reordered(before: Program, after: Program, change: Reordered) -> None:
    match change:
        case Concurrent(loop):
            _check_concurrent(before, after, after.now(loop))
        case Permuted():
            _check_permuted(change)
        case Moved(both, old, new):
            require_order_kept(both, old, new, both.accesses_besides(old, new))
        case Interleaved():
            _check_interleaved(after, change)
        case Unordered():
            _check_unordered(change)
        case _:
            raise NotImplementedError(change)


def require_order_kept(
    both: Program,
    old: Sequence[Access],
    new: Sequence[Access],
    others: Sequence[Access],
    hint: str = "",
) -> None:
    """Require that no conflicting access runs between the old and the new time of an access."""
    if not old or not new:
        return
    old, new, depth = distinct(old), distinct(new), common_depth([*old, *new])
    nearby = [access for access in others if access.site.time[:depth] == old[0].site.time[:depth]]
    for other in dict.fromkeys(other for other, _ in conflicting_pairs(nearby, old)):
        for is_write in (False, True) if other.is_write else (True,):
            was, now = (
                [a for a in group if a.memory == other.memory and a.is_write == is_write]
                for group in (old, new)
            )
            before = [(access, other) for access in was], [(other, access) for access in now]
            after = [(other, access) for access in was], [(access, other) for access in now]
            for held, broken in before, after:
                conflict = both_possible(held, broken, depth)
                if conflict and (is_write or not read_settled_values(both, was + now, depth)):
                    refuse_reversal(both, conflict, other.node, hint=hint)


def _check_permuted(change: Permuted) -> None:
    program, loops = change.program, change.loops
    inside = [a for a in program.accesses_in(change.inner) if loops[-1] in a.site.time]
    for a, b in conflicting_pairs(inside, inside):
        conflict = reversed_by(a, b, loops, change.keys)
        if conflict and not is_private(program.memories[a.memory], loops[-1]):
            hint = change.hint if conflict.cell else ""
            refuse_reversal(program, conflict, *change.places, hint=hint)


def _check_interleaved(after: Program, change: Interleaved) -> None:
    """Require that no access moves ahead of a conflicting one from an earlier statement."""
    positions, depth = change.positions, len(after.inside(change.parent).time)
    accesses = [access for access in after.accesses if access.stmt in positions]
    for a, b in conflicting_pairs(accesses, accesses):
        if positions[a.stmt] > positions[b.stmt] and (conflict := may_precede(a, b, depth)):
            conflict = conflict._replace(first=conflict.second, second=conflict.first)
            refuse_reversal(after, conflict, a.node)


def _check_unordered(change: Unordered) -> None:
    program, accesses = change.program, change.program.accesses_in(change.block)
    operands: dict[object, list[Access]] = {}
    for node, operand in change.operands:
        operands.setdefault(operand, []).extend(a for a in accesses if a.node is node)
    require_distinct_elements(program, itertools.chain(*operands.values()))
    depth = len(program.inside(change.block).time)
    for these, those in itertools.combinations(operands.values(), 2):
        for a, b in conflicting_pairs(these, those):
            if may_meet(a, b, depth):
                cause = (
                    f"the tile writes elements of {a.buffer.name} that may alias another operand"
                )
                place = a.node if b.is_write else b.node
                program.refuse(cause, place, hint="Give that operand a copy with cache_read.")


def _check_concurrent(before: Program, after: Program, loop: For) -> None:
    conflict = next(_races(after, loop), None)
    old = before.now(loop) if loop.id in before.paths else None
    if conflict and old is not None and (old.kind, old.thread) == (loop.kind, loop.thread):
        # Ignore races that this loop already had; report new ones.
        known = {_parties(found) for found in _races(before, old)}
        conflict = next((x for x in _races(after, loop) if _parties(x) not in known), None)
    if conflict is None:
        return
    first, second, cell = conflict
    name, hint = loop.loop_var.name, ""
    if cell is None and first.access.memory is not WORLD:
        hint = "If they are known to be independent, apply the step under `with sch.unchecked():`."
    elif first.access.reduction or second.access.reduction:
        hint = f"Loop {name} carries a reduction; use rfactor({name}, ...) to get partial results."
    after.refuse(races.describe_race(loop, conflict), loop, hint=hint)


def _races(program: Program, loop: For) -> Iterator[Conflict]:
    inside = program.accesses_in(loop)
    return races.races(loop, inside, races.private_memories(loop, inside, program.memories))


def _parties(conflict: Conflict) -> tuple[object, ...]:
    """Identify a conflict by its memory and blocks, which a step preserves."""
    accesses = conflict.first.access, conflict.second.access
    return accesses[0].memory.owner.data, frozenset(a.block and a.block.id for a in accesses)
