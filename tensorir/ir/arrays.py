"""The layout of an array in CPU or GPU memory, and making arrays in a buffer's declared layout."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorir.ir.expr import Buffer, Var
from tensorir.ir.integers import evaluate
from tensorir.ir.traverse import variables

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """Everything about an array except its address. `layout` interns the recently used ones."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    is_writable: bool
    size: int
    is_contiguous: bool  # in C order
    span: tuple[int, int]  # the byte range that it covers, relative to the first element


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
    """`array.ctypes.data`, ten times as fast. In numpy's C ABI it follows the object's header."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def declared_layout(buffer: Buffer, dtype: np.dtype[Any], sizes: dict[Var, int]) -> Layout:
    """`dtype` is that of one lane. A stride that `sizes` lacks is dense, and is added to it."""
    shape, lanes = [max(evaluate(size, sizes), 0) for size in buffer.shape], buffer.dtype.lanes
    strides, reach = [dtype.itemsize] * (lanes > 1), 1
    for axis in reversed(range(len(shape))):
        stride = reach
        if buffer.strides and sizes.keys() >= set(variables(stated := buffer.strides[axis])):
            stride = evaluate(stated, sizes)
        elif buffer.strides and isinstance(stated, Var):
            sizes[stated] = stride
        reach += abs(stride) * max(shape[axis] - 1, 0)
        strides.insert(0, stride * buffer.dtype.bytes)
    return layout(dtype, (*shape, *[lanes] * (lanes > 1)), tuple(strides), True)


def zeros(layout: Layout, align: int, lead: int = 0) -> Array:
    """An array whose first element is aligned, with at least `lead` allocated bytes before it."""
    if layout.is_contiguous and align == 1 and not lead:
        return np.zeros(layout.shape, layout.dtype)
    lead, align = max(lead, -layout.span[0]), max(align, layout.dtype.itemsize)
    memory = np.zeros(lead + layout.span[1] + align, np.uint8)
    offset = lead + -(address(memory) + lead) % align
    return np.ndarray(layout.shape, layout.dtype, memory, offset, layout.strides)


def view_at(start: int, layout: Layout, owner: object = None) -> Array:
    """Untyped elements at an address. The array keeps `owner` alive."""
    interface = {
        "data": (start, not layout.is_writable),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
