"""pow, cbrt and hypot."""

import math
from collections.abc import Callable
from fractions import Fraction

from tensorir.codegen.llvm.mathlib import coefficients
from tensorir.codegen.llvm.mathlib.exponentials import exp_of_pair
from tensorir.codegen.llvm.mathlib.floats import (
    LN2,
    at_least,
    at_most,
    cancelling_fma,
    choose,
    decompose,
    exact_product,
    exact_sum,
    fabs,
    fma,
    nearest_integer,
    pair,
    polynomial,
    power_of_two,
    scale,
    short_pair,
)
from tensorir.codegen.llvm.writer import Value
from tensorir.ir import FLOAT32


def _root(x: Value) -> Value:
    """pow(x, 0.5), which differs from sqrt at -0.0 and at minus infinity."""
    return x.compare("==", -math.inf).select(math.inf, (x + 0.0).intrinsic("sqrt"))


# Each is within 2 ulp. LLVM merges the operations that they share.
_SHORT_FORMS: dict[float, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / x / x,
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
    1.5: lambda x: fabs(x) * _root(x),
}


def power(x: Value, y: Value) -> Value:
    """A schedule can turn an exponent that is data into a constant, so both use the short forms."""
    for exponent, form in _SHORT_FORMS.items():
        if y.text == y.like(exponent).text:
            return form(x)
    result = _any_power(x, y)
    for exponent, form in _SHORT_FORMS.items():
        result = y.compare("==", exponent).select(form(x), result)
    return result


def _any_power(x: Value, y: Value) -> Value:
    # This exponent is even, and overflows or underflows for any base but 1, as infinity does.
    y = at_least(at_most(y, 2.0**70), -(2.0**70))
    result = (_power32 if x.dtype.bits == 32 else _power64)(fabs(x), y)
    is_integer = _is_integer(y)
    result = (is_integer & ~_is_integer(y * 0.5)).select(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_integer).select(math.nan, result)
    return (x.compare("==", 1) | y.compare("==", 0)).select(1, result)


def _is_integer(x: Value) -> Value:
    return x.intrinsic("trunc").compare("==", x)


def _with_extremes(size: Value, logarithm: Value) -> Value:
    return size.compare("==", 0).select(-math.inf, (size < math.inf).select(logarithm, size))


def _power32(size: Value, y: Value) -> Value:
    """2**(y log2 size), in float64, with polynomials that are only as long as float32 needs."""
    m, n = decompose(size)
    m, n, y = (value.convert("fpext", "float64") for value in (m, _with_extremes(size, n), y))
    s = (m - 1) / (m + 1)
    product = fma(s, polynomial(s * s, coefficients.POW_LOG2), n) * y
    product = at_least(at_most(product, 200), -200)
    whole, exponent = nearest_integer(product)
    result = polynomial(product - whole, coefficients.POW_EXP2, 1) * power_of_two(exponent)
    return result.convert("fptrunc", FLOAT32)


def _power64(size: Value, y: Value) -> Value:
    high, low = _precise_log(size)
    product, lost = exact_product(_with_extremes(size, high), y)
    exponent, head, tail = exp_of_pair(product, fma(low, y, lost))
    return scale(head + tail, exponent)


def _precise_log(x: Value) -> tuple[Value, Value]:
    """ln x as a pair with about 65 correct bits, since exp magnifies its error up to 745 times.

    It is n ln 2 + 2 s + s**3 (2/3 + s**2 P(s**2)), where s = f / (2 + f) and x = (1 + f) 2**n."""
    m, n = decompose(x)
    f = m - 1
    s = f / (m + 1)
    square, square_low = exact_product(s, s)
    # The rounding of s loses residual / (1 + s) of the logarithm.
    residual = cancelling_fma(-s, f, f - (s + s)) * (1 - s)
    low = fma(residual, fma(square, square, square), residual)

    third, third_low = exact_product(square, s)
    lead, lead_low = pair(Fraction(2, 3), x)
    series = polynomial(square, coefficients.POW_ATANH)
    factor, factor_low = exact_sum(x.like(lead), fma(square, series, lead_low))
    term, term_low = exact_product(third, factor)
    low += fma(fma(square_low, s, third_low), factor, fma(third, factor_low, term_low))

    ln2, ln2_low = short_pair(LN2, x)
    total, first_lost = exact_sum(n * ln2, s + s)
    total, second_lost = exact_sum(total, term)
    return total, fma(n, ln2_low, low + (first_lost + second_lost))


def cbrt(x: Value) -> Value:
    """Newton's method on m * 2**k, where |x| = m * 2**(3 q + k) and k is -1, 0 or 1."""
    size = fabs(x)
    m, n = decompose(size)
    q, exponent = nearest_integer(n, 1 / 3)
    k = fma(q, -3, n)
    radicand = m * power_of_two(nearest_integer(k)[1])
    factor = (k < 0).select(2 ** (-1 / 3), choose(k > 0, 2 ** (1 / 3), 1, like=x))
    root = polynomial(m - 1, coefficients.CBRT) * factor
    for _ in range(1 if x.dtype.bits == 32 else 2):
        square = root * root
        root -= cancelling_fma(square, root, -radicand) / (square * 3)
    result = (root * power_of_two(exponent)).intrinsic("copysign", x)
    return ((size > 0) & (size < math.inf)).select(result, x)


def hypot(x: Value, y: Value) -> Value:
    """Very large and very small arguments are scaled, so that their squares stay in range."""
    a, b, bias = fabs(x), fabs(y), x.dtype.float_format.bias
    is_ordered = a > b
    large, small = is_ordered.select(a, b), is_ordered.select(b, a)
    limit, step = 2.0 ** (bias * 2 // 5), 2.0 ** (bias * 3 // 4)
    is_huge, is_tiny = large > limit, large < 1 / limit
    factor = is_huge.select(1 / step, choose(is_tiny, step, 1, like=x))
    inverse = is_huge.select(step, choose(is_tiny, 1 / step, 1, like=x))
    large, small = large * factor, small * factor
    result = fma(large, large, small * small).intrinsic("sqrt") * inverse
    return (a.compare("==", math.inf) | b.compare("==", math.inf)).select(math.inf, result)
