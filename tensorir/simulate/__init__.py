"""Running GPU and accelerator programs on the host."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any


def open_emulator(source: str, kernels: Sequence[str]) -> Any:
    """A CUDA emulator. Its package is imported on first use, since few builds are emulated."""
    return import_module("tensorir.simulate.cuda").Emulator(source, kernels)
