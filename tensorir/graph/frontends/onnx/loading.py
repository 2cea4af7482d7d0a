"""Read a model's file and its tensors."""

from __future__ import annotations

import math
import os
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.onnx import items
from tensorir.graph.frontends.onnx.items import HOLDERS, INTEGER_BITS, Item, Widened
from tensorir.graph.ir.values import printable
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir.arrays import Array

_BITS = {
    **INTEGER_BITS, items.FLOAT4: 4, items.FLOAT6E2M3: 6, items.FLOAT6E3M2: 6, items.FLOAT8E8M0: 8,
}  # fmt: skip


def load(source: Any) -> Model:
    if isinstance(source, onnx.ModelProto):
        return Model(source, None, "the model")
    if isinstance(source, bytes):
        return Model(_parsed(source, "the model"), None, "the model")
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source)
    label = printable(str(path))
    try:
        data = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {label}: {getattr(error, 'strerror', error)}") from None
    return Model(_parsed(data, label), path.absolute(), label)


def _parsed(data: bytes, label: str) -> Any:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{label} is a Git LFS pointer, not a model", hint="Run: git lfs pull")
    try:
        return onnx.ModelProto.FromString(data)
    except Exception:  # Each implementation of protobuf has its own errors.
        # Writers put the fields in order, so a model starts with the tag of its IR version.
        fault = "is truncated or damaged" if data[:1] == b"\x08" else "is not an ONNX model"
        raise ModelError(f"{label} {fault}") from None


class Model:
    def __init__(self, proto: Any, path: Path | None, label: str) -> None:
        if not proto.HasField("graph"):
            raise ModelError(f"{label} is not an ONNX model, or is truncated: it has no graph")
        if not proto.opset_import:
            raise ModelError(f"{label} is truncated or invalid: it imports no operator set")
        self.proto, self._path = proto, path
        self._files: dict[str, Array] = {}

    def tensor(self, proto: Any) -> Item:
        """External data is mapped, and other data is copied out of the message once."""
        code, shape = proto.data_type, ops.basic.as_shape(proto.dims)
        dtype, dims = items.dtype_of(code), list(proto.dims)
        data = self._bytes(proto, (math.prod(dims) * _BITS.get(code, dtype.bytes * 8) + 7) // 8)
        if code in INTEGER_BITS and data is not None and data.size:
            bits = INTEGER_BITS[code]
            rows = dims if dims and dims[-1] * bits % 8 == 0 else [math.prod(dims)]
            fields = items.unpacked(ops.constant(data.reshape(*rows[:-1], -1)), rows[-1], bits)
            return Widened(ops.reshape(items.sign_extended(fields, code), shape), code)
        if data is not None and code not in HOLDERS:
            array = data.view(numpy_type(dtype)).reshape(dims)
            return items.from_array(array if array.flags.aligned else array.copy())
        if data is not None:
            proto = onnx.TensorProto(data_type=code, dims=dims, raw_data=data.tobytes())
        try:
            array = numpy_helper.to_array(proto).astype(numpy_type(dtype), copy=False)
        except (ValueError, TypeError, IndexError):
            raise ModelError(f"the data does not fit the shape {dims}") from None
        return Widened(ops.constant(array), code) if code in HOLDERS else items.from_array(array)

    def sparse_tensor(self, proto: Any) -> Item:
        values, indices = (items.as_value(self.tensor(x)) for x in (proto.values, proto.indices))
        dims = list(proto.dims)
        if indices.rank == 2:
            strides = np.array([math.prod(dims[n + 1 :]) for n in range(len(dims))], np.int64)
            indices = ops.reduce("add", indices * ops.constant(strides), [1])
        zeros = ops.full([math.prod(dims)], 0, values.dtype)
        return ops.reshape(ops.scatter(zeros, [indices], values, "replace"), dims)

    def _bytes(self, proto: Any, count: int) -> Array | None:
        """None if the elements are in a typed field."""
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            data = self._external({x.key: x.value for x in proto.external_data}, count)
        elif proto.HasField("raw_data"):
            data = np.frombuffer(proto.raw_data, np.uint8)
        else:
            return None
        if data.size != count:
            raise ModelError(f"the shape {proto.dims} needs {count} bytes, but has {data.size}")
        return data

    def _external(self, fields: dict[str, str], count: int) -> Array:
        location = fields.get("location", "")
        try:
            start, length = int(fields.get("offset", 0)), int(fields.get("length", count))
        except ValueError:
            start = length = -1
        if min(start, length) < 0 or not isinstance(location, str):
            raise ModelError("the place of its external data is invalid")
        if location not in self._files:
            self._files[location] = self._mapped(location)
        if start + length > (size := self._files[location].size):
            raise ModelError(
                f"the data file {location!r} is truncated: it has {size} bytes, "
                f"and {start + length} are needed"
            )
        return self._files[location][start : start + length]

    def _mapped(self, location: str) -> Array:
        if self._path is None:
            hint = "Pass the path of the model, or load the data with onnx.load."
            raise ModelError(f"its data is in the file {location!r}, but the model has no folder",
                             hint=hint)  # fmt: skip
        written = PureWindowsPath(location)  # It takes both kinds of slash as separators.
        leaves = ModelError(f"the data path {location!r} leaves the model's folder")
        if written.anchor or ".." in written.parts:
            raise leaves
        try:
            path = (self._path.parent / location).resolve()
            # In Hugging Face's cache, the model and its data are both links into another folder.
            folders = self._path.parent.resolve(), self._path.resolve().parent
            if not any(map(path.is_relative_to, folders)):
                raise leaves
            if not path.is_file():
                folder = printable(str(self._path.parent))
                raise ModelError(f"the data file {location!r} is missing from {folder}")
            if not path.stat().st_size:
                return np.zeros(0, np.uint8)
            return np.asarray(np.memmap(path, np.uint8, "r"))
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", error)
            raise ModelError(f"cannot read the data file {location!r}: {reason}") from None
