"""Memoization of schedule steps.

The candidates of a search take the same steps until their decisions differ. A step is a pure
function of an immutable program, so each needs to be applied and verified only once.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Self

from tensorir.errors import ScheduleError
from tensorir.ir import Buffer, Expr
from tensorir.ir.traverse import variables
from tensorir.schedule import IndexMap, Schedule
from tensorir.schedule.handles import Handle
from tensorir.schedule.program import Edit, Program

_KEPT_STEPS = 1500  # Each holds a program's analyses.


class _Step(NamedTuple):
    before: object  # kept alive, so that its id is not reused
    after: Any
    programs: dict[str, Program]
    result: object  # what it returned, or the error that refused it


class Memo(OrderedDict[Hashable, _Step]):
    """An LRU cache; the least recently used entries come first."""


class MemoizedSchedule(Schedule):
    """A schedule that caches its steps in `memo`, which its copies share."""

    memo: Memo | None = None

    def copy(self) -> Self:
        other = super().copy()
        other.memo = self.memo
        return other

    def _apply(self, primitive: Callable[..., Edit], given: Mapping[str, Any]) -> Any:
        draws = given.get("decision", False) is None
        if self.memo is None or draws or (arguments := _frozen(list(given.items()))) is None:
            return super()._apply(primitive, given)
        before = self._version
        key = id(before), primitive, self._is_checked, arguments
        if key not in self.memo:
            try:
                result = super()._apply(primitive, given)
            except ScheduleError as error:
                result = error.with_traceback(None)
            self.memo[key] = _Step(before, self._version, dict(self._programs), result)
            if len(self.memo) > _KEPT_STEPS:
                self.memo.popitem(last=False)
        self.memo.move_to_end(key)
        _, self._version, programs, result = self.memo[key]
        self._programs = dict(programs)
        if isinstance(result, ScheduleError):
            raise ScheduleError(result.cause, place=result.place, hint=result.hint)
        return list(result) if isinstance(result, list) else result


def _frozen(value: object) -> Hashable | None:
    """A hashable key that only equal arguments share, or None if there is no such key."""
    if isinstance(value, list | tuple):
        items = [*map(_frozen, value)]
        return None if None in items else (type(value), *items)
    if isinstance(value, IndexMap):
        return IndexMap, value.as_python()
    if isinstance(value, Handle | Buffer):
        return value
    if isinstance(value, Expr):
        return Expr, value.dtype, str(value), *(var.serial for var in variables(value))
    is_plain = isinstance(value, int | float | str | None)
    return f"{type(value).__name__} {value!r}" if is_plain else None
