"""Emit the elementwise math functions.

LLVM turns a vector exp into one libm call per lane, so the float32 functions that models use are
emitted inline, without branches. Scalars use the same code, so vectorizing changes no result.
scripts/fit_math.py fits the polynomials, and scripts/measure_math.py measures the errors.
"""

import math
from collections.abc import Callable, Sequence

from tensorir.codegen.llvm import coefficients
from tensorir.codegen.llvm.halves import narrow, widen
from tensorir.codegen.llvm.writer import Operand, Value
from tensorir.ir import FLOAT32
from tensorir.lowering.common.fuse_multiply_add import has_fma

_INSTRUCTIONS = {
    **{name: name for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "copysign", "fma")},
    "round": "rint",
    "nearbyint": "rint",
}

# Adding 1.5 * 2**23 to a small float rounds it to an integer, which lands in the sum's low bits.
_ROUNDER = 1.5 * 2**23
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 355 / 512  # has so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH


def float_math(name: str, args: Sequence[Value]) -> Value:
    dtype = args[0].dtype
    if name == "nextafter":
        return _nextafter(*args)
    x, *others = map(widen, args)
    if name in _INSTRUCTIONS:
        result = x.intrinsic(_INSTRUCTIONS[name], *others)
    elif name in _ANY_WIDTH:
        result = _ANY_WIDTH[name](x)
    elif name in _FLOAT32_ONLY and x.dtype.scalar is FLOAT32:
        result = _FLOAT32_ONLY[name](x)
    elif name == "pow":
        result = _pow(x, *others)
    else:
        result = _libm(name, x, *others)
    return narrow(result, dtype)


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


def _libm(name: str, *args: Value) -> Value:
    code, dtype = args[0].code, args[0].dtype
    name += "f" if dtype.scalar is FLOAT32 else ""
    # Nothing reads errno. LLVM would evaluate a known function itself, and may round differently.
    pure = "nounwind willreturn memory(none) nobuiltin"
    lanes = ([x.lane(i) for x in args] for i in range(dtype.lanes))
    return code.vector([code.call_c(dtype.scalar, name, *lane, attributes=pure) for lane in lanes])


def _pow(x: Value, y: Value) -> Value:
    """LLVM folds the selects if the exponent is a constant, so the common powers need no call, and
    give the same bits as when the exponent is data."""
    root = x.compare("==", -math.inf).select(math.inf, (x + 0.0).intrinsic("sqrt"))
    result = _libm("pow", x, y)
    for exponent, value in (2, x * x), (1, x), (0.5, root), (-1, 1 / x):
        result = y.compare("==", exponent).select(value, result)
    return result


def _nextafter(x: Value, toward: Value) -> Value:
    unsigned = f"uint{x.dtype.bits}"
    bits, goal = x.view(unsigned), toward.view(unsigned)
    a, b = widen(x), widen(toward)
    shrinks = (a < b) ^ (a > 0)
    result = shrinks.select(bits - 1, bits + 1)
    result = a.compare("==", 0).select(goal & (1 << x.dtype.bits - 1) | 1, result)
    result = (a.compare("==", b) | b.compare("!=", b)).select(goal, result)
    return a.compare("!=", a).select(bits, result).view(x.dtype.scalar)


def _fma(a: Value, b: Operand, c: Operand) -> Value:
    """Not llvm.fmuladd, which LLVM may fuse in one place and not in another."""
    return a.intrinsic("fma", b, c) if has_fma(a.code.module.target) else a * b + c


def _polynomial(x: Value, terms: Sequence[float]) -> Value:
    """terms[0] + terms[1] * x + ..."""
    result = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        result = _fma(result, x, term)
    return result


def _at_most(x: Value, limit: float) -> Value:
    return (x > limit).select(limit, x)  # propagates NaN


def _at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)


def _power_of_two(exponent: Value) -> Value:
    """2**n, from an integer whose low nine bits are those of n."""
    return ((exponent << 23) + (127 << 23)).view(FLOAT32)


