"""Arrays between inaccessible pages, so that an access outside one is a segmentation fault."""

import ctypes
import mmap
import os

import numpy as np

_GUARD_BYTES = 1 << 20  # wide enough that a wrong row or stride does not jump over it
_PROT_NONE = 0

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(array, at="end"):
    """A writable copy of `array`, with the same strides, between inaccessible pages.

    Protection is by whole pages, so only one side of the copy can touch its guard: the highest
    address for `at="end"`, the lowest for `at="start"`. Run a kernel with each. A fault ends the
    process, so run it in a child if the caller must survive. The memory is freed with the array.
    """
    if at not in ("end", "start"):
        raise ValueError(f'at must be "end" or "start", not {at!r}')
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    below = -sum(reach for reach in reaches if reach < 0) if array.size else 0
    span = sum(map(abs, reaches)) + array.itemsize if array.size else 0
    usable = -(-span // mmap.PAGESIZE) * mmap.PAGESIZE

    memory = mmap.mmap(-1, usable + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE)
    base = np.frombuffer(memory, "uint8").ctypes.data
    for guard in base, base + _GUARD_BYTES + usable:
        if _mprotect(guard, _GUARD_BYTES, _PROT_NONE):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    offset = _GUARD_BYTES + (usable - span if at == "end" else 0) + below
    copy = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
    ctypes.memmove(copy.ctypes.data - below, array.ctypes.data - below, span)
    return copy
