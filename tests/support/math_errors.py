"""Arguments and references for the math functions. scripts/measure_math.py uses them too."""

import ctypes
import ctypes.util
import itertools
import math

import numpy as np

import tensorir


class LongDouble(ctypes.c_longdouble):
    """ctypes does not round a result of a subclass to a Python float."""


def from_libm(name):
    """A function that numpy lacks, on float64 or long double."""

    def reference(x):
        if x.dtype == np.float64:
            return np.fromiter(map(getattr(math, name), x.tolist()), np.float64)
        function = ctypes.CDLL(ctypes.util.find_library("m"))[f"{name}l"]
        function.argtypes, function.restype = [ctypes.c_longdouble], LongDouble
        results = map(function, x.astype(np.float64).tolist())
        return np.frombuffer(b"".join(map(bytes, results)), np.longdouble)

    return reference


REFERENCES = {
    "exp": np.exp, "exp2": np.exp2, "exp10": lambda x: np.power(10, x), "expm1": np.expm1,
    "log": np.log, "log2": np.log2, "log10": np.log10, "log1p": np.log1p,
    "sin": np.sin, "cos": np.cos, "tan": np.tan,
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "erf": from_libm("erf"), "erfc": from_libm("erfc"), "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "pow": np.power, "rsqrt": lambda x: 1 / np.sqrt(x), "cbrt": np.cbrt, "hypot": np.hypot,
    "fmod": np.fmod,
}  # fmt: skip
BINARY = ("atan2", "pow", "hypot", "fmod")
SHORT_EXPONENTS = (1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.5)


def program(name, dtype, lanes=8):
    """Y = name(A), or name(A, B), in vectors of `lanes`, and then a tail."""
    inputs = "AB" if name in BINARY else "A"
    parameters = ", ".join(f'{x}: T.Buffer(("n",), "{dtype}")' for x in inputs + "Y")
    operands = ", ".join(f"{x}[i * {lanes} + j]" for x in inputs)
    return tensorir.parse(f"""
@T.prim_func
def main({parameters}):
    n = T.int64()
    for i in range((n + {lanes - 1}) // {lanes}):
        for j in T.vectorized({lanes}):
            if i * {lanes} + j < n:
                Y[i * {lanes} + j] = T.{name}({operands})
""")


def special_values(dtype):
    """The arguments of C99's special cases, and those at which results leave the type's range."""
    info = np.finfo(dtype)
    least, most = float(info.smallest_subnormal), float(info.max)
    values = [0, least, 3 * least, info.tiny, info.eps, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5]
    values += [2, 2.5, 3, 4, 5, 6, 1 / info.eps + 1, 2 / info.eps, most, np.inf, np.nan]
    edges = [log(x) for log in (math.log, math.log2, math.log10) for x in (least, most)]
    edges = np.array([*edges, math.log(most) + math.log(2)], dtype)
    values = np.array([*values, *edges, *np.nextafter(edges, 0), *np.nextafter(edges, 2 * edges)])
    return np.concatenate([values, -values]).astype(dtype)


def _mixture(rng, dtype, count):
    """Any bits, moderate sizes, the ranges of exp and erfc, and numbers near 1 and near n pi/2."""
    info = np.finfo(dtype)
    size = count // 8 + 1

    def powers(low, high):
        return 2 ** rng.uniform(low, high, size)

    def signs():
        return rng.choice([-1, 1], size)

    kinds = [
        np.frombuffer(rng.bytes(size * info.bits // 8), dtype),
        powers(-info.nmant - 4, info.nmant + 4) * signs(),
        rng.uniform(-1, 1, size),
        rng.uniform(-3, 3, size),
        rng.uniform(-1, 1, size) * info.maxexp**0.5,
        rng.uniform(-1.2, 1.2, size) * info.maxexp,
        (1 + powers(-info.nmant, 0) * signs()) * signs(),
        np.rint(powers(0, info.nmant)).astype(np.longdouble) * np.arccos(np.longdouble(0)),
    ]
    return rng.permutation(np.concatenate([kind.astype(dtype) for kind in kinds]))[:count]


@np.errstate(all="ignore")
def arguments(name, dtype, count, seed=0):
    """An array for each argument: every combination of special values, then `count` samples."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    samples = [_mixture(rng, dtype, count) for _ in range(1 + (name in BINARY))]
    if name == "pow":  # Random exponents would mostly overflow, underflow or give NaN.
        x, y = samples
        x[::2] = np.abs(x[::2])
        y[::2] = (rng.uniform(-1.2, 1.05, count) * info.maxexp / np.log2(x))[::2]
        y[1::8] = np.rint(y[1::8])
        y[3::8] = rng.choice(SHORT_EXPONENTS, len(y[3::8]))
    elif name in BINARY:  # Similar sizes, and quotients that are nearly integers.
        x, y = samples
        x[::4] = (y * rng.uniform(-3, 3, count))[::4]
        x[1::4] = (y * np.rint(2 ** rng.uniform(0, info.nmant + 3, count)))[1::4]
    special = np.array(list(itertools.product(special_values(dtype), repeat=len(samples))))
    return [np.concatenate(pair) for pair in zip(special.T, samples, strict=True)]


@np.errstate(all="ignore")
def ulp_errors(name, arguments, got):
    """Infinite for a wrong NaN, infinity or sign of zero."""
    info, wide = np.finfo(got.dtype), np.float64 if got.dtype == np.float32 else np.longdouble
    # Adding -0.0 makes signalling NaNs quiet, which C's pow and hypot would treat differently.
    exact = REFERENCES[name](*(x.astype(wide) + -0.0 for x in arguments))
    rounded = exact.astype(got.dtype)
    spacing = np.ldexp(wide(1), np.frexp(exact)[1] - info.nmant - 1)
    spacing = np.where(np.abs(exact) < info.tiny, info.smallest_subnormal, spacing)
    errors = np.nan_to_num(np.abs(got - exact) / spacing, nan=np.inf, posinf=np.inf)
    errors[np.isinf(rounded) | (np.signbit(got) != np.signbit(exact))] = np.inf
    errors[np.isnan(got) & np.isnan(exact) | np.isinf(got) & (got == rounded)] = 0
    return errors
