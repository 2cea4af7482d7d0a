"""A quick test that some tensors have not changed.

A write through `.data` or `.numpy()` leaves a tensor's version counter as it is. So each storage is
made copy-on-write, with no other owner: PyTorch clears that mark, without copying, whenever
anything asks for a pointer that it could write through. A checksum then tells whether it did write.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

_is_marked = torch._C._is_cow_tensor


@dataclass
class _Record:
    checksum: int | None = None  # None once something can write to the storage unseen
    mapping: Any = None  # its former memory, to which a graph may still point


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_changes = [0]  # Marking a storage again hides a write from the other snapshots, so they count.


def watchable(args: Sequence[Any], positions: Iterable[int]) -> list[int]:
    """The arguments whose writes can be seen, which excludes memory that numpy or another process
    shares. A checkpoint that was loaded by mapping its file is moved to ordinary memory."""
    storages = {n: args[n].untyped_storage() for n in positions}
    with _lock:
        mapped = (
            _private_file_mappings() if not all(x.resizable() for x in storages.values()) else []
        )
        for storage in storages.values():
            if not storage.resizable() and any(storage.data_ptr() in span for span in mapped):
                storage._swap_data_ptr_(former := storage.clone())
                _records[storage] = _Record(mapping=former)
        return [n for n in storages if _checksum(args[n]) is not None]


def _private_file_mappings() -> list[range]:
    maps = Path("/proc/self/maps")
    rows = (line.split() for line in maps.read_bytes().splitlines()) if maps.exists() else ()
    spans = (row[0].split(b"-") for row in rows if row[1].endswith(b"p") and row[4] != b"0")
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


def _checksum(tensor: Any) -> int | None:
    """That of the tensor's storage, which is marked if it was not."""
    storage = tensor.untyped_storage()
    with _lock:
        record = _records.setdefault(storage, _Record())
        if record.checksum is None or not _is_marked(tensor):
            old, record.checksum = record.checksum, None
            # PyTorch makes a storage unresizable when it lends it to numpy.
            if storage.resizable() and storage.nbytes() and not storage.is_shared():
                memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
                record.checksum = zlib.crc32(memory)
                tensor.detach()._lazy_clone()
            _changes[0] += record.checksum != old
        return record.checksum


class Snapshot:
    """Records the identity, the address and the contents of some arguments."""

    def __init__(self, args: Sequence[Any], positions: Sequence[int]) -> None:
        self._positions = positions
        tensors = [args[n] for n in positions]
        self._references = [weakref.ref(x) for x in tensors]
        self._storages = [x.untyped_storage() for x in tensors]  # No other tensor gets an address.
        self._places, self._checksums = _places(tensors), [*map(_checksum, tensors)]
        self._verified = -1  # the value of `_changes` at the last full check

    def matches(self, args: Sequence[Any]) -> bool:
        return self._holds_for([args[n] for n in self._positions])

    def is_outdated(self) -> bool:
        """Whether the recorded tensors themselves have changed, or are gone."""
        return not self._holds_for([reference() for reference in self._references])

    def _holds_for(self, tensors: Sequence[Any]) -> bool:
        if [*map(id, tensors)] != self._places[0] or _places(tensors) != self._places:
            return False
        if all(map(_is_marked, tensors)) and self._verified == _changes[0]:
            return True
        with _lock:
            is_same = [*map(_checksum, tensors)] == self._checksums and None not in self._checksums
            self._verified = _changes[0] if is_same else -1
        return is_same

    def changed(self, args: Sequence[Any]) -> set[int]:
        """The positions of the arguments that differ."""
        recorded = zip(self._positions, *self._places, self._checksums, strict=True)
        return {
            n
            for n, *facts in recorded
            if facts != [id(args[n]), args[n].const_data_ptr(), _checksum(args[n])]
        }


def _places(tensors: Sequence[Any]) -> list[list[int]]:
    return [[*map(id, tensors)], [*map(torch.Tensor.const_data_ptr, tensors)]]
