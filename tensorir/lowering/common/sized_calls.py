"""Lower functions that pass each other buffers of symbolic size."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from tensorir.ir import IRModule, PrimFunc
from tensorir.ir.call_sizes import with_size_parameters
from tensorir.target import Target


class Pipeline(Protocol):
    def __call__(
        self, func: PrimFunc, module: IRModule, target: Target, check_bounds: bool
    ) -> Iterator[tuple[str, PrimFunc]]: ...


def passing_sizes(pipeline: Pipeline) -> Pipeline:
    """Run the passes with a callee's sizes as its parameters, so that they can check and analyse
    each call. The results keep the original signature, since Python may call them too."""

    @functools.wraps(pipeline)
    def stages(
        func: PrimFunc, module: IRModule, target: Target, check_bounds: bool
    ) -> Iterator[tuple[str, PrimFunc]]:
        explicit, count = with_size_parameters(module), len(func.params)
        start = func if explicit is module else explicit[func.name]
        for name, result in pipeline(start, explicit, target, check_bounds):
            yield name, result if start is func else replace(result, params=result.params[:count])

    return stages
