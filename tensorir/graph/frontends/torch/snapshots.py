"""A quick test that some tensors have not changed.

A tensor's version counter misses writes through `.data`, numpy, DLPack and raw pointers, so it is
the memory that is watched. Only the memory of a call's own arguments is read, since another thread
may free any other.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from tensorir.graph.frontends.torch.write_watch import Watch


class Snapshot:
    """Records the addresses and the contents of some arguments, without keeping them alive.
    `positions` has those whose writes can be seen; with `freezing`, all of them."""

    def __init__(
        self,
        args: Sequence[Any],
        positions: Iterable[int],
        freezing: bool,
        on_freed: Callable[[Any], object],
    ) -> None:
        if freezing:
            self._watch = Watch(dict.fromkeys(positions, range(0)))  # An empty span never changes.
        else:  # A GPU writes to pinned memory unseen.
            self._watch = Watch({n: _span(args[n]) for n in positions if not args[n].is_pinned()})
        if self._watch.obstacle:
            warnings.warn(
                "tensorir: the weights are inputs and not constants, which is slower, because "
                f"writes to them cannot be detected here ({self._watch.obstacle}). If they never "
                'change, pass options={"freezing": True}.',
                stacklevel=2,
            )
        self.positions = self._watch.keys
        self._addresses = self._addresses_in(args)
        storages = (args[n].untyped_storage() for n in self.positions)
        self._storages = [(weakref.ref(x, on_freed), x.data_ptr()) for x in storages]

    def contents(self, args: Sequence[Any]) -> dict[int, Any]:
        """The tensors by position. A small one comes from the copy that later calls compare it
        with, in case another thread changes it now and restores it afterwards."""
        found = {n: args[n] for n in self.positions}
        for n, x in found.items():
            if copy := self._watch.copy_of(n):
                flat = torch.frombuffer(bytearray(copy), dtype=x.dtype)
                found[n] = x if x.is_neg() else flat.as_strided(x.shape, x.stride())
        return found

    def is_of(self, args: Sequence[Any]) -> bool:
        """Whether the arguments are at the recorded addresses, whatever they now hold."""
        return self._addresses_in(args) == self._addresses

    def matches(self, args: Sequence[Any]) -> bool:
        return self.is_of(args) and not self._watch.changed(self.positions)

    def changed(self, args: Sequence[Any]) -> set[int]:
        """The positions of the arguments that differ."""
        addresses = zip(self.positions, self._addresses_in(args), self._addresses, strict=True)
        moved = {n for n, now, recorded in addresses if now != recorded}
        return moved | self._watch.changed({*self.positions} - moved)

    def is_freed(self) -> bool:
        """Whether any of the recorded memory has been freed or reallocated."""
        storages = ((reference(), address) for reference, address in self._storages)
        return any(x is None or x.data_ptr() != address for x, address in storages)

    def _addresses_in(self, args: Sequence[Any]) -> list[int]:
        return [*map(torch.Tensor.const_data_ptr, map(args.__getitem__, self.positions))]


def _span(tensor: Any) -> range:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.const_data_ptr()
    return range(start, start + (last + 1) * tensor.element_size() if tensor.numel() else start)
