"""The semantics of each operator, cast and math function, on one lane.

An integer or a bool is a Python int. A float is a numpy scalar of the same type, so that every
operation rounds correctly for that type.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from tensorir.ir import BOOL, FLOAT32, INT32, INT64, DType

Value: TypeAlias = Any  # an int, a numpy float, a Pointer or Poison
Function: TypeAlias = Callable[..., Value]

_IN_NUMPY = frozenset({"float16", "float32", "float64"})


@cache
def numpy_type(dtype: DType) -> np.dtype[Any]:
    """The type of one lane."""
    if dtype.is_float and dtype.scalar not in _IN_NUMPY:
        import ml_dtypes  # It takes most of a second to load.

        extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype.scalar))
        return extension
    return np.dtype(str(dtype.scalar))


@cache
def wrapper(dtype: DType) -> Callable[[int], int]:
    least, greatest = dtype.limits
    return lambda value: value if least <= value <= greatest else dtype.wrap(value)


def constant(value: float | Fraction, dtype: DType) -> Value:
    """The value of `dtype` nearest to an exact one."""
    if not dtype.is_float:
        return int(value)
    make = numpy_type(dtype).type
    if isinstance(value, int) and abs(value) < 2**53:
        value = float(value)
    form = dtype.float_format
    # numpy and ml_dtypes would convert through another float type, and so round twice.
    if isinstance(value, float):
        return make(value if dtype in _IN_NUMPY else form.rounded(value))
    exact = Fraction(value)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, 1 - form.bias) - form.fraction_bits)
    size = round(abs(exact) / spacing) * spacing
    return make((math.inf if size > form.greatest else float(size)) * (-1 if exact < 0 else 1))


def cast(source: DType, target: DType) -> Function:
    if target is BOOL:
        return lambda value: bool(value != 0)
    if target.is_float:
        exact = float if source.is_float else int
        return lambda value: constant(exact(value), target)
    if not source.is_float:
        return wrapper(target)
    least, greatest = target.limits
    return lambda value: 0 if value != value else int(max(least, min(greatest, float(value))))


def reinterpret(source: DType, target: DType, lane: int) -> Function:
    """One lane of the bits of the given source lanes, read as `target`."""

    def run(*values: Value) -> Value:
        value = np.array(values, numpy_type(source)).view(numpy_type(target))[lane]
        return value if target.is_float else int(value)

    return run


def _truncated(a: int, b: int) -> int:
    quotient = abs(a) // abs(b) if b else 0
    return quotient if (a < 0) == (b < 0) else -quotient


def _minimum(a: Value, b: Value) -> Value:
    return a if a != a or a < b or (a == b and math.copysign(1, a) < 0) else b


def _maximum(a: Value, b: Value) -> Value:
    return a if a != a or a > b or (a == b and math.copysign(1, a) > 0) else b


_COMPARISONS: dict[str, Function] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

_ON_FLOATS: dict[str, Function] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": np.floor_divide,
    "%": np.remainder,
    "min": _minimum,
    "max": _maximum,
}

# The exact results, before wrapping to the type.
ON_INTEGERS: dict[str, Function] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _truncated,
    "truncmod": lambda a, b: a - _truncated(a, b) * b if b else 0,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}


@cache
def binary(op: str, dtype: DType) -> Function:
    """`op` on two operands of type `dtype`."""
    if op in _COMPARISONS:
        compare = _COMPARISONS[op]
        return (lambda a, b: bool(compare(a, b))) if dtype.is_float else compare
    if dtype.is_float:
        return _ON_FLOATS[op]
    bits, wrap = dtype.bits, wrapper(dtype)
    if op == "<<":
        return lambda a, b: wrap(a << b) if 0 <= b < bits else 0
    if op == ">>":
        return lambda a, b: a >> (b if 0 <= b < bits else bits)
    exact = ON_INTEGERS[op]
    return lambda a, b: wrap(exact(a, b))


# These are computed in float64, and the result is then rounded.
FLOAT_MATH: dict[str, Function] = {
    "exp": np.exp, "exp2": np.exp2, "exp10": lambda x: np.power(10.0, x), "expm1": np.expm1,
    "log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p,
    "sin": np.sin, "cos": np.cos, "tan": np.tan,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "pow": np.power, "hypot": np.hypot,
    "cbrt": np.cbrt, "erf": math.erf, "erfc": math.erfc, "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "fabs": abs, "negative": operator.neg, "copysign": np.copysign, "fmod": np.fmod,
    "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint, "nearbyint": np.rint,
}  # fmt: skip


def _fma(dtype: DType, *operands: Value) -> Value:
    a, b, c = map(float, operands)
    if not (math.isfinite(a) and math.isfinite(b)):
        return constant(a * b + c, dtype)
    if not math.isfinite(c):
        return constant(c, dtype)
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return constant(exact or a * b + c, dtype)  # A fraction has no signed zero.


def _fixed_point(x: int, y: int, left: int, right: int) -> int:
    """x * y * 2**(left - right), to the nearest integer with ties rounded up, in 64 bits."""
    shift_left, shift_right = binary("<<", INT64), binary(">>", INT64)
    product = shift_left(x, left) * y + shift_left(1, right - 1)
    return INT32.wrap(shift_right(INT64.wrap(product), right))


def lanewise(name: str, dtype: DType) -> Function:
    """A function of `ir.calls.LANEWISE` or `FIXED_POINT` on arguments of type `dtype`."""
    if name in FLOAT_MATH:
        function = FLOAT_MATH[name]
        return lambda *args: constant(float(function(*map(float, args))), dtype)
    mask, wide = (1 << dtype.bits) - 1, FLOAT32 if dtype.is_narrow_float else dtype
    others: dict[str, Function] = {
        "fma": lambda *args: constant(float(_fma(wide, *args)), dtype),
        "nextafter": lambda a, b: b if a == b else np.nextafter(a, b),  # C's choice of zero
        "isnan": math.isnan,
        "isinf": math.isinf,
        "isfinite": math.isfinite,
        "bitwise_not": lambda value: dtype.wrap(-1 - value),
        "popcount": lambda value: (value & mask).bit_count(),
        "clz": lambda value: dtype.bits - (value & mask).bit_length(),
        "q_multiply_shift": lambda x, y, q, s: _fixed_point(x, y, max(s, 0), max(-s, 0) + q),
        "q_multiply_shift_per_axis": lambda x, y, left, right, q, shifts_left, _: _fixed_point(
            x, y, left if shifts_left else 0, right + q
        ),
        "likely": lambda value: value,
    }
    return others[name]
