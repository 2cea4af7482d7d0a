"""Timing a kernel on the same random arguments that `tune` uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorir.errors import ArgumentError
from tensorir.ir import PrimFunc
from tensorir.ir.arrays import Array
from tensorir.runtime import Kernel, Timing
from tensorir.testing import arguments
from tensorir.testing.arguments import Integers, Sizes


def arguments_with(
    func: PrimFunc, sizes: Sizes, arrays: Mapping[str, Array], integers: Integers
) -> list[Any]:
    """Random arguments, except for `arrays`, which are copied into the declared layout. An array
    that does not fit is passed unchanged, so that the kernel reports what is wrong with it."""
    try:
        values = arguments.random_arguments(func, sizes, integers)
    except (MemoryError, OverflowError, ValueError) as error:
        raise ArgumentError(f"the arrays of {func.name} are too large: {error}") from None
    for position, param in enumerate(func.params):
        if (array := arrays.get(param.name)) is not None:
            made = values[position]
            if made.shape == array.shape and np.can_cast(array.dtype, made.dtype, "equiv"):
                made[...] = array
            else:
                values[position] = array
    return values


def measure(
    kernel: Kernel, func: PrimFunc, sizes: Sizes, arrays: Mapping[str, Array], repeat: int
) -> Timing:
    sizes = arguments.with_defaults(func, sizes)

    def run(integers: Integers) -> Timing:
        return kernel.benchmark(*arguments_with(func, sizes, arrays, integers), repeat=repeat)

    return arguments.with_valid_indices(func, sizes, run)
