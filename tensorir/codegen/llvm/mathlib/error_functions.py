"""erf and erfc."""

from tensorir.codegen.llvm.mathlib import coefficients
from tensorir.codegen.llvm.mathlib.exponentials import exp_of_pair
from tensorir.codegen.llvm.mathlib.floats import (
    at_most,
    cancelling_fma,
    exact_product,
    exact_sum,
    fabs,
    fma,
    nearest_integer,
    polynomial,
    power_of_two,
    scale,
)
from tensorir.codegen.llvm.writer import Value


def erf(x: Value) -> Value:
    """An odd polynomial up to 1, and 1 - 2**polynomial further out."""
    size = at_most(fabs(x), coefficients.ERF_END[x.dtype.bits])
    near = fma(size, polynomial(size * size, coefficients.ERF_NEAR), size)
    logarithm = polynomial(size - 1, coefficients.ERF_FAR)
    n, exponent = nearest_integer(logarithm)
    far = fma(-polynomial(logarithm - n, coefficients.EXP2, 1), power_of_two(exponent), 1)
    return (size > 1).select(far, near).intrinsic("copysign", x)


def erfc(x: Value) -> Value:
    """exp(-a**2) (1 + w) / (1 + 2 a) for a = |x|, where w stays between 0 and 0.3."""
    size = at_most(fabs(x), coefficients.ERFC_END[x.dtype.bits])
    u = size / (size + coefficients.ERFC_CENTER[x.dtype.bits])
    w = u * polynomial(u - 0.5, coefficients.ERFC)
    divisor, divisor_low = exact_sum(x.like(1), size + size)
    inverse = 1 / divisor
    ratio = fma(w, inverse, inverse)
    ratio_low = fma(-ratio, divisor_low, cancelling_fma(-ratio, divisor, 1) + w) * inverse
    exponent, head, tail = exp_of_pair(*exact_product(-size, size))
    result = scale(fma(head, ratio, fma(tail, ratio, (head + tail) * ratio_low)), exponent)
    return (x < 0).select(2 - result, result)
