"""A quick test that some tensors have not changed.

A tensor's version counter misses writes through `.data`, numpy, DLPack and raw pointers, so it is
the memory that is watched.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tensorir.graph.frontends.torch.write_watch import Watch


class Snapshot:
    """Records the identity, the address and the contents of some arguments. `positions` has those
    whose writes can be seen. With `freezing`, that is all of them, and no write is looked for."""

    def __init__(self, args: Sequence[Any], positions: Iterable[int], freezing: bool) -> None:
        # A GPU writes to pinned memory unseen.
        spans = {n: _span(args[n]) for n in positions if freezing or not args[n].is_pinned()}
        self._watch = Watch(dict.fromkeys(spans, range(0)) if freezing else spans)
        if self._watch.obstacle:
            warnings.warn(
                "tensorir: the weights are not packed, because writes to them cannot be detected "
                f"here ({self._watch.obstacle}). If they never change, pass "
                'options={"freezing": True}.',
                stacklevel=2,
            )
        self.positions = self._watch.keys
        tensors = [args[n] for n in self.positions]
        self._references = [weakref.ref(x) for x in tensors]
        self._storages = [x.untyped_storage() for x in tensors]  # No other tensor gets an address.
        self._places = self._places_of(tensors)

    def matches(self, args: Sequence[Any]) -> bool:
        return self._holds_for([args[n] for n in self.positions])

    def is_outdated(self) -> bool:
        """Whether the recorded tensors themselves have changed, or are gone."""
        return not self._holds_for([reference() for reference in self._references])

    def changed(self, args: Sequence[Any]) -> set[int]:
        """The positions of the arguments that differ."""
        places = self._places_of([args[n] for n in self.positions])
        pairs = zip(
            self.positions, *(zip(*x, strict=True) for x in (places, self._places)), strict=True
        )
        moved = {n for n, now, recorded in pairs if now != recorded}
        return moved | self._watch.changed({*self.positions} - moved)

    def _holds_for(self, tensors: Sequence[Any]) -> bool:
        if [*map(id, tensors)] != self._places[0] or self._places_of(tensors) != self._places:
            return False
        return not self._watch.changed(self.positions)

    def _places_of(self, tensors: Sequence[Any]) -> list[list[int]]:
        addresses = map(torch.Tensor.const_data_ptr, tensors)
        return [
            [*map(id, tensors)],
            [*addresses],
            [*map(torch.UntypedStorage.nbytes, self._storages)],
        ]


def _span(tensor: Any) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.const_data_ptr()
    return range(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)
