"""Building blocks of the math functions, for float32 and float64.

A *pair* is a number held as the sum of two floats, a high part and a much smaller low part.
"""

import math
from collections.abc import Mapping, Sequence
from decimal import Context
from fractions import Fraction
from functools import cache

from tensorir.codegen.llvm.writer import Operand, Value
from tensorir.lowering.common.fuse_multiply_add import has_fma

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction(Context(prec=60).ln(2))
LN10 = Fraction(Context(prec=60).ln(10))


def fabs(x: Value) -> Value:
    return x.intrinsic("fabs")


def at_most(x: Value, limit: float) -> Value:
    return (x > limit).select(limit, x)  # propagates NaN


def at_least(x: Value, limit: float) -> Value:
    return (x < limit).select(limit, x)


def choose(condition: Value, if_true: float, if_false: float, like: Value) -> Value:
    return condition.select(like.like(if_true), if_false)


def bits_of(x: Value) -> Value:
    """Unsigned, because AVX2 has no arithmetic shift of 64-bit lanes."""
    return x.view(f"uint{x.dtype.bits}")


def flip_sign(x: Value, sign: Value) -> Value:
    """Negate x where the integer `sign` has its top bit set."""
    return (bits_of(x) ^ (sign & 1 << x.dtype.bits - 1)).view(x.dtype.scalar)


def precision(x: Value) -> int:
    """The number of significant bits of x's type."""
    return x.dtype.float_format.fraction_bits + 1


def has_fused(x: Value) -> bool:
    return has_fma(x.code.module.target)


def fma(a: Value, b: Operand, c: Operand) -> Value:
    """Fused if the target can. Not llvm.fmuladd, which LLVM may fuse in one place and not in
    another."""
    return a.intrinsic("fma", b, c) if has_fused(a) else a * b + c


def cancelling_fma(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, with an exact product on every target, for a sum that cancels its leading bits."""
    if has_fused(a):
        return fma(a, b, c)
    high, low = exact_product(a, b)
    return (high + c) + low


def exact_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """a * b as a pair. Without FMA this is Dekker's product, which overflows on huge factors."""
    product = a * b
    if has_fused(a):
        return product, fma(a, b, -product)
    (a1, a2), (b1, b2) = _halves(a), _halves(a.like(b))
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


def _halves(x: Value) -> tuple[Value, Value]:
    scaled = x * (2 ** ((precision(x) + 1) // 2) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b as a pair. a must be a multiple of b's ulp, as it is if |a| >= |b|."""
    total = a + b
    return total, b - (total - a)


@cache
def parts(number: Fraction, *widths: int) -> tuple[float, ...]:
    """Floats with these numbers of significant bits, whose sum is nearest to `number`."""
    result = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        result.append(float(round(number / unit) * unit))
        number -= Fraction(result[-1])
    return tuple(result)


def pair(number: Fraction, like: Value) -> tuple[float, ...]:
    return parts(number, precision(like), precision(like))


def short_pair(number: Fraction, like: Value) -> tuple[float, ...]:
    """A pair whose high part is so short that its product with any exponent is exact."""
    exponent_bits = like.dtype.bits - precision(like)
    return parts(number, precision(like) - exponent_bits, precision(like))


def polynomial(x: Value, table: Mapping[int, Sequence[float]], *first: float) -> Value:
    """Evaluate a polynomial of `coefficients`, after the coefficients `first`."""
    terms = (*first, *table[x.dtype.bits])
    if len(terms) <= 10:
        return horner(x, terms)
    # Two chains halve the latency. The first terms decide the error, so they stay in order.
    square = x * x
    result = fma(horner(square, terms[4::2]), x, horner(square, terms[3::2]))
    for term in reversed(terms[:3]):
        result = fma(result, x, term)
    return result


def horner(x: Value, terms: Sequence[float]) -> Value:
    """terms[0] + terms[1] * x + ..."""
    result = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        result = fma(result, x, term)
    return result


def rounder(x: Value) -> float:
    """Adding this to a small float rounds it to an integer, which lands in the sum's low bits."""
    return 1.5 * 2.0 ** (precision(x) - 1)


def nearest_integer(x: Value, factor: float = 1) -> tuple[Value, Value]:
    """The integer n nearest to x * factor: as a float, and in the low bits of an integer."""
    rounded = x + rounder(x) if factor == 1 else fma(x, factor, rounder(x))
    return rounded - rounder(x), bits_of(rounded)


def power_of_two(exponent: Value, offset: int = 0) -> Value:
    """The normal number 2**(n + offset), from an integer whose low bits are those of n."""
    scalar = f"float{exponent.dtype.bits}"
    shift, bias = (23, 127) if scalar == "float32" else (52, 1023)
    return ((exponent << shift) + (bias + offset << shift)).view(scalar)


def scale(x: Value, exponent: Value) -> Value:
    """x * 2**n, with n from `nearest_integer`. Two factors cover subnormals and infinity."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def decompose(x: Value, may_be_subnormal: bool = True) -> tuple[Value, Value]:
    """The floats m and n, where x = m * 2**n > 0 and m is within a factor of sqrt(2) of 1."""
    form = x.dtype.float_format
    shift, least = form.fraction_bits, form.encode(math.sqrt(0.5))
    offset = x.like(2.0**shift + form.bias)
    if may_be_subnormal:
        is_subnormal = x < 2.0 ** (1 - form.bias)
        x = is_subnormal.select(x * 2.0**shift, x)
        offset = is_subnormal.select(2.0**shift + form.bias + shift, offset)
    bits = bits_of(x) + (form.encode(1.0) - least)
    m = ((bits & (1 << shift) - 1) + least).view(x.dtype.scalar)
    # This conversion needs no instruction for 64-bit integers, which AVX2 lacks.
    return m, ((bits >> shift) | form.encode(2.0**shift)).view(x.dtype.scalar) - offset
