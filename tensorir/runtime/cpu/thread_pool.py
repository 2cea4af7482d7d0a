"""How many threads to use, and Python's side of the pool in native/pool.ll."""

from __future__ import annotations

import ctypes
import math
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from tensorir.errors import KernelError

MAX_THREADS = 1024  # pool.ll has this many shares


def num_threads() -> int:
    """TENSORIR_NUM_THREADS, or the cores that this process may use."""
    text = os.environ.get("TENSORIR_NUM_THREADS", "").strip()
    if not text:
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
        return min(cores, cpu_quota(Path("/")))
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_THREADS:
        raise KernelError(
            f'TENSORIR_NUM_THREADS must be a number from 1 to {MAX_THREADS}, but is "{text}"',
            hint="Unset it to use every core.",
        )
    return int(text)


@cache
def cpu_quota(root: Path) -> int:
    """The cores' worth of time that the process's control groups allow, rounded up."""
    quota = MAX_THREADS
    for folder in _control_groups(root):
        newer = _read(folder / "cpu.max")
        older = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        if limit := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", newer or older):
            quota = min(quota, math.ceil(int(limit[1]) / int(limit[2])))
    return quota


def _control_groups(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            own = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


class ThreadPool:
    """The pool starts its threads by itself, when a parallel loop first needs them."""

    def __init__(self, set_threads: int) -> None:
        """From the address of that function of the pool."""
        self._set_threads = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(set_threads)

    def configure(self) -> None:
        self._set_threads(num_threads())


def start_pool(addresses: Mapping[str, int]) -> ThreadPool:
    # A forked child has none of the threads, and may have the pool's locks held.
    reset = ctypes.PYFUNCTYPE(None)(addresses["tensorir_reset_pool"])
    reset()
    os.register_at_fork(after_in_child=reset)
    return ThreadPool(addresses["tensorir_set_threads"])
