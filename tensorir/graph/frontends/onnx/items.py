"""What a name in an ONNX graph stands for while the graph is converted."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.ir.sizes import Dim, Size
from tensorir.graph.ir.values import Value
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import INT64, DType
from tensorir.ir.arrays import Array

SMALL = 64  # The most elements that the importer computes itself.

_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz",
}  # fmt: skip
_CODES = {name: code for code, name in _TYPES.items()}

UINT4, INT4, FLOAT4, FLOAT8E8M0, UINT2, INT2, FLOAT6E2M3, FLOAT6E3M2 = range(21, 29)
# The types that TensorIR lacks, and those that hold their values.
HOLDERS = {
    UINT4: "uint8", INT4: "int8", UINT2: "uint8", INT2: "int8", FLOAT4: "float32",
    FLOAT8E8M0: "float32", FLOAT6E2M3: "float32", FLOAT6E3M2: "float32",
}  # fmt: skip
INTEGER_BITS = {UINT4: 4, INT4: 4, UINT2: 2, INT2: 2}


class NotStaticError(ModelError):
    """A shape or an attribute needs a value that only a call has."""


@dataclass(frozen=True)
class Ratio:
    """A float that is computed from sizes."""

    numerator: Dim
    denominator: int


class Host:
    """A small tensor that is known at import, such as a shape. If any element is a `Dim` or a
    `Ratio`, the array holds Python objects. A `Dim` of type bool is 0 or 1."""

    def __init__(self, array: Any, dtype: DType) -> None:
        array = np.asarray(array)
        self.is_symbolic = array.dtype.hasobject and any(map(is_symbolic, array.flat))
        self.array: Array = array if self.is_symbolic else np.asarray(array, numpy_type(dtype))
        self.dtype, self.shape, self.rank = dtype, tuple[int, ...](array.shape), array.ndim

    @staticmethod
    def of_sizes(sizes: Iterable[Size]) -> Host:
        return Host(np.array([*sizes], object), INT64)

    @staticmethod
    def of_size(size: Size) -> Host:
        return Host(np.array(size, object), INT64)

    @property
    def size(self) -> int:
        return self.array.size

    @property
    def elements(self) -> list[Any]:
        return list(self.array.reshape(-1).tolist())

    @cached_property
    def value(self) -> Value:
        if not self.is_symbolic:
            return ops.constant(self.array)
        parts = [
            ops.full([1], x.numerator, self.dtype) / x.denominator
            if isinstance(x, Ratio)
            else ops.full([1], x, self.dtype)
            for x in self.elements
        ]
        return ops.reshape(ops.concat(parts, 0), self.shape)


@dataclass(frozen=True)
class Widened:
    """A tensor of a type in `HOLDERS`."""

    value: Value
    code: int


Tensor: TypeAlias = Value | Host
# A list is a sequence. An optional is its element, and None if it is empty or omitted.
Item: TypeAlias = "Value | Host | Widened | list[Item] | None"


def is_symbolic(element: object) -> bool:
    return isinstance(element, Dim | Ratio)


def is_small(shape: Iterable[Size]) -> bool:
    count = 1
    for size in shape:
        if not isinstance(size, int):
            return False
        count *= max(size, 1)
    return count <= SMALL


def from_array(array: Array) -> Tensor:
    return Host(array, ops.as_dtype(array.dtype)) if is_small(array.shape) else ops.constant(array)


def as_value(item: Item) -> Value:
    if isinstance(item, Value):
        return item
    if isinstance(item, Host | Widened):
        return item.value
    raise ModelError(f"it needs a tensor, but is given {'none' if item is None else 'a sequence'}")


def type_name(code: int) -> str:
    is_known = code in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(code)).lower() if is_known else f"number {code}"


def dtype_of(code: int) -> DType:
    """The type that holds the elements of an ONNX type."""
    if (name := _TYPES.get(code) or HOLDERS.get(code)) is None:
        raise ModelError(f"the type {type_name(code)} is not supported")
    return DType(name)


def code_of(item: Item) -> int:
    """The ONNX type of a tensor's elements."""
    if isinstance(item, Widened):
        return item.code
    dtype = item.dtype if isinstance(item, Host) else as_value(item).dtype
    if dtype not in _CODES:
        raise ModelError(f"ONNX has no type {dtype}")
    return _CODES[dtype]


def typed(value: Value, code: int) -> Value | Widened:
    return Widened(value, code) if code in HOLDERS else value


def unpacked(packed: Value, count: Size, bits: int) -> Value:
    """The first `count` unsigned fields along the last axis of some bytes, lowest bits first. It is
    made of views and maps, so the compiler is free to keep the bytes as they are."""
    shape, per_byte = [*packed.shape[:-1], count], 8 // bits
    whole = ops.reindex(packed, shape, lambda *at: [*at[:-1], at[-1] // per_byte])
    if bits == 8:
        return whole
    shift = ops.cast(ops.formula([count], lambda i: i % per_byte * bits), "uint8")
    return whole >> shift & (1 << bits) - 1


def wrapped_to(x: Value, code: int) -> Value:
    """The low bits of some integers, as a type in `INTEGER_BITS`."""
    return sign_extended(ops.cast(x, dtype_of(code)) & (1 << INTEGER_BITS[code]) - 1, code)


def sign_extended(fields: Value, code: int) -> Value:
    if dtype_of(code).kind == "uint":
        return fields
    sign = 1 << INTEGER_BITS[code] - 1
    return (ops.cast(fields, "int8") ^ sign) - sign
