"""Checking a GPU call's arguments, and caching everything that depends only on their layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from tensorir.artifact.device_program import HostFunction
from tensorir.errors import ArgumentError
from tensorir.ir import Buffer, Var
from tensorir.ir.arrays import Layout, layout
from tensorir.runtime.call.overlap import aliased_inputs, require_aligned
from tensorir.runtime.call.signature import Signature, as_scalar, data_offset, mismatch
from tensorir.runtime.gpu.host_program import HostProgram, Step, packed
from tensorir.runtime.gpu.operands import Operand
from tensorir.target.gpu import Gpu

_MAX_PLANS = 1024
_MAX_STEPS = 256  # Longer lists of steps are recomputed at each call, to keep plans small.


class ArrayPlan(NamedTuple):
    """Where the kernels expect one array to be, and how it is laid out."""

    position: int
    buffer: Buffer
    layout: Layout
    offset: int  # the bytes from `data` to the first element
    alignment: int  # of `data`
    is_output: bool


@dataclass(frozen=True, slots=True)
class Plan:
    arrays: tuple[ArrayPlan, ...]
    steps: Callable[[], Iterable[Step]]


class Call(NamedTuple):
    """Arguments that have passed their checks."""

    plan: Plan
    operands: Mapping[int, Operand]
    scalars: Mapping[Var, np.generic]
    aliased: Sequence[int]  # the inputs that are outputs too


class Planner:
    def __init__(self, host: HostFunction, gpu: Gpu, may_alias: Callable[[int, int], bool]) -> None:
        self.signature = Signature(host.func, host.written)
        params = dict(enumerate(host.func.params))
        self.buffers = {i: param for i, param in params.items() if isinstance(param, Buffer)}
        self._scalars = {i: param for i, param in params.items() if isinstance(param, Var)}
        self._program = HostProgram(host, gpu)
        # A scalar that only the kernels read is not in the key, so changing it reuses the plan.
        deciding = self._program.reads | self.signature.layout_variables
        self._deciding = [param for param in self._scalars.values() if param in deciding]
        self._alignments = host.alignments
        self._may_alias = cache(may_alias)
        self._plans: dict[tuple[object, ...], Plan] = {}

    def check(self, args: Sequence[object], operands: Mapping[int, Operand]) -> Call:
        numbers = {param: as_scalar(param, args[i]) for i, param in self._scalars.items()}
        scalars = {param: packed(number, param.dtype) for param, number in numbers.items()}
        key = (
            *[(operand.layout, operand.on_host is None) for operand in operands.values()],
            *[scalars[param].tobytes() for param in self._deciding],
        )
        if (plan := self._plans.get(key)) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(operands, numbers)
        places = {}
        for i, (start, described, on_host) in operands.items():
            places[i] = start, described
            if on_host is None:
                require_aligned(self.buffers[i], start, described)
        aliased = aliased_inputs(self.signature, places, self._may_alias)
        return Call(plan, operands, scalars, aliased)

    def _plan(self, operands: Mapping[int, Operand], numbers: Mapping[Var, int | float]) -> Plan:
        def fit() -> dict[Var, int]:
            scalars = {i: numbers[param] for i, param in self._scalars.items()}
            return self.signature.check_layouts({**scalars, **layouts})

        def reaches_below_data(i: int) -> bool:
            lowest = data_offset(self.buffers[i], sizes) + layouts[i].span[0]
            return operands[i].on_host is not None and lowest < 0

        layouts = {i: operand.layout for i, operand in operands.items()}
        sizes = fit()
        if backward := list(filter(reaches_below_data, operands)):
            # The device copy starts at `data`, so its strides must be positive.
            layouts |= {i: _forward(layouts[i]) for i in backward}
            with suppress(ArgumentError):
                sizes, backward = fit(), []
            if stuck := backward or list(filter(reaches_below_data, operands)):
                raise mismatch(
                    self.buffers[stuck[0]],
                    "an array that can be copied to the device",
                    "one whose declared strides or offset reach below its buffer's data",
                    hint="Declare the strides as variables, or an elem_offset that covers them.",
                )
        arrays = tuple(self._array_plan(i, layouts[i], sizes) for i in operands)
        steps = partial(self._program.steps, {**sizes, **numbers})
        known = tuple(islice(steps(), _MAX_STEPS + 1))
        return Plan(arrays, steps if len(known) > _MAX_STEPS else lambda: known)

    def _array_plan(self, position: int, described: Layout, sizes: Mapping[Var, int]) -> ArrayPlan:
        buffer = self.buffers[position]
        alignment = max(self._alignments.get(buffer.data, 1), described.dtype.itemsize)
        offset, is_output = data_offset(buffer, sizes), position in self.signature.written
        return ArrayPlan(position, buffer, described, offset, alignment, is_output)


def _forward(old: Layout) -> Layout:
    return layout(old.dtype, old.shape, tuple(map(abs, old.strides)), old.is_writable)
