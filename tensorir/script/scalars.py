"""Infers which scalar variables of a function are mutable, and their types.

Both depend on assignments that come later in the text, and the types of expressions depend on them
in turn. So a function is evaluated again whenever a pass over it makes a variable mutable or wider.
Neither is ever undone, so the passes end.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable

from tensorir.errors import ScriptError
from tensorir.ir import BOOL, FLOAT32, INT64, DType, Expr, IntImm, build
from tensorir.ir.expr import Operand
from tensorir.script.syntax import record

_FLOAT64, _UINT64 = DType("float64"), DType("uint64")


@record
class Variable:
    """What is known about the variable that one assignment defines. It outlives a pass."""

    name: str
    loop_depth: int
    starts_constant: bool
    is_mutable: bool = False
    scope_end: int | None = None  # where its body ends in the text; None in a macro
    dtype: DType | None = None  # inferred; None if it is immutable or its type is declared


class Scalars:
    def __init__(self) -> None:
        self._variables: dict[Hashable, Variable] = {}
        self._joined: dict[Hashable, dict[str, Variable]] = {}
        self.begin_pass()

    def begin_pass(self) -> None:
        self._counts: Counter[Hashable] = Counter()
        self._has_changed = False
        self.shadowings: list[tuple[str, str, int]] = []  # a warning, its file and its line
        self._inexact: list[Variable] = []

    def needs_another_pass(self) -> bool:
        if self._has_changed:
            return True
        # Only now are the integers assigned to these known not to become floats themselves.
        for variable in self._inexact:
            assert variable.dtype is not None
            variable.dtype = _FLOAT64.with_lanes(variable.dtype.lanes)
        return bool(self._inexact)

    def define(self, place: Hashable, fresh: Variable) -> Variable:
        """`fresh`, or its counterpart from an earlier pass. An unrolled loop repeats a place."""
        self._counts[place] += 1
        return self._variables.setdefault((place, self._counts[place]), fresh)

    def joined(self, place: Hashable) -> dict[str, Variable]:
        """The variables that the branches of the `if` at this place set for later statements."""
        self._counts[place] += 1
        return self._joined.setdefault((place, self._counts[place]), {})

    def make_mutable(self, variable: Variable) -> None:
        self._has_changed |= not variable.is_mutable
        variable.is_mutable = True

    def assign(self, variable: Variable, value: Operand) -> DType:
        """Widen the variable until it holds `value`, and return its type."""
        old = variable.dtype
        new = variable.dtype = _joined(old or _type_of(value), value)
        self._has_changed |= old is not None and new is not old
        given = _type_of(value)
        if new.is_float and given.is_integer and new.bits < 64 and not _is_exact(value, new):
            self._inexact.append(variable)
        if new.scalar is _UINT64 and given.kind == "int" and _may_be_negative(value):
            raise ScriptError(
                f"{variable.name} is assigned both uint64 and {given}, and no type holds both",
                hint=f"Cast one of them, or declare the type: {variable.name}: T.int64 = ...",
            )
        return new


def _type_of(value: Operand) -> DType:
    if isinstance(value, float) and not _in_range(value, FLOAT32):
        return _FLOAT64
    if isinstance(value, int) and value >= 2**63:
        return _UINT64
    return build.as_expr(value).dtype


def _joined(dtype: DType, value: Operand) -> DType:
    """The type of a variable of type `dtype` that is also assigned `value`."""
    if not isinstance(value, Expr) and _takes_literal(dtype.scalar, value):
        return dtype
    given = _type_of(value)
    joined = build.common_type(dtype, given)
    signed = [each.bits for each in (dtype, given) if each.kind == "int"]
    if joined.kind == "uint" and signed and joined.bits < 64:
        return DType(f"int{2 * joined.bits}").with_lanes(joined.lanes)
    integers = [each.bits for each in (dtype, given) if each.is_integer]
    if joined.is_float and integers and integers[0] > _digits(joined) and joined.bits < 32:
        return FLOAT32.with_lanes(joined.lanes)
    return joined


def _takes_literal(dtype: DType, value: float) -> bool:
    if dtype.is_float:
        return _in_range(value, dtype) if isinstance(value, float) else _is_exact(value, dtype)
    if dtype is BOOL:
        return isinstance(value, bool)
    return isinstance(value, int) and dtype.is_integer and dtype.holds(value)


def _in_range(value: float, dtype: DType) -> bool:
    """Whether it neither overflows nor becomes subnormal."""
    form = dtype.float_format
    if math.isinf(value):
        return form.has_infinity
    if not value or math.isnan(value) or dtype.bits == 64:
        return True
    return 2.0 ** (1 - form.bias) <= abs(value) < form.overflow


def _digits(dtype: DType) -> int:
    """The bits of a float's significand."""
    return dtype.float_format.fraction_bits + 1 if dtype.is_float else 0


def _is_exact(value: Operand, dtype: DType) -> bool:
    """Whether a float type holds an integer value exactly."""
    number = value.value if isinstance(value, IntImm) else value
    if isinstance(number, Expr):
        return number.dtype.bits <= _digits(dtype)
    bits = f"{abs(int(number)):b}"
    fits = INT64.holds(int(number)) and _in_range(float(number), dtype)
    return fits and len(bits.rstrip("0")) <= _digits(dtype)


def _may_be_negative(value: Operand) -> bool:
    number = value.value if isinstance(value, IntImm) else value
    return not number.is_index if isinstance(number, Expr) else number < 0
