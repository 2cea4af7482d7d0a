"""Reading DLPack arrays. numpy can do that only for CPU memory, and not for bfloat16."""

from __future__ import annotations

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from tensorir.interpreter.scalars import numpy_type
from tensorir.ir.arrays import Array, Layout, layout, view_at
from tensorir.ir.dtype import SCALAR_NAMES, DType

CUDA_DEVICES = 2, 13  # kDLCUDA and kDLCUDAManaged
_HOST_DEVICES = 1, 3, 11, 13  # kDLCPU, the page-locked memory of CUDA and ROCm, and managed memory

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),  # in elements; null if contiguous
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describe(array: Any, stream: int) -> tuple[int, Layout]:
    """The address and layout of an array. Its library synchronizes it with `stream`.

    The capsule is left unconsumed, so that its destructor releases it. The memory stays valid,
    because the array owns it.
    """
    return _read(_capsule(array, stream=stream))[:2]


def host_array(array: Any) -> Array:
    """A view of an array in the CPU's memory."""
    try:
        # numpy is faster, but treats every array from before DLPack 1.0 as read-only.
        if (view := np.from_dlpack(array)).flags.writeable:
            return view
    except (BufferError, RuntimeError):
        pass
    capsule = _capsule(array)
    start, described, device = _read(capsule)
    if device not in _HOST_DEVICES:
        hint = ' Build for "cuda", or copy it to the CPU.' * (device in CUDA_DEVICES)
        raise BufferError(f"It is in device memory.{hint}")
    if not described.size:  # Its address may be null.
        return np.empty(described.shape, described.dtype)
    return view_at(start, described, capsule).view(described.dtype)


def _capsule(array: Any, **stream: int) -> object:
    try:
        return array.__dlpack__(**stream, max_version=(1, 0), copy=False)
    except TypeError:  # Before version 1.0 there is no other keyword.
        return array.__dlpack__(**stream)


def _read(capsule: object) -> tuple[int, Layout, int]:
    """The address, the layout and the kind of device."""
    if (name := _name(capsule)) == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer(capsule, name))
        if managed.major != 1:
            raise BufferError(f"DLPack {managed.major} is unknown")
        tensor, is_writable = managed.tensor, not managed.flags & _READ_ONLY
    else:
        tensor, is_writable = _Tensor.from_address(_pointer(capsule, b"dltensor")), True
    dtype = numpy_type(_dtype(tensor))
    shape, strides = tuple(tensor.shape[: tensor.ndim]), None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    described = layout(dtype, shape, strides, is_writable)
    return tensor.data + tensor.byte_offset, described, tensor.device[0]


def _dtype(tensor: _Tensor) -> DType:
    kind = _KINDS.get(tensor.code, f"DLPack type {tensor.code} of width ")
    name = "bool" if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}"
    name += f"x{tensor.lanes}" * (tensor.lanes != 1)
    if name not in SCALAR_NAMES:
        raise BufferError(f"Kernels do not support {name}.")
    return DType(name)
