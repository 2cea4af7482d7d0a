"""The legality gate. Every step passes through `verify` before it takes effect.

A primitive declares changes of five kinds, each in a module here with the check that it needs. Some
have a field `both`: a program that contains the code at both its old and its new position, so that
the execution order of their accesses can be compared.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tensorir.analysis.races import CONCURRENT
from tensorir.analysis.top_level import TopLevel
from tensorir.errors import ScheduleError
from tensorir.ir import For
from tensorir.ir.stmt import MAX_NESTING
from tensorir.schedule.program import Change, Edit, Program
from tensorir.schedule.verify.recomputed import Rewritten
from tensorir.schedule.verify.reordered import Concurrent


def verify(before: Program, edit: Edit) -> Program:
    """Return the edited program, or raise `ScheduleError` if its results might differ."""
    after = _plain(edit.program)
    changed = after.outline.parts_not_in(before.outline)
    if after.outline.depth_of(changed) >= MAX_NESTING:
        raise ScheduleError(f"loops and blocks would be nested {MAX_NESTING} deep or more")
    _check(before, after, *edit.changes)
    if edit.may_reorder:
        if (name := after.outline.stray_name) is not None and before.outline.stray_name is None:
            raise ScheduleError(f"{name.name} would be used where it is not defined")
        _check(before, after, *_changed_concurrent_loops(before, changed))
        if edit.keeps_calls:
            _check(before, after, Rewritten())
    return after


def checked(before: Program, edit: Edit) -> Edit:
    """Check an edit's changes now, for a primitive that has alternatives to try if they fail."""
    _check(before, _plain(edit.program), *edit.changes)
    return edit._replace(changes=())


def _plain(program: Program) -> Program:
    is_plain = program.is_checked and not program.framed  # Its cached analyses are reusable.
    return program if is_plain else replace(program, framed=frozenset(), is_checked=True)


def _check(before: Program, after: Program, *changes: Change) -> None:
    for change in changes if before.is_checked else ():
        change.check(before, after)


def _changed_concurrent_loops(before: Program, changed: list[TopLevel]) -> Iterator[Concurrent]:
    for key, path in (item for part in changed for item in part.paths.items()):
        loop, is_same = path[-1], key in before.paths and before.paths[key][-1] is path[-1]
        if isinstance(loop, For) and loop.kind in CONCURRENT and not is_same:
            yield Concurrent(loop)
