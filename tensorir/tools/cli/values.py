"""Parsing NAME=VALUE arguments: the arrays and numbers to call a kernel with."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tensorir.auto.tuning.tune import checked_sizes
from tensorir.errors import ArgumentError, suggest
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import DType, IRModule, PrimFunc, Var
from tensorir.ir.arrays import Array
from tensorir.runtime.call.rules import array_shape
from tensorir.testing.arguments import unknowns

_TRUTH = {"true": 1, "false": 0}


def read_numbers(values: Mapping[str, str], mod: IRModule) -> dict[str, float]:
    return checked_sizes({name: read_number(name, text) for name, text in values.items()}, mod)


def read_number(name: str, text: str) -> float:
    for convert in int, float:
        try:
            return convert(_TRUTH.get(text.lower(), text))
        except ValueError:
            continue
    raise ArgumentError(f'{name} must be a number, but is "{text}"')


def read_values(
    values: Mapping[str, str], func: PrimFunc
) -> tuple[dict[str, float], dict[str, Array]]:
    """The numbers and the arrays. A size that is an axis of an array need not be given."""
    buffers, scalars = {buffer.name: buffer for buffer in func.buffers}, unknowns(func)
    for name in values:
        if name not in buffers and name not in scalars:
            hint = suggest(name, [*buffers, *scalars])
            raise ArgumentError(f'{func.name} has no buffer, scalar or size "{name}"', hint=hint)
    numbers = {name: text for name, text in values.items() if name not in buffers}
    sizes = read_numbers(numbers, IRModule.from_expr(func))
    arrays = {
        name: read_array(path, name, buffers[name].dtype)
        for name, path in values.items()
        if name in buffers
    }
    for name, array in arrays.items():
        if array.ndim != (rank := len(array_shape(buffers[name]))):
            cause = f'"{name}" has {rank} dimensions, but {values[name]} has {array.ndim}'
            raise ArgumentError(cause)
        for size, length in zip(buffers[name].shape, array.shape, strict=False):
            if not isinstance(size, Var):
                continue
            if sizes.setdefault(size.name, length) != length and size.name in numbers:
                cause = f"{size.name} is given as {numbers[size.name]}, but is {length} in {name}"
                raise ArgumentError(cause)
    return sizes, arrays


def read_array(path: str, name: str, dtype: DType) -> Array:
    try:
        data = Path(path).read_bytes()  # numpy would seek, which a pipe cannot.
        if not data.startswith(np.lib.format.MAGIC_PREFIX):
            raise ValueError("it is not a .npy file, such as numpy.save writes")
        array: Array = np.load(io.BytesIO(data), allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ArgumentError(f'cannot read {path} for "{name}": {reason}') from None
    # .npy has no names for bfloat16 and the 8-bit floats.
    is_unnamed = dtype.is_narrow_float and dtype.scalar != "float16"
    if is_unnamed and array.dtype == f"V{dtype.scalar.bytes}":
        return array.view(numpy_type(dtype))
    return array


def as_npy(array: Array) -> bytes:
    data = io.BytesIO()
    # numpy would save float8_e5m2 under a name that it cannot load.
    np.save(data, array.view("V1") if array.dtype.str[1:] == "f1" else array, allow_pickle=False)
    return data.getvalue()
