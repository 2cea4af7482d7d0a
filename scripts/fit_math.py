"""Fit the polynomials of the math functions, and print the module that holds them. Needs mpmath.

python scripts/fit_math.py > tensorir/codegen/llvm/mathlib/coefficients.py

Each fit's relative error goes to stderr, in units of the type's rounding error.
"""

import sys
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np
from numpy.typing import NDArray

mp.mp.dps = 60
POINTS = 400

# Each has a value for float32 and one for float64.
LIMITS = {
    "LARGEST_ANGLE": ("sin, cos and tan reduce arguments up to here", {32: 2.0**19, 64: 2.0**45}),
    "ERF_END": ("erf rounds to 1 from here on", {32: 4.0, 64: 6.0}),
    "ERFC_END": ("erfc rounds to 0 from here on", {32: 10.125, 64: 27.25}),
    "ERFC_CENTER": ("c in the fit of erfc", {32: 2.0, 64: 4.0}),
}


class Fit(NamedTuple):
    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    weight: Callable[[mp.mpf], mp.mpf]  # turns P's error into the whole function's relative error
    low: float
    high: float
    terms: dict[int, int]  # by the width of the type


def minimax(basis: NDArray[np.float64], goal: NDArray[np.float64]) -> NDArray[np.float64]:
    """The combination of columns with the least worst error, by Lawson's reweighting."""
    weights = np.ones_like(goal)
    for _ in range(100):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis * root[:, None], goal * root, rcond=1e-15)[0]
        errors = np.abs(basis @ solution - goal)
        weights *= errors + errors.max() / 100 + 1e-300
        weights /= weights.sum()
    return solution


def chebyshev(count: int, low: float, high: float) -> NDArray[np.object_]:
    """The Chebyshev polynomials of an interval, as rows of coefficients."""
    slope = 2 / (mp.mpf(high) - low)
    rows = np.full((count, count), mp.mpf(0))
    rows[0, 0] = mp.mpf(1)
    for n in range(1, count):
        product = np.roll(rows[n - 1], 1) * slope - rows[n - 1] * (slope * low + 1)
        rows[n] = product if n == 1 else 2 * product - rows[n - 2]
    return rows


def solve(fit: Fit, bits: int) -> tuple[list[float], float]:
    """The coefficients and their error.

    They are rounded one at a time, so that the later ones make up for each rounding. Residuals are
    kept in high precision, so each solve in float64 only has to find a correction."""
    count, dtype = fit.terms[bits], np.dtype(f"float{bits}").type
    angles = np.pi * (np.arange(POINTS) + 0.5) / POINTS
    x = (fit.low + fit.high) / 2 + (fit.high - fit.low) / 2 * np.cos(angles)
    points = [mp.mpf(point) for point in x]
    goal = np.array([fit.function(point) for point in points])
    weight = np.array([float(abs(fit.weight(point))) for point in points])
    coefficients = np.full(count, mp.mpf(0))

    def residual() -> NDArray[np.float64]:
        values = [mp.polyval(list(coefficients[::-1]), point) for point in points]
        return (goal - values).astype(float) * weight

    for term in range(count):
        basis = np.cos(np.outer(angles, range(count - term))) * (x**term * weight)[:, None]
        for _ in range(3 if term == 0 else 1):
            correction = minimax(basis, residual()).astype(object)
            coefficients[term:] += correction @ chebyshev(count - term, fit.low, fit.high)
        coefficients[term] = mp.mpf(float(dtype(float(coefficients[term]))))
    error = np.abs(residual()).max() / np.finfo(dtype).epsneg
    return [float(str(dtype(float(c)))) for c in coefficients], error


def odd(name: str, function: Callable[[mp.mpf], mp.mpf], end: float, terms: dict[int, int]) -> Fit:
    return Fit(
        f"{name}(x) = x + x**3 * P(x**2)",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        0,
        end**2,
        terms,
    )


