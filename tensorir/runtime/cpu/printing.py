"""Sends what kernels print to `sys.stdout`, so that it stays in order with Python's own output, and
shows in a notebook."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

SET_WRITER = "tensorir_print_to"  # in native/print.ll

_Writer = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32)


def _write(text: int, length: int) -> None:
    print(ctypes.string_at(text, length).decode(errors="replace"), end="", flush=True)


_WRITER = _Writer(_write)  # Native code keeps its address, so it must never be freed.


def print_through_python(addresses: Mapping[str, int]) -> None:
    """Redirect a library's output, if it has any."""
    if address := addresses.get(SET_WRITER):
        ctypes.PYFUNCTYPE(None, _Writer)(address)(_WRITER)
