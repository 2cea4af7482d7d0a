"""The exponentials, and the functions made from them.

Each writes its argument as n ln 2 + r with |r| <= ln 2 / 2, and evaluates a polynomial in r.
"""

from tensorir.codegen.llvm.mathlib import coefficients
from tensorir.codegen.llvm.mathlib.floats import (
    LN2,
    LN10,
    at_least,
    at_most,
    bits_of,
    exact_product,
    exact_sum,
    fabs,
    fma,
    horner,
    nearest_integer,
    pair,
    polynomial,
    power_of_two,
    precision,
    rounder,
    scale,
    short_pair,
)
from tensorir.codegen.llvm.writer import Value

# By the width of the type: arguments at which the function has underflowed and overflowed.
_EXP_RANGE = {32: (-104, 89), 64: (-746, 710)}
_EXP2_RANGE = {32: (-151, 129), 64: (-1076, 1025)}
_EXP10_RANGE = {32: (-46, 39), 64: (-324, 309)}


def _clamp(x: Value, ranges: dict[int, tuple[int, int]]) -> Value:
    low, high = ranges[x.dtype.bits]
    return at_least(at_most(x, high), low)


def _reduce(x: Value) -> tuple[Value, Value]:
    """The bits of n, and r."""
    n, exponent = nearest_integer(x, float(1 / LN2))
    high, low = short_pair(-LN2, x)
    return exponent, fma(n, low, fma(n, high, x))


def _reduce_to_pair(x: Value) -> tuple[Value, Value, Value]:
    """The bits of n, and r as a pair."""
    n, exponent = nearest_integer(x, float(1 / LN2))
    high, low = short_pair(-LN2, x)
    return exponent, fma(n, high, x), n * low


def exp(x: Value) -> Value:
    exponent, r = _reduce(_clamp(x, _EXP_RANGE))
    # Underflow costs a hundred cycles on some CPUs, and masked inputs often cause it.
    underflows = x < _EXP_RANGE[x.dtype.bits][0]
    return scale(underflows.select(0, polynomial(r, coefficients.EXP, 1, 1)), exponent)


def exp_of_pair(x: Value, x_low: Value) -> tuple[Value, Value, Value]:
    """The bits of n, and head and tail, where exp(x + x_low) = (head + tail) * 2**n."""
    clamped = _clamp(x, _EXP_RANGE)
    exponent, high, low = _reduce_to_pair(clamped)
    low += clamped.compare("==", x).select(x_low, 0)
    return exponent, *_exp_near_zero(high, low)


def _exp_near_zero(high: Value, low: Value) -> tuple[Value, Value]:
    r = high + low
    head, lost = exact_sum(r.like(1), high)
    return head, fma(r * r, polynomial(r, coefficients.EXPM1), low + lost)


def exp2(x: Value) -> Value:
    x = _clamp(x, _EXP2_RANGE)
    n, exponent = nearest_integer(x)
    return scale(polynomial(x - n, coefficients.EXP2, 1), exponent)


def exp10(x: Value) -> Value:
    """The error is under 1 ulp, so a power of ten that the type holds is exact."""
    x = _clamp(x, _EXP10_RANGE)
    n, exponent = nearest_integer(x, float(LN10 / LN2))
    high, low = short_pair(-LN2 / LN10, x)
    r, r_low = fma(n, high, x), n * low
    ln10, ln10_low = pair(LN10, x)
    product, lost = exact_product(r, ln10)
    head, tail = _exp_near_zero(product, fma(r_low, ln10, fma(r, ln10_low, lost)))
    return scale(head + tail, exponent)


def expm1(x: Value) -> Value:
    """Half of the result comes first, because 2**n can overflow where the result does not."""
    clamped = at_least(at_most(x, _EXP_RANGE[x.dtype.bits][1]), -precision(x))
    exponent, high, low = _reduce_to_pair(clamped)
    r, power = high + low, power_of_two(exponent, -1)
    rest = fma(r * r, polynomial(r, coefficients.EXPM1), low)
    half = fma(rest, power, fma(high, power, power - 0.5))
    return (fabs(x) < 2.0 ** -precision(x)).select(x, half + half)


def _hyperbolic(x: Value, is_sine: bool) -> Value:
    """sinh |x| or cosh x, by the addition formulas for n ln 2 + r. They need no division.

    A quarter of the result comes first, to avoid overflow."""
    exponent, high, low = _reduce_to_pair(at_most(fabs(x), _EXP_RANGE[x.dtype.bits][1] + 1))
    r, terms = high + low, coefficients.EXPM1[x.dtype.bits]
    square = r * r
    cosh_rest = square * horner(square, terms[::2])  # cosh r - 1
    sinh_rest = fma(square * r, horner(square, terms[1::2]), low)  # sinh r - high
    # From n = 40 on, 2**-n is negligible; the limit keeps it a normal number.
    limited = bits_of(at_most(exponent.view(x.dtype.scalar), rounder(x) + 40))
    up, down = power_of_two(exponent, -3), power_of_two(-limited, -3)
    down = -down if is_sine else down
    (same, lost), other = exact_sum(up, down), up - down
    return (fma(other, high, same) + fma(other, sinh_rest, fma(same, cosh_rest, lost))) * 4


def sinh(x: Value) -> Value:
    result = _hyperbolic(x, is_sine=True).intrinsic("copysign", x)
    return (fabs(x) < 2.0 ** -precision(x)).select(x, result)


def cosh(x: Value) -> Value:
    return _hyperbolic(x, is_sine=False)


def tanh(x: Value) -> Value:
    """e / (e + 2), where e = exp(2|x|) - 1 is formed without cancellation."""
    size = at_most(fabs(x), 10 if x.dtype.bits == 32 else 20)
    exponent, r = _reduce(size + size)
    power = power_of_two(exponent)
    e = fma(fma(r * r, polynomial(r, coefficients.EXP), r), power, power - 1)
    return (e / (e + 2)).intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    """In this form the exponential cannot overflow, so very negative inputs stay accurate."""
    small = exp(-fabs(x))
    return (x > 0).select(1, small) / (small + 1)
