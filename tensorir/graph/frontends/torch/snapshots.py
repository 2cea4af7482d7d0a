"""A quick test that some tensors have not changed."""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorir.ir.arrays import Array

_SAMPLES = 8  # for each tensor; most are cache misses
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly over rows and over columns.

_version = operator.attrgetter("_version")


class Snapshot:
    """Records the identity, the address and the version of some arguments. A write through `.data`
    or `.numpy()` changes none of these, so it records a few elements too."""

    def __init__(self, args: Sequence[Any], positions: Sequence[int]) -> None:
        self._positions = positions
        tensors = [args[n] for n in positions]
        self._references = [weakref.ref(x) for x in tensors]
        self._storages = [x.untyped_storage() for x in tensors]  # No other tensor gets an address.
        self._marks = _marks(tensors)
        samples = [_sampled_words(x) for x in tensors]
        self._owners = np.repeat(positions, [len(x) for x in samples])
        words = np.concatenate([np.zeros(0, np.int64), *samples])
        first, last = (int(words.min()), int(words.max())) if len(words) else (1, 0)
        # One array spans all the tensors, so that one call reads all the samples.
        span = (ctypes.c_uint64 * (last - first + 1)).from_address(first * 8)
        self._memory, self._places = np.frombuffer(memoryview(span), np.uint64), words - first
        self._samples = self._memory.take(self._places)

    def matches(self, args: Sequence[Any]) -> bool:
        return self._holds_for([args[n] for n in self._positions])

    def is_outdated(self) -> bool:
        """Whether the recorded tensors themselves have changed, or are gone."""
        return not self._holds_for([reference() for reference in self._references])

    def _holds_for(self, tensors: Sequence[Any]) -> bool:
        return (
            [*map(id, tensors)] == self._marks[0]
            and _marks(tensors) == self._marks
            and self._memory.take(self._places).tobytes() == self._samples.tobytes()
        )

    def changed(self, args: Sequence[Any]) -> set[int]:
        """The positions of the arguments that differ."""
        found = set()
        for n, mark in zip(self._positions, zip(*self._marks, strict=True), strict=True):
            if id(args[n]) != mark[0] or _marks([args[n]]) != [[x] for x in mark]:
                found.add(n)
            else:  # The address is the same, so the memory can be read.
                own = self._owners == n
                if not np.array_equal(self._memory[self._places[own]], self._samples[own]):
                    found.add(n)
        return found


def _marks(tensors: Sequence[Any]) -> list[list[int]]:
    return [[*map(mark, tensors)] for mark in (id, torch.Tensor.data_ptr, _version)]


def _sampled_words(tensor: Any) -> Array:
    """The addresses of some elements, in words of 8 bytes. An aligned word is within one page."""
    count = tensor.numel()
    spread = (np.arange(_SAMPLES - 1) * _GOLDEN_RATIO % 1 * count).astype(np.int64)
    chosen = np.arange(count) if count <= 4 * _SAMPLES else np.append(spread, count - 1)
    offsets = np.zeros_like(chosen)
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        chosen, index = np.divmod(chosen, max(size, 1))
        offsets += index * stride
    return np.unique((tensor.data_ptr() + offsets * tensor.element_size()) // 8)