def _scale(x: Value, rounded: Value) -> Value:
    """x * 2**n, where `rounded` is n + _ROUNDER. Two factors cover subnormals and infinity."""
    exponent = rounded.view("int32")
    half = exponent >> 1
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _reduce(x: Value) -> tuple[Value, Value]:
    """n + _ROUNDER and r, where x = n ln 2 + r and |r| <= ln 2 / 2."""
    rounded = _fma(x, _LOG2_E, _ROUNDER)
    n = rounded - _ROUNDER
    return rounded, _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))


def _exp(x: Value) -> Value:
    rounded, r = _reduce(_at_least(_at_most(x, 89), -104))
    # Underflow costs a hundred cycles on some CPUs, and masked inputs often cause it.
    return _scale((x < -104).select(0, _polynomial(r, (1, 1, *coefficients.EXP))), rounded)


def _exp2(x: Value) -> Value:
    x = _at_least(_at_most(x, 129), -151)
    rounded = x + _ROUNDER
    return _scale(_polynomial(x - (rounded - _ROUNDER), (1, *coefficients.EXP2)), rounded)


def _logarithm(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """`combine(n, ln m)`, where x = m * 2**n and m is within a factor of sqrt(2) of 1."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).view("int32")
    exponent = (bits - 0x3F35_04F3) >> 23  # the bits of sqrt(1/2)
    f = (bits - (exponent << 23)).view(FLOAT32) - 1
    n = subnormal.select(exponent - 23, exponent).convert("sitofp", FLOAT32)
    result = combine(n, _fma(f * f, _polynomial(f, coefficients.LOG), f))
    result = (x < math.inf).select(result, x)
    return (x < 0).select(math.nan, x.compare("==", 0).select(-math.inf, result))


def _log(x: Value) -> Value:
    return _logarithm(x, lambda n, rest: _fma(n, _LN2_HIGH, _fma(n, _LN2_LOW, rest)))


def _log2(x: Value) -> Value:
    return _logarithm(x, lambda n, rest: _fma(rest, _LOG2_E, n))


def _log1p(x: Value) -> Value:
    """ln(1 + x), corrected for the rounding error of 1 + x."""
    total = x + 1
    lost = (x - (total - 1)) / total
    result = _log(total) + ((total > 0) & (total < 2.0**24)).select(lost, 0)
    return total.compare("==", 1).select(x, result)


def _tanh(x: Value) -> Value:
    """e / (e + 2), where e = exp(2|x|) - 1 is formed without cancellation."""
    size = _at_most(x.intrinsic("fabs"), 10)
    rounded, r = _reduce(size + size)
    power = _power_of_two(rounded.view("int32"))
    e = _fma(_fma(r * r, _polynomial(r, coefficients.EXP), r), power, power - 1)
    return (e / (e + 2)).intrinsic("copysign", x)


def _erf(x: Value) -> Value:
    """An odd polynomial near zero, and 1 - 2**polynomial further out."""
    size = _at_most(x.intrinsic("fabs"), coefficients.ERF_END)
    near = _fma(size, _polynomial(size * size, coefficients.ERF_NEAR), size)
    exponent = _polynomial(size - 1, coefficients.ERF_FAR)
    rounded = exponent + _ROUNDER
    fraction = _polynomial(exponent - (rounded - _ROUNDER), (1, *coefficients.EXP2))
    far = _fma(-fraction, _power_of_two(rounded.view("int32")), 1)
    return (size > coefficients.ERF_SWITCH).select(far, near).intrinsic("copysign", x)


def _sigmoid(x: Value) -> Value:
    """In this form the exponential cannot overflow, so very negative inputs stay accurate."""
    small = float_math("exp", [-x.intrinsic("fabs")])
    return (x > 0).select(1, small) / (small + 1)


_ANY_WIDTH: dict[str, Callable[[Value], Value]] = {
    "negative": lambda x: -x,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "sigmoid": _sigmoid,
    "exp10": lambda x: _libm("pow", x.like(10), x),  # exp10 is not standard C, and macOS lacks it.
}
_FLOAT32_ONLY: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "exp2": _exp2,
    "log": _log,
    "log2": _log2,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
}
