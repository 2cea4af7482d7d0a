"""Comparing the results of two programs that run on the same random arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import numpy as np

from tensorir.errors import ArgumentError, KernelError
from tensorir.ir import (
    Block,
    Buffer,
    BufferRegion,
    DType,
    IntImm,
    MatchBuffer,
    PrimFunc,
    Range,
    Var,
    build,
)
from tensorir.ir.arrays import Array
from tensorir.testing.arguments import Integers, Sizes, random_arguments, shape_variables

Runner = Callable[..., object]
_SIZES = (5, 3, 8, 1, 13)  # Symbolic sizes take these in turn.
_MARGIN = 4
_ELEMENTWISE = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
# At realistic sizes, the serial sum of the unscheduled program has the larger rounding error.
_NORMWISE = {"float64": 1e-8, "float32": 1e-3, "float16": 1e-1, "bfloat16": 3e-1}
_ROUNDED_SHARE = 1e-3


class Expectation:
    """The correct value of an array or a result, with a tolerance for rounding.

    With `normwise`, the tolerance is relative to the largest element. With `is_rounded`, integers
    may have been computed from floats, and one in a thousand may differ.
    """

    def __init__(
        self, name: str, dtype: DType, want: Array, normwise: bool = False, is_rounded: bool = False
    ) -> None:
        self._name, self._is_float = name, dtype.is_float
        self._want = _widened(want, dtype.is_float)
        self._allowed = int(want.size * _ROUNDED_SHARE) * (is_rounded and not dtype.is_float)
        if dtype.is_float:
            size = np.where(np.isfinite(self._want), np.abs(self._want), 0)
            scale = float(size.max(initial=0))
            two_steps = 2.0 ** (1 - dtype.float_format.fraction_bits)  # for an 8-bit float
            tolerance = (_NORMWISE if normwise else _ELEMENTWISE).get(dtype.scalar, two_steps)
            self._tolerance = tolerance * (scale if normwise else size + min(scale, 1))

    def difference(self, got: Array) -> str:
        """A description of the first wrong element, or ""."""
        want, got = self._want, _widened(got, self._is_float)
        with np.errstate(invalid="ignore", over="ignore"):
            is_right = np.abs(got - want) <= self._tolerance if self._is_float else got == want
        if self._is_float and not is_right.all():
            is_right = is_right | (got == want) | (np.isnan(got) & np.isnan(want))
        if want.size - np.count_nonzero(is_right) <= self._allowed:
            return ""
        cell = tuple(map(int, np.argwhere(~is_right)[0]))
        return f"{self._name}{list(cell) or ''} is {got[cell]}, and should be {want[cell]}"


def _widened(array: Array, is_float: bool) -> Array:
    return array.astype(np.float32) if is_float and array.itemsize < 4 else array


def first_difference(
    func: PrimFunc,
    expected: Runner,
    actual: Runner,
    trials: int,
    seed: int = 0,
    sizes: Sizes | None = None,
) -> str:
    """Run both on arguments for `func`, and describe the first element that differs; or ""."""
    rng = np.random.default_rng(seed)
    for trial in range(trials):
        numbered = enumerate(shape_variables(func), trial)
        chosen = {**{var.name: _SIZES[n % len(_SIZES)] for n, var in numbered}, **(sizes or {})}
        wanted = random_arguments(func, chosen, Integers(), deepcopy(rng))
        results = random_arguments(func, chosen, Integers(), rng)
        expected(*wanted)
        try:
            actual(*results)
        except (KernelError, ArgumentError) as error:
            return f"it fails: {error.cause}"
        for param, want, got in zip(func.params, wanted, results, strict=True):
            if isinstance(param, Buffer) and (
                difference := Expectation(param.name, param.dtype, want).difference(got)
            ):
                return difference
    return ""


def embedded(desc: PrimFunc, impl: PrimFunc) -> tuple[PrimFunc, PrimFunc]:
    """Both functions, with their operands embedded in larger arrays as tiles are: at an offset, and
    with gaps between the rows wherever a stride is symbolic."""
    margins: list[list[int] | None] = []
    for theirs, own in zip(desc.buffers, impl.buffers, strict=True):
        strides = [*theirs.strides[:-1], *own.strides[:-1]]
        units = [*theirs.strides[-1:], *own.strides[-1:]]
        is_free = all(isinstance(stride, Var) for stride in strides) and bool(own.shape)
        if not is_free or not all(isinstance(s, Var) or build.equals(s, 1) for s in units):
            margins.append(None)
            continue
        ahead = math.lcm(_MARGIN, theirs.offset_factor or 1, own.offset_factor or 1)
        margins.append([ahead, *[ahead * bool(own.strides)] * (len(own.shape) - 1)])

    def around(func: PrimFunc) -> PrimFunc:
        views = {}
        for buffer, margin in zip(func.buffers, margins, strict=True):
            if margin is not None:
                starts = [
                    IntImm(n, size.dtype) for n, size in zip(margin, buffer.shape, strict=True)
                ]
                shape = [start + size for start, size in zip(starts, buffer.shape, strict=True)]
                whole = build.new_buffer(buffer.name, buffer.dtype, shape, buffer.scope)
                region = BufferRegion(whole, tuple(map(Range, starts, buffer.shape)))
                views[buffer] = MatchBuffer(buffer, region)
        params = tuple(views[p].source.buffer if p in views else p for p in func.params)
        regions = tuple(view.source for view in views.values())
        tile = Block("tile", (), func.body, reads=regions, writes=regions)
        return replace(func, params=params, body=(replace(tile, match_buffers=(*views.values(),)),))

    return around(desc), around(impl)
