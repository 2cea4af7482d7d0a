"""Memory with bounds checks, which tracks the bytes that have been initialized."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensorir.errors import KernelError
from tensorir.interpreter.scalars import Value, numpy_type
from tensorir.interpreter.scope import Closure, Frame, Site
from tensorir.ir import Buffer, DType

Cells: TypeAlias = Any  # a typed view of memory: a memoryview, or an ndarray for floats

WRITTEN = -1  # the mark of a fully initialized element, of any size


def _as_python_ints(cells: Cells) -> Cells:
    # Cast through bytes, because a memoryview cannot index numpy's format for unaligned arrays.
    return cells.view(np.uint8).data.cast(cells.dtype.char) if len(cells) else ()


def _element(buffer: Buffer, indices: Sequence[int]) -> str:
    return f"{buffer.name}[{', '.join(map(str, indices)) or '()'}]"


@dataclass(frozen=True, slots=True)
class Poison:
    """The value of an uninitialized element, and of everything computed from it.

    Schedules copy bounding boxes, so copying poison between temporaries is allowed. It is an error
    for poison to affect anything that the caller can observe.
    """

    site: Site
    buffer: Buffer
    indices: Sequence[int]

    def error(self, use: str) -> KernelError:
        return self.site.error(
            f"{self.site.actor} reads {_element(self.buffer, self.indices)}, which was never "
            f"written, and the value {use}",
            hint="A new buffer is uninitialized until it is written; a reduction needs T.init().",
        )


def known(closure: Closure, use: str) -> Closure:
    """Wrap `closure` so that it raises an error if its value is poison."""

    def run(frame: Frame) -> Value:
        value = closure(frame)
        if type(value) is Poison:
            raise value.error(use)
        return value

    return run


def all_known(lanes: list[Value], use: str) -> list[Value]:
    for lane in lanes:
        if type(lane) is Poison:
            raise lane.error(use)
    return lanes


@dataclass(slots=True)
class Memory:
    """The bytes of an argument or of an allocation."""

    name: str
    data: NDArray[np.uint8]
    # 255 for each initialized byte. Arguments have no marks, since they are fully initialized.
    marks: NDArray[np.uint8] | None = None
    poison: dict[int, Poison] = field(default_factory=dict)  # stored poison, by byte address
    _windows: dict[tuple[DType, int], tuple[Cells, Cells]] = field(default_factory=dict)

    def window(self, dtype: DType, first: int) -> tuple[Cells, Cells]:
        """The bytes from `first` on as elements of a scalar type, and their marks."""
        if (dtype, first) not in self._windows:
            size = dtype.bytes
            whole = slice(first, first + max(len(self.data) - first, 0) // size * size)
            cells = self.data[whole].view(numpy_type(dtype))
            self._windows[dtype, first] = (
                cells if dtype.is_float else _as_python_ints(cells),
                None if self.marks is None else self.marks[whole].view(f"i{size}").data,
            )
        return self._windows[dtype, first]


class Pointer(NamedTuple):
    memory: Memory
    address: int  # in bytes


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class View:
    """A buffer at run time. Positions are counted in scalar elements, so each lane counts."""

    def __init__(
        self,
        buffer: Buffer,
        data: Pointer,
        offset: int,
        shape: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        self.buffer, self.data, self.offset = buffer, data, offset
        self.shape, self.strides = shape, strides
        self.source: tuple[View, Sequence[int]] | None = None
        scalar, lanes = buffer.dtype.scalar, buffer.dtype.lanes
        before, self._first_byte = divmod(data.address, scalar.bytes)
        self.cells, self.marks = data.memory.window(scalar, self._first_byte)
        self.start = before + offset * lanes
        self.end = len(self.cells) - lanes + 1
        # For each axis: the first valid index, one past the last, and the stride in elements.
        self.axes = [(0, size, stride * lanes) for size, stride in zip(shape, strides, strict=True)]

    def matched(self, buffer: Buffer, corner: Sequence[int], shape: Sequence[int]) -> View:
        """A view of the region at `corner`. Any part of it outside this view is out of bounds."""
        extra = len(corner) - len(shape)
        offset = self.offset + sum(i * s for i, s in zip(corner, self.strides, strict=True))
        view = View(buffer, self.data, offset, shape, self.strides[extra:])
        view.source = self, corner
        inside = [(low - i, high - i) for (low, high, _), i in zip(self.axes, corner, strict=True)]
        view.axes = [
            (max(low, 0), min(high, size), stride)
            for (low, high), (_, size, stride) in zip(inside[extra:], view.axes, strict=True)
        ]
        if self.end <= 0 or not all(low <= 0 < high for low, high in inside[:extra]):
            view.end = 0
        return view

    def pointer(self, indices: Sequence[int]) -> Pointer:
        offset = self.offset + sum(i * s for i, s in zip(indices, self.strides, strict=True))
        return Pointer(self.data.memory, self.data.address + offset * self.buffer.dtype.bytes)

    def _bytes(self, position: int) -> range:
        size = self.buffer.dtype.scalar.bytes
        return range(self._first_byte + position * size, self._first_byte + (position + 1) * size)

    def stored_poison(self, position: int) -> Poison | None:
        """The poison that was copied into an uninitialized element, if any."""
        poison = self.data.memory.poison
        return next((poison[byte] for byte in self._bytes(position) if byte in poison), None)

    def write(self, position: int, value: Value, site: Site) -> None:
        marks = self.marks
        if type(value) is Poison:
            if marks is None:
                raise value.error(f"is stored to the parameter {self.data.memory.name}")
            marks[position] = 0
            self.data.memory.poison.update(dict.fromkeys(self._bytes(position), value))
        elif marks is not None:
            marks[position] = WRITTEN
            self.cells[position] = value
        else:
            try:
                self.cells[position] = value
            except (TypeError, ValueError):
                if self.data.memory.data.flags.writeable:
                    raise
                name = self.data.memory.name
                raise site.error(f"{site.actor} writes {name}, whose array is read-only") from None

    def out_of_bounds(self, site: Site, verb: str, indices: Sequence[int]) -> KernelError:
        cause = f"{site.actor} {verb} {_element(self.buffer, indices)}"
        view = self
        while all(0 <= i < size for i, size in zip(indices, view.shape, strict=True)):
            if view.source is None:
                memory = self.data.memory
                size = len(memory.data)
                return site.error(f"{cause}, out of bounds for the {size} bytes of {memory.name}")
            view, corner = view.source
            padded = [0] * (len(corner) - len(indices)) + list(indices)
            indices = [i + j for i, j in zip(padded, corner, strict=True)]
            cause += f", which is {_element(view.buffer, indices)}"
        return site.error(f"{cause}, out of bounds for its shape {tuple(view.shape)}")


def allocate(
    site: Site, buffer: Buffer, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> View:
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    size = (last + 1) * buffer.dtype.bytes if all(size > 0 for size in shape) else 0
    try:
        memory = Memory(buffer.name, np.zeros(size, np.uint8), np.zeros(size, np.uint8))
    except (MemoryError, ValueError):
        raise site.error(f"{site.actor} cannot allocate {size} bytes for {buffer.name}") from None
    return View(buffer, Pointer(memory, 0), offset, shape, strides)


def locator(slot: int, indices: Sequence[Closure], site: Site, verb: str) -> Closure:
    """The checked position of an element of the view in `slot`. The common ranks are unrolled."""

    def any_rank(frame: Frame) -> int:
        view = frame[slot]
        position: int = view.start
        for index, (low, high, stride) in zip(indices, view.axes, strict=True):
            i = index(frame)
            if not low <= i < high:
                break
            position += i * stride
        else:
            if 0 <= position < view.end:
                return position
        raise view.out_of_bounds(site, verb, [index(frame) for index in indices])

    def rank_one(frame: Frame) -> int:
        view, i = frame[slot], first(frame)
        ((low, high, stride),) = view.axes
        position: int = view.start + i * stride
        if low <= i < high and 0 <= position < view.end:
            return position
        raise view.out_of_bounds(site, verb, [i])

    def rank_two(frame: Frame) -> int:
        view, i, j = frame[slot], first(frame), last(frame)
        (top, bottom, row), (left, right, column) = view.axes
        position: int = view.start + i * row + j * column
        if top <= i < bottom and left <= j < right and 0 <= position < view.end:
            return position
        raise view.out_of_bounds(site, verb, [i, j])

    if len(indices) not in (1, 2):
        return any_rank
    first, last = indices[0], indices[-1]
    return rank_one if len(indices) == 1 else rank_two


def loader(slot: int, indices: Sequence[Closure], lane: int, site: Site) -> Closure:
    """A closure that loads one lane of an element."""
    locate = locator(slot, indices, site, "reads")

    def load(frame: Frame) -> Value:
        view, position = frame[slot], locate(frame) + lane
        marks = view.marks
        if marks is None or marks[position] == WRITTEN:
            return view.cells[position]
        poison = view.stored_poison(position)
        return poison or Poison(site, view.buffer, [index(frame) for index in indices])

    return load
