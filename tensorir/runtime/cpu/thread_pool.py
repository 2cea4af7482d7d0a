"""The number of threads, and the Python interface to the thread pool in native/pool.ll."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Mapping

from tensorir.errors import KernelError
from tensorir.target import system

MAX_THREADS = 1024  # the size of pool.ll's tables


def num_threads() -> int:
    """TENSORIR_NUM_THREADS, or the cores that this process may use."""
    text = os.environ.get("TENSORIR_NUM_THREADS", "").strip()
    if not text:
        return min(system.usable_cores(), MAX_THREADS)
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_THREADS:
        raise KernelError(
            f'TENSORIR_NUM_THREADS must be a number from 1 to {MAX_THREADS}, but is "{text}"',
            hint="Unset it to use every core.",
        )
    return int(text)


class ThreadPool:
    """The pool starts its threads lazily, at the first parallel loop."""

    def __init__(self, set_threads: int) -> None:
        """`set_threads` is the address of the pool's function of that name."""
        self._set_threads = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(set_threads)

    def configure(self) -> None:
        self._set_threads(num_threads())


def start_pool(addresses: Mapping[str, int]) -> ThreadPool:
    # A forked child has none of the threads, and may have the pool's locks held.
    reset = ctypes.PYFUNCTYPE(None)(addresses["tensorir_reset_pool"])
    reset()
    system.call_after_fork(reset)
    return ThreadPool(addresses["tensorir_set_threads"])
