"""A pool of device memory, kept between calls because allocating and freeing stall the device."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from ctypes import c_size_t, c_uint64

from tensorir.errors import KernelError
from tensorir.runtime.cuda.libcuda import OUT_OF_MEMORY, CudaError, call, handle, wait_for_all

_MAX_IDLE_BYTES = 1 << 30


class MemoryPool:
    """A block is returned while kernels that use it are still queued. So it is reused only on the
    same queue, where its next use runs after them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: defaultdict[tuple[Hashable, int], list[int]] = defaultdict(list)
        self._idle_bytes = 0
        self._sizes: dict[int, int] = {}
        self._abandoned: list[tuple[Hashable, int]] = []

    def take(self, queue: Hashable, size: int, name: str) -> int:
        rounded = _rounded(size)
        with self._lock:
            while self._abandoned:
                self._give(*self._abandoned.pop())
            if blocks := self._idle.get((queue, rounded)):
                self._idle_bytes -= rounded
                return blocks.pop()
            # Trimming only on a miss lets a loop of identical calls keep all its blocks.
            if self._idle_bytes > _MAX_IDLE_BYTES:
                self._trim()
            if (block := self._allocate(rounded)) is None:
                self._trim()
                block, rounded = self._allocate(max(size, 1)), max(size, 1)
            if block is None:
                raise KernelError(
                    f'the GPU could not allocate {size:,} bytes for "{name}": '
                    "CUDA_ERROR_OUT_OF_MEMORY"
                )
            self._sizes[block] = rounded
            return block

    def give(self, queue: Hashable, block: int) -> None:
        with self._lock:
            self._give(queue, block)

    def give_later(self, queue: Hashable, blocks: Iterable[int]) -> None:
        """For a finalizer, which may run while its thread holds the lock."""
        self._abandoned.extend([(queue, block) for block in blocks])

    def _give(self, queue: Hashable, block: int) -> None:
        size = self._sizes[block]
        self._idle[queue, size].append(block)
        self._idle_bytes += size

    def _allocate(self, size: int) -> int | None:
        try:
            return handle("cuMemAlloc_v2", c_size_t(size)).value
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return None

    def _trim(self) -> None:
        wait_for_all()
        idle, self._idle, self._idle_bytes = self._idle, defaultdict(list), 0
        for blocks in idle.values():
            for block in blocks:
                del self._sizes[block]
                call("cuMemFree_v2", c_uint64(block))


def _rounded(size: int) -> int:
    """Round up by at most an eighth, so that similar sizes share blocks."""
    step = max(512, 1 << max(size.bit_length() - 4, 0))
    return -(-max(size, 1) // step) * step
