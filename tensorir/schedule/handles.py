"""Handles: references to a schedule's loops, blocks and sampled numbers."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from tensorir.errors import ScheduleError
from tensorir.ir import Block, Expr, For, Operator, Var, build, printer
from tensorir.ir.expr import Foreign
from tensorir.ir.tracing import is_called_by_user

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


def _arithmetic(op: Operator, reflected: bool = False) -> Callable[[ExprRV, object], Expr]:
    def apply(self: ExprRV, other: object) -> Expr:
        a, b = self.as_expr(), other.as_expr() if isinstance(other, Foreign) else other
        if not isinstance(b, Expr | numbers.Integral):
            self._refuse()
        b = b if isinstance(b, Expr) else int(b)
        return build.binary(op, b, a) if reflected else build.binary(op, a, b)

    return apply


@dataclass(frozen=True, slots=True, eq=False)
class ExprRV(Foreign):
    """A sampled number, or a symbolic size. Arithmetic on it gives an expression in which `symbol`
    stands for it, so that a trace can record the arithmetic and a replay can sample a new value."""

    value: int | float | Var
    symbol: Var = field(default_factory=lambda: Var("sampled"))

    def __int__(self) -> int:
        return int(self.value)  # type: ignore[arg-type]

    def as_expr(self) -> Var:
        if isinstance(self.value, float):
            self._refuse()
        return self.value if isinstance(self.value, Var) else self.symbol

    def _refuse(self, *_: object) -> NoReturn:
        raise ScheduleError(
            f"cannot compute with {self} in this way: a trace records + - * // % << >> on integers",
            hint="Sample the final values, or use sch.get(handle), which is fixed on replay.",
        )

    __add__, __radd__ = _arithmetic("+"), _arithmetic("+", reflected=True)
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __mul__, __rmul__ = _arithmetic("*"), _arithmetic("*", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __lshift__, __rlshift__ = _arithmetic("<<"), _arithmetic("<<", reflected=True)
    __rshift__, __rrshift__ = _arithmetic(">>"), _arithmetic(">>", reflected=True)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        """Handles compare by identity. Against a number, False would look like an answer."""
        if isinstance(other, numbers.Real) and is_called_by_user():
            self._refuse()
        return self is other

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return self._refuse() if is_called_by_user() else True

    def __neg__(self) -> Expr:
        return 0 - self

    def __repr__(self) -> str:
        return f"<{'size' if isinstance(self.value, Var) else 'sampled'} {self.value}>"


Handle = LoopRV | BlockRV | ExprRV
