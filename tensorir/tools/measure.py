"""Timing a kernel on made-up arguments: those that `tune` measures on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorir.auto.tuning.arguments import (
    Array,
    fix_unknowns,
    integer_bounds,
    make_arguments,
    unknowns,
)
from tensorir.errors import ArgumentError, KernelError
from tensorir.ir import PrimFunc
from tensorir.runtime import Kernel, Timing


def with_defaults(func: PrimFunc, sizes: Mapping[str, float]) -> dict[str, float]:
    """A value for each symbolic size and scalar parameter."""
    return dict(zip(unknowns(func), fix_unknowns(func, sizes), strict=True))


def arguments_with(
    func: PrimFunc,
    sizes: Mapping[str, float],
    arrays: Mapping[str, Array],
    bound: int | None = None,
) -> list[Any]:
    """Random arguments, apart from `arrays`, which are copied into the declared layout.

    One that does not fit is passed as it is, for the kernel to say what is wrong with it.
    """
    try:
        arguments = make_arguments(func, with_defaults(func, sizes), bound)
    except (MemoryError, OverflowError, ValueError) as error:
        raise ArgumentError(f"the arrays of {func.name} are too large: {error}") from None
    for position, param in enumerate(func.params):
        if (array := arrays.get(param.name)) is not None:
            made = arguments[position]
            if made.shape == array.shape and np.can_cast(array.dtype, made.dtype, "equiv"):
                made[...] = array
            else:
                arguments[position] = array
    return arguments


def measure(
    kernel: Kernel,
    func: PrimFunc,
    sizes: Mapping[str, float],
    arrays: Mapping[str, Array],
    repeat: int,
) -> Timing:
    """Random integers may be indices, so smaller ones are tried if the kernel refuses them."""
    *others, safest = integer_bounds(func, with_defaults(func, sizes))
    for bound in others:
        try:
            return kernel.benchmark(*arguments_with(func, sizes, arrays, bound), repeat=repeat)
        except KernelError:
            continue
    return kernel.benchmark(*arguments_with(func, sizes, arrays, safest), repeat=repeat)
