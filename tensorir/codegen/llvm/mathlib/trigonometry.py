"""The trigonometric functions and their inverses.

sin, cos and tan write |x| as n pi/2 + r, with |r| at most about pi/4. sin and cos emit the same
reduction and polynomials, so LLVM computes those once for an argument that both take.
"""

from collections.abc import Mapping, Sequence

from tensorir.codegen.llvm.mathlib import coefficients, libm
from tensorir.codegen.llvm.mathlib.floats import (
    PI,
    bits_of,
    cancelling_fma,
    choose,
    exact_product,
    exact_sum,
    fabs,
    flip_sign,
    fma,
    nearest_integer,
    pair,
    parts,
    polynomial,
    precision,
)
from tensorir.codegen.llvm.writer import Value


def _quadrant(x: Value) -> tuple[Value, Value, Value, tuple[float, ...]]:
    """n, its bits, and |x| less n times the leading part of pi/2, which is exact. Last come the
    other two parts of -pi/2."""
    size = fabs(x)
    n, quadrant = nearest_integer(size, float(2 / PI))
    first, *others = parts(-PI / 2, *[precision(x)] * 3)
    return n, quadrant, cancelling_fma(n, first, size), tuple(others)


def _unless_large(name: str, x: Value, result: Value) -> Value:
    is_large = fabs(x) > coefficients.LARGEST_ANGLE[x.dtype.bits]
    return libm.call_where(is_large, name, [x], otherwise=result)


def _is_odd(quadrant: Value) -> Value:
    return (quadrant & 1).compare("!=", 0)


def _sine_and_cosine(x: Value) -> tuple[Value, Value, Value]:
    """The bits of n, sin r and cos r."""
    n, quadrant, rest, (second, third) = _quadrant(x)
    r = fma(n, third, cancelling_fma(n, second, rest))
    square = r * r
    sine = fma(r * square, polynomial(square, coefficients.SIN), r)
    return quadrant, sine, polynomial(square, coefficients.COS, 1)


def sin(x: Value) -> Value:
    quadrant, sine, cosine = _sine_and_cosine(x)
    sign = (quadrant << x.dtype.bits - 2) ^ bits_of(x)
    return _unless_large("sin", x, flip_sign(_is_odd(quadrant).select(cosine, sine), sign))


def cos(x: Value) -> Value:
    quadrant, sine, cosine = _sine_and_cosine(x)
    sign = quadrant + 1 << x.dtype.bits - 2
    return _unless_large("cos", x, flip_sign(_is_odd(quadrant).select(sine, cosine), sign))


def tan(x: Value) -> Value:
    """tan r, or -1 / tan r. The reciprocal would magnify their errors, so r and tan r are pairs."""
    n, quadrant, rest, (second, third) = _quadrant(x)
    product, product_low = exact_product(n, second)
    total, lost = exact_sum(rest, product)
    r, r_low = exact_sum(total, fma(n, third, lost + product_low))
    square = r * r
    excess = fma(r * square, polynomial(square, coefficients.TAN), fma(r_low, square, r_low))
    tangent, tangent_low = exact_sum(r, excess)
    inverse = -1 / tangent
    residual = fma(inverse, tangent_low, cancelling_fma(inverse, tangent, 1))
    result = _is_odd(quadrant).select(fma(inverse, residual, inverse), tangent)
    return _unless_large("tan", x, flip_sign(result, bits_of(x)))


def _angle(quarters: Value, w: Value, z: Value, table: Mapping[int, Sequence[float]]) -> Value:
    """quarters * pi/2 + w + w z P(z)."""
    high, low = pair(PI / 2, w)
    total, lost = exact_sum(quarters * high, w)
    return total + fma(w * z, polynomial(z, table), fma(quarters, low, lost))


def _half_angle(x: Value) -> tuple[Value, Value, Value]:
    """Whether |x| > 1/2, the square z of the sine to invert, and 2 sqrt z.

    Above 1/2, asin a = pi/2 - 2 asin sqrt((1 - a) / 2)."""
    size = fabs(x)
    is_far, z = size > 0.5, fma(size, -0.5, 0.5)
    return is_far, is_far.select(z, x * x), z.intrinsic("sqrt") * 2


def asin(x: Value) -> Value:
    is_far, z, chord = _half_angle(x)
    quarters, w = choose(is_far, 1, 0, like=x), is_far.select(-chord, fabs(x))
    return _angle(quarters, w, z, coefficients.ASIN).intrinsic("copysign", x)


def acos(x: Value) -> Value:
    is_far, z, chord = _half_angle(x)
    quarters = is_far.select(choose(x < 0, 2, 0, like=x), 1)
    return _angle(quarters, is_far.select(chord.intrinsic("copysign", x), -x), z, coefficients.ASIN)


def atan(x: Value) -> Value:
    size = fabs(x)
    is_steep = size > 1
    w = is_steep.select(-1 / size, size)
    angle = _angle(choose(is_steep, 1, 0, like=x), w, w * w, coefficients.ATAN)
    return angle.intrinsic("copysign", x)


def atan2(y: Value, x: Value) -> Value:
    """The angle from the nearest axis has a tangent of at most 1."""
    height, width = fabs(y), fabs(x)
    is_steep, is_left = height > width, x.view(f"int{x.dtype.bits}") < 0
    ratio = is_steep.select(width, height) / is_steep.select(height, width)
    # Two zeros and two infinities have an angle, though they have no ratio.
    ratio = height.compare("==", width).select(choose(width > 0, 1, 0, like=x), ratio)
    quarters = is_steep.select(1, choose(is_left, 2, 0, like=x))
    w = flip_sign(is_steep.select(-ratio, ratio), bits_of(x))
    return _angle(quarters, w, w * w, coefficients.ATAN).intrinsic("copysign", y)
