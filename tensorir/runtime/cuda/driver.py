"""What the two drivers have in common, and the choice between them."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol, TypeAlias

import numpy as np

from tensorir.errors import BuildError, KernelError, TensorIRError
from tensorir.runtime.cuda.binary import Binary
from tensorir.runtime.cuda.libcuda import EMULATE
from tensorir.runtime.gpu.device import Bytes

Handle: TypeAlias = Any  # a driver's own module, function or stream
Extents: TypeAlias = tuple[int, int, int]

# NVRTC is first, as it compiles ten times as fast and launches on any library's stream.
_DRIVERS = "nvrtc", "pycuda"
_VARIABLE = "TENSORIR_CUDA_DRIVER"


class Context(Protocol):
    """A device's primary context, which other libraries share. Its methods need it pushed."""

    def push(self) -> None: ...

    def pop(self) -> None: ...

    def load(self, image: bytes) -> Handle:
        """A module, from a cubin or from PTX that ends with a zero."""

    def unload(self, module: Handle) -> None: ...

    def function(self, module: Handle, name: str) -> Handle: ...

    def allow_shared(self, function: Handle, dynamic_bytes: int) -> None: ...

    def stream(self, wanted: int) -> tuple[Handle, int]:
        """That stream or, if the driver cannot use it, one to stand in for it; and its number."""

    def allocate(self, size: int) -> int: ...

    def free(self, address: int) -> None: ...

    def upload(self, target: int, data: Bytes, stream: Handle) -> None: ...

    def download(self, data: Bytes, source: int, stream: Handle) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: Handle) -> None: ...

    def launch(
        self,
        function: Handle,
        grid: Extents,
        block: Extents,
        shared_bytes: int,
        args: Sequence[int | np.generic],
        stream: Handle,
    ) -> None:
        """An `int` is an address."""


class Driver(Hashable, Protocol):
    """A module of this package. Importing it fails if its packages are missing."""

    def obstacle(self) -> str:
        """Why it cannot compile, or ""."""

    def compile_source(self, source: str, arch: str) -> Binary: ...

    def primary_context(self, ordinal: int) -> Context: ...


def chosen_driver(*, to_run: bool) -> Driver:
    choice = os.environ.get(_VARIABLE, "")
    error: type[TensorIRError] = KernelError if to_run else BuildError
    if choice and choice not in _DRIVERS:
        raise error(f'{_VARIABLE} must be "pycuda" or "nvrtc", but is "{choice}"')
    obstacles = []
    for name in [choice] if choice else _DRIVERS:
        if not isinstance(driver := _load(name), str):
            return driver
        obstacles.append(f"  {name}: {driver}")
    raise error(
        f"the CUDA driver that {_VARIABLE} names cannot be used"
        if choice
        else "CUDA needs NVRTC or pycuda, and neither can be used",
        place="\n".join(obstacles),
        hint=f'Install tensorir\'s "nvrtc" extra, or its "cuda" extra and a toolkit. {EMULATE}',
    )


@cache
def _load(name: str) -> Driver | str:
    """The driver, or why it cannot be used."""
    try:
        driver: Driver = import_module(f"{__package__}.with_{name}")
    except ImportError as error:
        return str(error)
    return driver.obstacle() or driver