def fits(bits: int) -> dict[str, Fit]:
    erf_end, erfc_end, c = (LIMITS[x][1][bits] for x in ("ERF_END", "ERFC_END", "ERFC_CENTER"))
    # At the largest angles, the rounding of x * 2/pi can choose the next quadrant a little early.
    angle = {32: 0.84, 64: 0.792}[bits]
    f_range = 0.5**0.5 - 1, 2**0.5 - 1
    s_squared = (3 - 8**0.5) ** 2

    def atanh_ratio(z: mp.mpf) -> mp.mpf:
        return 2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z)

    def scaled_erfc(t: mp.mpf) -> mp.mpf:
        a = c * (0.5 + t) / (0.5 - t)
        return mp.erfc(a) * mp.exp(a * a) * (1 + 2 * a)

    exp = Fit(
        "exp(r) = 1 + r + r**2 * P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        -0.347,
        0.347,
        {32: 5, 64: 10},
    )
    exp2 = Fit(
        "2**r = 1 + r * P(r)",
        lambda r: (2**r - 1) / r,
        lambda r: r / 2**r,
        -0.5,
        0.5,
        {32: 6, 64: 11},
    )
    return {
        "EXP": exp,
        "EXPM1": exp._replace(meaning="The same, more precisely", terms={32: 6, 64: 11}),
        "EXP2": exp2,
        "LOG": Fit(
            "ln(1 + f) = f + f**2 * P(f)",
            lambda f: (mp.log1p(f) - f) / f**2,
            lambda f: f**2 / mp.log1p(f),
            *f_range,
            {32: 8},
        ),
        "ATANH": Fit(
            "2 atanh(s) = 2 s + s**3 * P(s**2)",
            lambda z: (atanh_ratio(z) - 2) / z,
            lambda z: z / 2,
            0,
            s_squared,
            {64: 7},
        ),
        "POW_ATANH": Fit(
            "2 atanh(s) = 2 s + 2/3 s**3 + s**5 * P(s**2), for pow in float64",
            lambda z: (atanh_ratio(z) - 2 - 2 * z / 3) / z**2,
            lambda z: z**2 / 2,
            0,
            s_squared,
            {64: 8},
        ),
        "POW_LOG2": Fit(
            "2 atanh(s) / ln 2 = s * P(s**2), for pow in float32",
            lambda z: atanh_ratio(z) / mp.ln2,
            lambda z: mp.ln2 / atanh_ratio(z),
            0,
            s_squared,
            {64: 5},
        ),
        "POW_EXP2": exp2._replace(meaning=f"{exp2.meaning}, for pow in float32", terms={64: 6}),
        "CBRT": Fit(
            "cbrt(1 + f) = P(f), to start Newton's method",
            lambda f: mp.cbrt(1 + f),
            lambda f: 1 / mp.cbrt(1 + f),
            *f_range,
            {32: 5, 64: 5},
        ),
        "SIN": odd("sin", mp.sin, angle, {32: 3, 64: 6}),
        "COS": Fit(
            "cos(x) = 1 + x**2 * P(x**2)",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
            lambda z: z / mp.cos(mp.sqrt(z)),
            0,
            angle**2,
            {32: 4, 64: 7},
        ),
        "TAN": odd("tan", mp.tan, angle, {32: 7, 64: 14}),
        "ASIN": odd("asin", mp.asin, 0.5, {32: 5, 64: 12}),
        "ATAN": odd("atan", mp.atan, 1, {32: 8, 64: 20}),
        "ERF_NEAR": Fit(
            "erf(x) = x + x * P(x**2)",
            lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
            lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
            0,
            1,
            {32: 7, 64: 12},
        ),
        "ERF_FAR": Fit(
            "erf(x) = 1 - 2**P(x - 1)",
            lambda t: mp.log(mp.erfc(t + 1), 2),
            lambda t: max(mp.erfc(t + 1) / mp.erf(t + 1), 1e-11),
            0,
            erf_end - 1,
            {32: 7, 64: 18},
        ),
        "ERFC": Fit(
            "erfc(x) * exp(x**2) * (1 + 2 x) = 1 + u * P(u - 1/2), where u = x / (x + c)",
            lambda t: (scaled_erfc(t) - 1) / (t + 0.5),
            lambda t: (t + 0.5) / scaled_erfc(t),
            -0.5,
            erfc_end / (erfc_end + c) - 0.5,
            {32: 9, 64: 21},
        ),
    }


def main() -> None:
    print('"""Polynomials by the width of the type, lowest power first.\n')
    print('Written by scripts/fit_math.py.\n"""\n')
    for name, (meaning, values) in LIMITS.items():
        print(f"{name} = {values}  # {meaning}")
    for name, fit in fits(32).items():
        print(f"\n# {fit.meaning}\n{name} = {{")
        for bits in fit.terms:
            coefficients, error = solve(fits(bits)[name], bits)
            print(f"{name:10} float{bits} {error:9.3g}", file=sys.stderr)
            lines = "".join(f"        {c!r},\n" for c in coefficients)
            print(f"    {bits}: (\n{lines}    ),")
        print("}")


if __name__ == "__main__":
    main()
