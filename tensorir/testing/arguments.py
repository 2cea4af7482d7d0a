"""Random arguments for a function, for comparing programs and for timing them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorir.errors import ArgumentError, KernelError
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import Buffer, DType, PrimFunc, Var, arrays
from tensorir.ir.integers import evaluate
from tensorir.ir.traverse import variables

T = TypeVar("T")
Sizes = Mapping[str, float]  # the values of symbolic sizes and scalar parameters, by name

_DEFAULT_SIZE = 128
_ALIGNMENT = 64  # Times are comparable only if all arrays are aligned alike.


class Integers(NamedTuple):
    """The range of random integers. By default 8-bit types span their own, like quantized data."""

    least: int = -20
    greatest: int = 20
    limits_bytes: bool = False


def shape_variables(func: PrimFunc) -> list[Var]:
    return variables(*(size for buffer in func.buffers for size in buffer.shape))


def unknowns(func: PrimFunc) -> dict[str, Var]:
    """The symbolic sizes and scalar parameters, by name."""
    scalars = [p for p in func.params if isinstance(p, Var) and p.dtype.kind != "handle"]
    return {var.name: var for var in [*shape_variables(func), *scalars]}


def with_defaults(func: PrimFunc, given: Sizes) -> dict[str, float]:
    """A value for each of `unknowns`, in its order. A size defaults to 128, and a scalar to 1."""
    defaults = {var.name: min(_DEFAULT_SIZE, var.dtype.limits[1]) for var in shape_variables(func)}
    return {name: given.get(name, defaults.get(name, 1)) for name in unknowns(func)}


def random_arguments(
    func: PrimFunc, sizes: Sizes, integers: Integers, seed: int | np.random.Generator = 0
) -> list[Any]:
    """A value for each parameter, in its declared layout. Floats are in [-1, 1].

    `sizes` must give every symbolic size. A scalar parameter that it leaves out is random too.
    """
    rng, values = np.random.default_rng(seed), _values(func, sizes)
    arguments: list[Any] = []
    for param in func.params:
        if param.dtype.kind == "handle":
            raise ArgumentError(f"{param.name} is a raw pointer, so its size is unknown")
        if isinstance(param, Buffer):
            layout = arrays.declared_layout(param, numpy_type(param.dtype), values)
            free = dict.fromkeys(variables(param.elem_offset), 0)
            offset = evaluate(param.elem_offset, free | values)
            array = arrays.zeros(layout, max(param.align, _ALIGNMENT), offset * param.dtype.bytes)
            array[...] = _random(rng, param.dtype, array.shape, integers)
            arguments.append(array)
        else:
            drawn = _random(rng, param.dtype, (), integers).astype(numpy_type(param.dtype)).item()
            value = sizes.get(param.name, drawn)
            arguments.append(bool(value) if param.dtype.kind == "bool" else value)
    return arguments


def with_valid_indices(func: PrimFunc, sizes: Sizes, run: Callable[[Integers], T]) -> T:
    """Call `run` with ever narrower ranges of integers, until it raises no `KernelError`.

    Integer data may be indices into any axis, so the ranges are those of the axes, longest first.
    """
    values = _values(func, sizes)
    extents = {max(evaluate(size, values), 1) for buffer in func.buffers for size in buffer.shape}
    ranges = [Integers(0, max(extents, default=1) - 1)]
    if any(buffer.dtype.is_integer for buffer in func.buffers):
        ranges += [Integers(0, n - 1, True) for n in sorted({1, *extents}, reverse=True)]
    for integers in ranges[:-1]:
        with suppress(KernelError):
            return run(integers)
    return run(ranges[-1])


def _values(func: PrimFunc, sizes: Sizes) -> dict[Var, int]:
    known = [var for var in (*shape_variables(func), *unknowns(func).values()) if var.name in sizes]
    return {var: int(sizes[var.name]) for var in known if not var.dtype.is_float}


def _random(
    rng: np.random.Generator, dtype: DType, shape: tuple[int, ...], integers: Integers
) -> arrays.Array:
    if dtype.is_float:
        return np.asarray(rng.uniform(-1, 1, shape))
    least, greatest = dtype.limits
    if integers.limits_bytes or dtype.bits > 8:
        least, greatest = max(least, integers.least), min(greatest, integers.greatest)
    return np.asarray(rng.integers(least, greatest, shape, endpoint=True))
