"""Comparing two programs by running them on the same random arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorir import arith
from tensorir.errors import ArgumentError, KernelError
from tensorir.interpreter.scalars import numpy_type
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
from tensorir.ir.traverse import variables

Runner = Callable[..., object]
_SIZES = (5, 3, 8, 1, 13)  # What symbolic sizes take, in turn.
_MARGIN = 4
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


def first_difference(
    signature: PrimFunc,
    expected: Runner,
    actual: Runner,
    trials: int,
    seed: int = 0,
    sizes: Mapping[str, int] | None = None,
) -> str:
    """The first element in which two runs end up different, described; or ""."""
    rng = np.random.default_rng(seed)
    for trial in range(trials):
        arguments = random_arguments(signature, rng, trial, sizes or {})
        results = [[a.copy() if isinstance(a, np.ndarray) else a for a in arguments] for _ in "ab"]
        expected(*results[0])
        try:
            actual(*results[1])
        except (KernelError, ArgumentError) as error:
            return f"it fails: {error.cause}"
        for param, want, got in zip(signature.params, *results, strict=True):
            if (
                isinstance(param, Buffer)
                and (cell := _differing_cell(param.dtype, want, got)) is not None
            ):
                return f"{param.name}{list(cell)} is {got[cell]}, and should be {want[cell]}"
    return ""


def random_arguments(
    func: PrimFunc, rng: np.random.Generator, trial: int, sizes: Mapping[str, int]
) -> list[Any]:
    """Floats are in [-1, 1]; 8-bit integers span their range, and wider ones are small."""
    symbols = variables(*(size for buffer in func.buffers for size in buffer.shape))
    chosen = {
        var: sizes.get(var.name, _SIZES[(trial + n) % len(_SIZES)]) for n, var in enumerate(symbols)
    }
    facts = arith.Facts(values={var: arith.Poly.of(value) for var, value in chosen.items()})

    def argument(param: Buffer | Var) -> Any:
        if isinstance(param, Var):
            return chosen.get(param, sizes.get(param.name, _random(param.dtype, (), rng).item()))
        shape = [max(arith.index_poly(size, facts).const, 0) for size in param.shape]
        return _random(param.dtype, (*shape, *[param.dtype.lanes] * (param.dtype.lanes > 1)), rng)

    return [*map(argument, func.params)]


def _random(dtype: DType, shape: tuple[int, ...], rng: np.random.Generator) -> NDArray[Any]:
    if dtype.is_float:
        return np.asarray(rng.uniform(-1, 1, shape)).astype(numpy_type(dtype))
    if dtype.kind == "handle":
        raise ArgumentError("a parameter is a bare pointer, for which there is no random value")
    least, greatest = dtype.limits
    low, high = (least, greatest) if dtype.bits <= 8 else (max(least, -20), 20)
    return np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(numpy_type(dtype))


def _differing_cell(dtype: DType, want: NDArray[Any], got: NDArray[Any]) -> tuple[int, ...] | None:
    if dtype.is_float:
        want, got = want.astype(np.float64), got.astype(np.float64)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        tolerance = _TOLERANCES[dtype.scalar]
        differs = ~np.isclose(
            got, want, rtol=tolerance, atol=tolerance * min(scale, 1), equal_nan=True
        )
    else:
        differs = want != got
    return tuple(map(int, np.argwhere(differs)[0])) if differs.any() else None


def embedded(desc: PrimFunc, impl: PrimFunc) -> tuple[PrimFunc, PrimFunc]:
    """Both functions on operands that are parts of larger arrays, as a tile's are: at an offset,
    and with gaps between the rows wherever a stride is symbolic."""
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
