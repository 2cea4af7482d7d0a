"""Memory for a model's outputs, which is used again once the caller has dropped them.

malloc gives large blocks back to the system, so new arrays would cost a page fault for every 4 kB
of every call.
"""

from __future__ import annotations

import math
from collections import deque
from typing import Any

import numpy as np

from tensorir.ir.arrays import Array, address

_FEWEST, _MOST = 1 << 16, 1 << 25  # bytes; malloc keeps smaller blocks, and larger ones are freed


class OutputMemory:
    """Allocates one output of a model, and keeps the last block that came back."""

    def __init__(self) -> None:
        self._spare: deque[Array] = deque(maxlen=1)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not _FEWEST <= size <= _MOST:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, np.asarray(_Loan(self._block(size), self._spare)))

    def _block(self, size: int) -> Array:
        try:
            if size <= (block := self._spare.pop()).size <= 2 * size:
                return block
        except IndexError:
            pass
        return np.empty(size + size // 4, np.uint8)  # with room for an output that grows


class _Loan:
    """The base of an output and of all its views. It returns the block when the last has gone."""

    def __init__(self, block: Array, spare: deque[Array]) -> None:
        self._block, self._spare = block, spare
        data = address(block), False
        self.__array_interface__ = {"shape": block.shape, "typestr": "|u1", "data": data}

    def __del__(self) -> None:
        self._spare.append(self._block)
