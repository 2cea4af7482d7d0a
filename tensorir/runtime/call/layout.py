"""What the rules for arguments see of an array, whether it is in the CPU's memory or a GPU's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """All of an array but its address. `layout` gives equal ones as one object, if recent."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    is_writable: bool
    size: int
    is_contiguous: bool  # in C's order
    span: tuple[int, int]  # where the bytes begin and end, counted from the first element


@lru_cache(4096)
def layout(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...] | None, is_writable: bool
) -> Layout:
    """Without `strides`, it is contiguous."""
    packed = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = packed if strides is None else strides
    if not (size := math.prod(shape)):
        return Layout(dtype, shape, strides, is_writable, 0, True, (0, 0))
    is_contiguous = all(n == 1 or x == y for n, x, y in zip(shape, strides, packed, strict=True))
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    span = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + dtype.itemsize
    return Layout(dtype, shape, strides, is_writable, size, is_contiguous, span)


def layout_of(array: Array) -> Layout:
    return layout(array.dtype, array.shape, array.strides, array.flags.writeable)


def address(array: Array) -> int:
    return int(array.ctypes.data)
