"""One checked call, carried out on a device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from tensorir.artifact.device_program import STATUS_WORDS, BoundsCheck, Check
from tensorir.ir import Var
from tensorir.ir.arrays import Array, Layout
from tensorir.runtime.cpu.abi import Failure
from tensorir.runtime.gpu.device import AddressedDevice, Bytes, Device, Memory
from tensorir.runtime.gpu.host import Allocation, Start
from tensorir.runtime.gpu.plans import Call, Seat

_ALIGNMENT = 256  # of what a device allocates


class Execution:
    """Entering it puts the arrays in their places. Leaving it without an error raises a kernel's
    failed check, or else brings the outputs back."""

    def __init__(self, device: Device, call: Call, name: str, checks: Sequence[Check]) -> None:
        self._device, self._call, self._name, self._checks = device, call, name, checks
        self._values: dict[Var, Memory | np.generic] = {**call.scalars}
        self._held: dict[Var | None, Memory] = {}  # by `data`, and the status under None
        self._returns: list[Callable[[], None]] = []

    def __enter__(self) -> Execution:
        try:
            for seat in self._call.plan.seats:
                self._values[seat.buffer.data] = self._place(seat)
        except BaseException:
            self._free_all()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind is None:
                self.raise_failure()
                for bring_back in self._returns:
                    bring_back()
        finally:
            self._free_all()

    def run(self) -> None:
        device, values = self._device, self._values
        for step in self._call.plan.steps():
            if isinstance(step, Start):
                launch, grid, shared_bytes, scalars = step
                values.update(scalars)
                args = [values[arg] for arg in launch.args]
                if launch.reports:
                    args.append(self._status())
                device.launch(launch, grid, shared_bytes, args)
            elif isinstance(step, Allocation):
                values[step.data] = self._allocate(*step)
            else:
                device.free(self._held.pop(step.data))

    def raise_failure(self) -> None:
        """If a kernel could have failed a check, wait for it and see."""
        if None not in self._held:
            return
        status = np.zeros(STATUS_WORDS, np.int64)
        self._device.download(status.view(np.uint8), self._held[None])
        number, *details = status.tolist()
        if number:
            check = self._checks[number - 1]
            failure = Failure.BOUNDS if isinstance(check, BoundsCheck) else Failure.ASSERTION
            raise failure.error(self._name, str(check), *details)

    def _status(self) -> Memory:
        if None not in self._held:
            zeros = np.zeros(8 * STATUS_WORDS, np.uint8)
            self._device.upload(self._allocate(None, zeros.size, "status"), zeros)
        return self._held[None]

    def _allocate(self, key: Var | None, size: int, name: str) -> Memory:
        memory = self._held[key] = self._device.allocate(size, name)
        return memory

    def _free_all(self) -> None:
        while self._held:
            self._device.free(self._held.popitem()[1])

    def _place(self, seat: Seat) -> Memory:
        """The array's `data`. An output's copy is filled too, as a kernel may write only a part."""
        start, _, on_host = self._call.operands[seat.position]
        if not seat.layout.size:
            return 0 if on_host is None else self._allocate(seat.buffer.data, 0, seat.buffer.name)
        if on_host is not None:
            return self._upload(seat, on_host)
        if (start - seat.offset) % seat.alignment or seat.position in self._call.aliased:
            return self._duplicate(seat, start)
        return start - seat.offset

    def _upload(self, seat: Seat, array: Array) -> Memory:
        size = seat.offset + seat.layout.span[1]
        memory = self._allocate(seat.buffer.data, size, seat.buffer.name)
        data: Bytes
        if is_direct := array.flags.c_contiguous and not seat.offset:
            data = array.reshape(-1).view(np.uint8)
        else:
            # The gaps between the elements may be another array's, so they are never touched.
            data, strides = np.zeros(size, np.uint8), seat.layout.strides
            elements: Array = np.ndarray(array.shape, array.dtype, data, seat.offset, strides)
            elements[...] = array
        self._device.upload(memory, data)

        def download() -> None:
            self._device.download(data, memory)
            if not is_direct:
                array[...] = elements

        if seat.is_output:
            self._returns.append(download)
        return memory

    def _duplicate(self, seat: Seat, original: int) -> int:
        """An aligned copy of an array that is on the device already."""
        device, (begin, end) = cast(AddressedDevice, self._device), seat.layout.span
        lead = -(min(seat.offset + begin, 0) // _ALIGNMENT) * _ALIGNMENT  # for negative strides
        size = lead + seat.offset + end
        data: int = self._allocate(seat.buffer.data, size, seat.buffer.name) + lead
        copy = data + seat.offset
        device.copy(copy + begin, original + begin, end - begin)

        def copy_back() -> None:
            for start, length in _runs(seat.layout):
                device.copy(original + start, copy + start, length)

        if seat.is_output:
            self._returns.append(copy_back)
        return data


def _runs(layout: Layout) -> Iterator[tuple[int, int]]:
    """The start and the length of each stretch of bytes that an output's elements fill."""
    length, outer = layout.dtype.itemsize, []
    for stride, extent in sorted(zip(map(abs, layout.strides), layout.shape, strict=True)):
        if stride == length:
            length *= extent
        elif extent > 1:
            outer.append(range(0, stride * extent, stride))
    return ((layout.span[0] + sum(steps), length) for steps in itertools.product(*outer))
