"""Checks a call's arguments, and stores them in the frame."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorir import ir
from tensorir.errors import ArgumentError
from tensorir.interpreter.memory import Memory, Pointer, View
from tensorir.interpreter.scalars import Value, constant, numpy_type
from tensorir.interpreter.scope import Frame
from tensorir.interpreter.statements import Statements
from tensorir.ir import Buffer, Expr, PrimFunc, Var
from tensorir.ir.traverse import substmts


class Parameters:
    """The parameters of a function, and the symbolic sizes that their arrays determine."""

    def __init__(self, statements: Statements) -> None:
        scope = statements.scope
        self._func = func = scope.func
        names = [param.data if isinstance(param, Buffer) else param for param in func.params]
        self.slots = [scope.define(name) for name in names]
        sizes = [size for buffer in func.buffers for size in buffer.layout if isinstance(size, Var)]
        self._sizes = {size: scope.define(size) for size in sizes if size not in scope}
        self._layouts = {buffer: statements.layout(buffer) for buffer in func.buffers}
        self._views = {buffer: scope.define(buffer) for buffer in func.buffers}

    def take_arguments(self, frame: Frame, arguments: Sequence[object]) -> None:
        """Bind the arguments of a call from Python."""
        params = self._func.params
        if len(arguments) != len(params):
            raise ArgumentError(
                f"{self._func.name}({', '.join(param.name for param in params)}) takes "
                f"{len(params)} arguments, but got {len(arguments)}"
            )
        written, arrays = _written(self._func), {}
        for param, slot, argument in zip(params, self.slots, arguments, strict=True):
            if isinstance(param, Buffer):
                arrays[param] = slot, _array(param, argument, param.data in written)
            else:
                frame[slot] = _scalar(param, argument)
        for buffer, (_, array) in arrays.items():
            self._take_sizes(frame, buffer.shape, array.shape)
            self._take_sizes(frame, buffer.strides, _strides(buffer, array))
        for buffer, (slot, array) in arrays.items():
            self._take_sizes(frame, [buffer.elem_offset], [0])
            offset, shape, strides = self._layouts[buffer](frame)
            _check_layout(buffer, array, shape, strides)
            memory, first = _memory(buffer.name, array)
            frame[slot] = Pointer(memory, first - offset * buffer.dtype.bytes)
        self._make_views(frame)

    def take_values(self, frame: Frame, arguments: Sequence[list[Value]]) -> None:
        """Bind the arguments of a call from another function, which passes buffers as pointers."""
        if len(arguments) != len(self.slots):
            takes = f'"{self._func.name}" takes {len(self.slots)} arguments'
            raise ArgumentError(f"{takes}, but is called with {len(arguments)}")
        for param, slot, lanes in zip(self._func.params, self.slots, arguments, strict=True):
            if isinstance(param, Buffer) and not isinstance(lanes[0], Pointer):
                cause = f'"{self._func.name}" is passed a number for the buffer {param.name}'
                raise ArgumentError(cause, hint="Pass A.data, or T.address_of(A[i, 0]) for a row.")
            frame[slot : slot + len(lanes)] = lanes
        for buffer in self._func.buffers:
            self._take_sizes(frame, [buffer.elem_offset], [0])
        self._make_views(frame)

    def _take_sizes(self, frame: Frame, stated: Sequence[Expr], actual: Sequence[int]) -> None:
        for size, value in zip(stated, actual, strict=False):
            if isinstance(size, Var) and size in self._sizes and frame[self._sizes[size]] is None:
                frame[self._sizes[size]] = value

    def _make_views(self, frame: Frame) -> None:
        for param, slot in zip(self._func.params, self.slots, strict=True):
            if isinstance(param, Buffer):
                frame[self._views[param]] = View(param, frame[slot], *self._layouts[param](frame))


def _wrong(param: Buffer | Var, expected: object, got: object, hint: str = "") -> ArgumentError:
    return ArgumentError(f'parameter "{param.name}" expects {expected}, but got {got}', hint=hint)


def _written(func: PrimFunc) -> set[Var]:
    """The pointers that the function stores through, directly or by a view."""
    sources: dict[Var, Var] = {}
    written = set()
    for stmt in substmts(func.body):
        if isinstance(stmt, ir.Store):
            written.add(sources.get(stmt.buffer.data, stmt.buffer.data))
        elif isinstance(stmt, ir.Block):
            for view in stmt.match_buffers:
                source = view.source.buffer.data
                sources[view.buffer.data] = sources.get(source, source)
    return written


def _scalar(param: Var, argument: Any) -> Value:
    dtype = param.dtype
    if dtype.kind == "handle" and isinstance(argument, np.ndarray):
        return Pointer(*_memory(param.name, argument))
    if dtype.kind == "handle" or dtype.lanes > 1:
        raise _wrong(param, dtype, type(argument).__name__)
    if dtype.is_float and isinstance(argument, (numbers.Real, numpy_type(dtype).type)):
        return constant(argument if isinstance(argument, int) else float(argument), dtype)
    if not isinstance(argument, numbers.Integral | np.bool_):
        raise _wrong(param, f"a scalar of type {dtype}", type(argument).__name__)
    if not dtype.holds(int(argument)):
        raise _wrong(param, f"a value that fits in {dtype}", argument)
    return int(argument)


def _array(param: Buffer, array: Any, is_written: bool) -> NDArray[Any]:
    if not isinstance(array, np.ndarray):
        raise _wrong(param, "an array", type(array).__name__)
    if array.dtype != numpy_type(param.dtype):
        raise _wrong(param, f"dtype {param.dtype.scalar}", array.dtype)
    rank = len(param.shape) + (param.dtype.lanes > 1)
    if array.ndim != rank:
        raise _wrong(param, f"{rank} dimensions", f"shape {array.shape}")
    if is_written and not array.flags.writeable:
        raise _wrong(param, "a writable array", "a read-only one")
    return array


def _strides(buffer: Buffer, array: NDArray[Any]) -> list[int]:
    return [stride // buffer.dtype.bytes for stride in array.strides]


def _check_layout(
    buffer: Buffer, array: NDArray[Any], shape: list[int], strides: list[int]
) -> None:
    strides = [stride * buffer.dtype.bytes for stride in strides]
    if buffer.dtype.lanes > 1:  # The lanes are the array's last axis.
        shape, strides = [*shape, buffer.dtype.lanes], [*strides, array.itemsize]
    if array.shape != tuple(shape):
        raise _wrong(buffer, f"shape {tuple(shape)}", array.shape)
    axes = zip(shape, strides, array.strides, strict=True)
    if array.size and any(size > 1 and stated != actual for size, stated, actual in axes):
        hint = "" if buffer.strides else "Pass a contiguous array: np.ascontiguousarray(x)."
        raise _wrong(buffer, f"byte strides {tuple(strides)}", array.strides, hint=hint)


def _memory(name: str, array: NDArray[Any]) -> tuple[Memory, int]:
    """A view of the bytes that an array spans, and the offset of its first element in them."""
    if not array.size:
        return Memory(name, np.empty(0, np.uint8)), 0
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    lowest = array[*(slice(-1, None) if reach < 0 else slice(1) for reach in reaches), np.newaxis]
    span = sum(map(abs, reaches)) + array.itemsize
    data = np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (span,), (1,))
    return Memory(name, data), -sum(reach for reach in reaches if reach < 0)
