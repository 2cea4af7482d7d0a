"""The logarithms, and the inverse hyperbolic functions.

Each writes its argument as (1 + f) * 2**n, and ln(1 + f) as f plus a small product.
"""

import math
from fractions import Fraction

from tensorir.codegen.llvm.mathlib import coefficients
from tensorir.codegen.llvm.mathlib.floats import (
    LN2,
    LN10,
    choose,
    decompose,
    exact_sum,
    fabs,
    fma,
    pair,
    polynomial,
    precision,
    short_pair,
)
from tensorir.codegen.llvm.writer import Value


def _correction(f: Value) -> tuple[Value, Value]:
    """Two factors of ln(1 + f) - f."""
    if f.dtype.bits == 32:
        return f * f, polynomial(f, coefficients.LOG)
    # A polynomial in f would need 20 terms. This uses ln(1 + f) = 2 atanh s, and 2 s = f - s f.
    s = f / (f + 2)
    square = s * s
    return s, fma(square, polynomial(square, coefficients.ATANH), -f)


def _natural(m: Value, n: Value, addend: Value | None = None) -> Value:
    """ln(m * 2**n), plus a small addend."""
    high, low = short_pair(LN2, m)
    f = m - 1
    small = n * low if addend is None else fma(n, low, addend)
    return fma(n, high, f + fma(*_correction(f), small))


def _with_special_cases(x: Value, logarithm: Value) -> Value:
    result = (x < math.inf).select(logarithm, x)
    return (x < 0).select(math.nan, x.compare("==", 0).select(-math.inf, result))


def log(x: Value) -> Value:
    return _with_special_cases(x, _natural(*decompose(x)))


def _in_base(x: Value, ln_base: Fraction) -> Value:
    m, n = decompose(x)
    f = m - 1
    a, b = _correction(f)
    high, low = pair(1 / ln_base, x)
    if ln_base == LN2:
        return _with_special_cases(x, n + fma(f, high, fma(a * b, high, f * low)))
    step, step_low = short_pair(LN2 / ln_base, x)
    small = fma(a * b, high, fma(f, low, n * step_low))
    return _with_special_cases(x, fma(n, step, fma(f, high, small)))


def log2(x: Value) -> Value:
    return _in_base(x, LN2)


def log10(x: Value) -> Value:
    return _in_base(x, LN10)


def _log1p(x: Value, x_low: Value | None = None, is_doubled: Value | None = None) -> Value:
    """ln(1 + x + x_low), corrected for the rounding of the sum, and plus ln 2 if `is_doubled`."""
    total = x + 1
    lost = x - (total - 1)
    m, n = decompose(total, may_be_subnormal=False)
    if is_doubled is not None:
        n += choose(is_doubled, 1, 0, like=x)
    addend = (lost if x_low is None else lost + x_low) / total
    return _with_special_cases(total, _natural(m, n, addend))


def log1p(x: Value) -> Value:
    return _log1p(x).intrinsic("copysign", x)


def _log1p_unless_large(size: Value, x: Value, x_low: Value) -> Value:
    """ln(1 + x + x_low), or ln(2 size) where that is as good. There x may have overflowed."""
    is_large = size > 2.0 ** precision(size)
    return _log1p(is_large.select(size, x), is_large.select(-1, x_low), is_large)


def asinh(x: Value) -> Value:
    """ln(a + sqrt(a**2 + 1)), where the root's excess over 1 is formed without cancellation."""
    size = fabs(x)
    excess = size * size / (fma(size, size, 1).intrinsic("sqrt") + 1)
    return _log1p_unless_large(size, *exact_sum(size, excess)).intrinsic("copysign", x)


def acosh(x: Value) -> Value:
    """ln(x + sqrt(x**2 - 1)), in terms of x - 1."""
    excess = x - 1
    root = fma(excess, excess, excess + excess).intrinsic("sqrt")
    return (x < 1).select(math.nan, _log1p_unless_large(x, *exact_sum(root, excess)))


def atanh(x: Value) -> Value:
    """ln(1 + 2a / (1 - a)) / 2. The quotient is 2a + 2a**2 / (1 - a), whose first term is exact."""
    size = fabs(x)
    twice = size + size
    result = _log1p(*exact_sum(twice, twice * size / (1 - size))) * 0.5
    return (size > 1).select(math.nan, result).intrinsic("copysign", x)
