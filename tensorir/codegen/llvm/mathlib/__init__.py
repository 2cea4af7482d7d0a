"""Emit the elementwise math functions.

LLVM turns a vector exp into one libm call per lane, so each function is emitted inline, for float32
and float64. Scalars use the same code, so vectorizing changes no result.
scripts/fit_math.py fits the polynomials, and scripts/measure_math.py measures the errors.
"""

import math
from collections.abc import Callable, Sequence

from tensorir.codegen.llvm.mathlib import (
    error_functions,
    exponentials,
    libm,
    logarithms,
    powers,
    trigonometry,
)
from tensorir.codegen.llvm.mathlib.floats import fabs, has_fused
from tensorir.codegen.llvm.narrow_floats import narrow, widen
from tensorir.codegen.llvm.writer import Value

_INSTRUCTIONS = {
    **{name: name for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "copysign", "fma")},
    "round": "rint",
    "nearbyint": "rint",
}


def float_math(name: str, args: Sequence[Value]) -> Value:
    if name == "nextafter":
        return _nextafter(*args)
    x, *others = map(widen, args)
    if name in _INSTRUCTIONS:
        return narrow(x.intrinsic(_INSTRUCTIONS[name], *others), args[0].dtype)
    return narrow(_FUNCTIONS[name](x, *others), args[0].dtype)


def float_test(name: str, x: Value) -> Value:
    x = widen(x)
    if name == "isnan":
        return x.compare("!=", x)
    return x.intrinsic("fabs").compare("==" if name == "isinf" else "<", math.inf)


def integer_math(name: str, x: Value) -> Value:
    if name == "bitwise_not":
        return ~x
    if name == "popcount":
        return x.intrinsic("ctpop")
    return x.code.call(x.dtype, "@llvm.ctlz", [x, "i1 false"])


def _nextafter(x: Value, toward: Value) -> Value:
    unsigned = f"uint{x.dtype.bits}"
    bits, goal = x.view(unsigned), toward.view(unsigned)
    a, b = widen(x), widen(toward)
    shrinks = (a < b) ^ (a > 0)
    result = shrinks.select(bits - 1, bits + 1)
    if not x.dtype.float_format.has_negative_zero:
        result = result.compare("==", x.dtype.float_format.sign_bit).select(0, result)
    result = a.compare("==", 0).select(goal & (1 << x.dtype.bits - 1) | 1, result)
    result = (a.compare("==", b) | b.compare("!=", b)).select(goal, result)
    return a.compare("!=", a).select(bits, result).view(x.dtype.scalar)


def _fmod(x: Value, y: Value) -> Value:
    """One fused multiply-add gives the exact remainder, unless the quotient is very large."""
    if not has_fused(x):
        return libm.call("fmod", x, y)
    a, b = fabs(x), fabs(y)
    quotient = (a / b).intrinsic("trunc")
    rest = (-quotient).intrinsic("fma", b, a)
    rest = (rest < 0).select(rest + b, rest)  # The division rounded up to an integer.
    is_rare = (quotient > 2.0**x.dtype.float_format.fraction_bits) | b.compare("==", math.inf)
    return libm.call_where(is_rare, "fmod", [x, y], otherwise=rest.intrinsic("copysign", x))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "negative": lambda x: -x,
    "fmod": _fmod,
    "exp": exponentials.exp,
    "exp2": exponentials.exp2,
    "exp10": exponentials.exp10,
    "expm1": exponentials.expm1,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "sigmoid": exponentials.sigmoid,
    "log": logarithms.log,
    "log2": logarithms.log2,
    "log10": logarithms.log10,
    "log1p": logarithms.log1p,
    "asinh": logarithms.asinh,
    "acosh": logarithms.acosh,
    "atanh": logarithms.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "pow": powers.power,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "cbrt": powers.cbrt,
    "hypot": powers.hypot,
    "erf": error_functions.erf,
    "erfc": error_functions.erfc,
}
