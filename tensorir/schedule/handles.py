"""Handles: references to a schedule's loops, blocks and sampled numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from tensorir.errors import ScheduleError
from tensorir.ir import Block, For, printer

if TYPE_CHECKING:
    from tensorir.schedule.state import ScheduleState

ROOT, INLINE = -1, -2  # The non-loop locations that sample_compute_location can choose.


@dataclass(frozen=True, slots=True, repr=False)
class _NodeHandle:
    """`str` gives the name, for messages. `repr` adds what the handle currently refers to."""

    id: int
    function: str = field(compare=False)
    name: str = field(compare=False)
    # A weak reference to its schedule: a search creates thousands, which must be freed promptly.
    origin: Callable[[], ScheduleState | None] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        sch = self.origin and self.origin()
        if sch is None or self.id in (ROOT, INLINE):
            return str(self)
        assert isinstance(self, LoopRV | BlockRV)
        match node := sch._node(self):
            case For():
                state = f" in {printer.summary(node)}"
            case Block():
                state = f": {text}" if (text := printer.summary(node)) else ""
            case None:
                step = sch._step_that_replaced(self)
                state = f", which {step} replaced" if step else ", from a step that was undone"
        return f"{str(self)[:-1]}{state}>"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.id, self.function, self.name)


class LoopRV(_NodeHandle):
    """A loop handle. It is valid as long as the loop exists, also in copies of the schedule."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"<loop {self.name}>"


class BlockRV(_NodeHandle):
    """A block handle. It is valid as long as the block exists."""

    __slots__ = ()

    def __str__(self) -> str:
        return f'<block "{self.name}">'


@dataclass(frozen=True, slots=True, eq=False)
class ExprRV:
    """A sampled number. Pass it to steps unchanged, so that a replay can sample a new value."""

    value: int | float

    def __int__(self) -> int:
        return int(self.value)

    def _refuse(self, *_: object) -> NoReturn:
        raise ScheduleError(
            f"cannot compute with {self}: a trace cannot record arithmetic on a sampled number",
            hint="Sample the final values, or use sch.get(handle), which is fixed on replay.",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _refuse
    __pow__ = __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __repr__(self) -> str:
        return f"<sampled {self.value}>"


Handle = LoopRV | BlockRV | ExprRV
