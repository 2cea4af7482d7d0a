"""The arguments that candidates are measured on, and what counts as the right result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorir.errors import ArgumentError
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import Buffer, DType, PrimFunc, Var
from tensorir.ir.integers import evaluate
from tensorir.ir.traverse import variables

Array = NDArray[Any]

DEFAULT_SIZE = 128
_ALIGNMENT = 64  # Every worker's arrays must start alike, or their times would not compare.
# Relative to an array's greatest value. The unscheduled sum, a term at a time, is the rougher one.
_TOLERANCES = {"float64": 1e-8, "float32": 1e-3, "float16": 1e-1, "bfloat16": 3e-1}
_ROUNDED_SHARE = 1e-3  # of integers that may differ, where they come from floats


def shape_variables(func: PrimFunc) -> list[Var]:
    return variables(*(size for buffer in func.buffers for size in buffer.shape))


def unknowns(func: PrimFunc) -> dict[str, Var]:
    """The symbolic sizes and scalar parameters, by name."""
    sizes = shape_variables(func)
    scalars = [p for p in func.params if isinstance(p, Var) and p.dtype.kind != "handle"]
    return {var.name: var for var in [*sizes, *scalars]}


def fix_unknowns(func: PrimFunc, given: Mapping[str, float]) -> list[float]:
    """A value for each of `unknowns`, in order, so that they fit an equal function too."""
    sizes = shape_variables(func)

    def usual(var: Var) -> float:
        return min(DEFAULT_SIZE, var.dtype.limits[1]) if var in sizes else 1

    return [given.get(name, usual(var)) for name, var in unknowns(func).items()]


def integer_bounds(func: PrimFunc, sizes: Mapping[str, float]) -> Iterator[int | None]:
    """Ever safer limits for integer data, which may be indices into any axis.

    None lets bytes span their range, as quantized data does, and is the longest axis for the rest.
    """
    yield None
    if any(buffer.dtype.is_integer for buffer in func.buffers):
        yield from sorted({1, *_extents(func, sizes)}, reverse=True)


def make_arguments(func: PrimFunc, sizes: Mapping[str, float], bound: int | None) -> list[Any]:
    """The same in every process. Floats are in [-1, 1], and integers in [0, bound)."""
    rng = np.random.default_rng(0)
    longest = max(_extents(func, sizes), default=1)
    arguments: list[Any] = []
    for param in func.params:
        if isinstance(param, Buffer):
            array = _allocate(param, _values(func, sizes))
            array[...] = _random(rng, param.dtype, array.shape, bound, longest)
            arguments.append(array)
        elif param.dtype.kind == "handle":
            raise ArgumentError(f"{param.name} is a bare pointer, to memory of unknown size")
        else:
            value = sizes[param.name]
            arguments.append(bool(value) if param.dtype.kind == "bool" else value)
    return arguments


def _values(func: PrimFunc, sizes: Mapping[str, float]) -> dict[Var, int]:
    return {var: int(sizes[name]) for name, var in unknowns(func).items()}


def _extents(func: PrimFunc, sizes: Mapping[str, float]) -> set[int]:
    values = _values(func, sizes)
    return {max(evaluate(size, values), 1) for buffer in func.buffers for size in buffer.shape}


def _allocate(buffer: Buffer, values: dict[Var, int]) -> Array:
    """Dense, unless the buffer's strides say otherwise."""
    dtype = np.dtype(numpy_type(buffer.dtype))
    shape = [max(evaluate(size, values), 0) for size in buffer.shape]
    strides, reach = [0] * len(shape), 1
    for axis in reversed(range(len(shape))):
        stated = buffer.strides[axis] if buffer.strides else None
        is_known = stated is not None and all(var in values for var in variables(stated))
        strides[axis] = evaluate(stated, values) if stated is not None and is_known else reach
        if isinstance(stated, Var):
            values.setdefault(stated, strides[axis])
        reach += max(shape[axis] - 1, 0) * strides[axis]
    offset = buffer.elem_offset
    start = evaluate(offset, dict.fromkeys(variables(offset), 0) | values) * buffer.dtype.bytes
    align = max(buffer.align, _ALIGNMENT)
    memory = np.zeros(start + align + reach * buffer.dtype.bytes, np.uint8)
    start += -(memory.ctypes.data + start) % align
    strides = [stride * buffer.dtype.bytes for stride in strides]
    if buffer.dtype.lanes > 1:
        shape, strides = [*shape, buffer.dtype.lanes], [*strides, dtype.itemsize]
    return np.ndarray(shape, dtype, memory, start, strides)


def _random(
    rng: np.random.Generator, dtype: DType, shape: tuple[int, ...], bound: int | None, longest: int
) -> Array:
    if dtype.is_float:
        return rng.random(shape, np.float32) * 2 - 1
    least, greatest = dtype.limits
    if bound is not None or dtype.bits > 8:
        least, greatest = 0, min(greatest, (bound or longest) - 1)
    return rng.integers(least, greatest, shape, endpoint=True)


class Expectation:
    """What the unscheduled program left in an array, or returned."""

    def __init__(self, name: str, dtype: DType, want: Array, has_floats: bool) -> None:
        self._name = name
        self._is_float = dtype.is_float
        self._want = _widened(want) if dtype.is_float else want
        self._spare = int(want.size * _ROUNDED_SHARE) * (has_floats and not dtype.is_float)
        if dtype.is_float:
            scale = np.abs(self._want[np.isfinite(self._want)]).max(initial=0)
            self._tolerance = _TOLERANCES[dtype.scalar] * float(scale)

    def difference(self, got: Array) -> str:
        """The first wrong element, described; or ""."""
        want = self._want
        if self._is_float:
            got = _widened(got)
            with np.errstate(invalid="ignore", over="ignore"):
                is_right = np.abs(got - want) <= self._tolerance
            if not is_right.all():
                is_right = is_right | (got == want) | (np.isnan(got) & np.isnan(want))
        else:
            is_right = got == want
        if want.size - np.count_nonzero(is_right) <= self._spare:
            return ""
        cell = tuple(map(int, np.argwhere(~is_right)[0]))
        return f"{self._name}{list(cell) or ''} is {got[cell]}, and should be {want[cell]}"


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.itemsize < 4 else array
