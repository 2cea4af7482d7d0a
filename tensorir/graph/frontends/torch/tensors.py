"""PyTorch's tensors and types, in numpy's and TensorIR's terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.ir.values import Value
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import DType
from tensorir.ir.arrays import Array


def as_dtype(dtype: Any) -> DType:
    return ops.as_dtype(str(dtype).removeprefix("torch."))


def torch_type(dtype: DType) -> Any:
    return getattr(torch, str(dtype))


def require_plain(tensor: Any) -> None:
    if tensor.device.type != "cpu":
        raise ModelError(f"the tensor is on the device {tensor.device}, not on the CPU")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ModelError("sparse, nested and quantized tensors are not supported")


def as_numpy(tensor: Any) -> Array:
    """Shares the tensor's memory."""
    require_plain(tensor)
    dtype = numpy_type(as_dtype(tensor.dtype))
    if type(tensor.data) is not torch.Tensor:
        raise ModelError(f"the tensor subclass {type(tensor.data).__name__} is not supported")
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    # `.numpy()` would make the tensor unresizable for good.
    return np.asarray(np.from_dlpack(tensor.detach().resolve_neg().view(bits)).view(dtype))


def from_numpy(array: Array) -> Any:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(torch_type(ops.as_dtype(array.dtype)))


def identity(tensor: Any) -> tuple[Any, ...]:
    """Equal for two tensors that have the same elements in the same memory."""
    return tensor.const_data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def overlap(a: Any, b: Any) -> bool:
    return bool(np.shares_memory(as_numpy(a), as_numpy(b)))


class Constants:
    """One value for each distinct tensor, so that tied weights stay tied."""

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Value] = {}

    def of(self, tensor: Any) -> Value:
        array = as_numpy(tensor)
        if (key := identity(tensor)) not in self._values:
            self._values[key] = ops.constant(array)
        return self._values[key]


def example(number: Any) -> Any:
    """The value that a symbolic number had when it was traced, or None if it depends on data."""
    return number.node.hint if hasattr(number, "node") else number


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def dense_order(traced: Any) -> list[int] | None:
    """The order of a tensor's axes in memory, or None if it has gaps, overlaps or an offset."""
    shape, strides = ([*map(example, x)] for x in (traced.shape, traced.stride()))
    if None in (*shape, *strides) or 0 in shape:
        return [*range(len(shape))]
    moved = [axis for axis in memory_order(strides) if shape[axis] != 1]
    if any(strides[x] != math.prod(shape[y] for y in moved[n + 1 :]) for n, x in enumerate(moved)):
        return None
    rest = iter(moved)
    order = [axis if size == 1 else next(rest) for axis, size in enumerate(shape)]
    return None if example(traced.storage_offset()) else order
