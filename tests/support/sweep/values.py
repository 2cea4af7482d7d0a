"""Inputs for the sweep, and the results that numpy gives for them."""

from functools import cache

import ml_dtypes
import numpy as np

COUNT = 1021  # values of each type; a prime, so that each of them meets every lane


def numpy_type(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def is_float(name):
    return "float" in name


@cache
def inputs(name):
    """Each type's limits and their neighbours, rounding ties, and random values of any size."""
    rng = np.random.default_rng(0)
    if name == "bool":
        return rng.random(COUNT) < 0.5
    edges = [2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1)]
    ties = [(top, kept) for top in (12, 30, 40, 62) for kept in (8, 11, 24, 53) if kept <= top]
    edges += [2**top + 2 ** (top - kept) + step for top, kept in ties for step in (-1, 0, 1)]
    edges += [-edge for edge in edges]
    if is_float(name):
        special = [-0.0, np.nan, np.inf, -np.inf, 0.5, -0.5, 65519, 65520, 6e-8, 1e-40, 1e300]
        scales = 2.0 ** rng.integers(-26, 20 if name == "float16" else 66, COUNT)
        values = np.array([*edges, *special, *rng.normal(size=COUNT) * scales], "float64")
    else:
        noise = rng.integers(-(2**63), 2**63, COUNT) >> rng.integers(0, 64, COUNT)
        values = np.array([int(x) % 2**64 for x in (*edges, *noise)], "uint64")
    with np.errstate(over="ignore"):
        return rng.permutation(values[:COUNT]).astype(numpy_type(name))


@cache
def expected(source, destination):
    """`inputs(source)` as `destination`, and a mask of the bits of each result that are defined."""
    with np.errstate(all="ignore"):
        results = _cast(inputs(source), source, destination)
    defined = np.full(COUNT, -1).astype(f"uint{8 * results.itemsize}")
    if is_float(destination):  # A NaN's sign and payload are not.
        defined[np.isnan(results)] = np.array(np.nan, results.dtype).view(defined.dtype)
    return results, defined


def _cast(values, source, destination):
    dtype = numpy_type(destination)
    if is_float(source):
        values = values.astype("float64")
    if destination == "bfloat16":  # ml_dtypes rounds twice, by way of float32.
        exact = values.astype(np.longdouble)
        step = np.maximum(np.frexp(exact)[1] - 8, -133)
        return np.ldexp(np.rint(np.ldexp(exact, -step)), step).astype("float32").astype(dtype)
    if is_float(source) and "int" in destination:  # numpy does not saturate.
        limits = np.iinfo(dtype)
        finite = np.nan_to_num(values)
        return np.array([min(max(int(x), limits.min), limits.max) for x in finite], dtype)
    return values.astype(dtype)
