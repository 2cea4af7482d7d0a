"""Find out whether spans of memory have been written, by any means, without reading them.

Linux 6.7 and later can record which pages are written: a userfaultfd protects them, a write lifts
the protection and goes ahead, and PAGEMAP_SCAN reports the pages that lack it. The ends of a span
share their pages with other data, so they are compared with a copy instead.
"""

from __future__ import annotations

import bisect
import ctypes
import itertools
import mmap
import os
import platform
import struct
import weakref
from array import array
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from tensorir.target import system

# From the kernel's unistd.h, userfaultfd.h, fs.h and mman.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282, "riscv64": 282}
_UFFDIO_API, _UFFDIO_REGISTER, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_API_VERSION, _USER_MODE_ONLY, _MODE_WP = 0xAA, 1, 2
_WP_UNPOPULATED, _WP_ASYNC = 1 << 13, 1 << 15
_WP_MATCHING, _CHECK_WPASYNC, _PAGE_IS_WRITTEN = 1, 2, 2
_MADV_POPULATE_WRITE = 23

_lock = system.fork_safe_lock()
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


class _Pages:
    """The kernel's record of written pages. It is kept until this is closed or collected."""

    def __init__(self) -> None:
        if not system.IS_LINUX or (number := _USERFAULTFD.get(platform.machine())) is None:
            raise OSError("this system does not report writes to memory")
        self._ioctl, descriptors = import_module("fcntl").ioctl, list[int]()
        self.close = weakref.finalize(self, lambda: [*map(os.close, descriptors)])
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        descriptors.append(self._pagemap)
        arguments = map(ctypes.c_long, (number, os.O_CLOEXEC | _USER_MODE_ONLY))
        self._faults = ctypes.CDLL(None, use_errno=True).syscall(*arguments)
        if self._faults < 0:
            raise OSError(f"userfaultfd failed: {os.strerror(ctypes.get_errno())}")
        descriptors.append(self._faults)
        features = struct.pack("3Q", _API_VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0)
        self._ioctl(self._faults, _UFFDIO_API, features)
        self._scratch = _regions(1)

    def reset(self, pages: range) -> list[range]:
        """Start a new record. The result has the pages that the old one had as written."""
        request = struct.pack("4Q", pages.start, len(pages), _MODE_WP, 0)
        self._ioctl(self._faults, _UFFDIO_REGISTER, request)
        found = _regions(len(pages) // mmap.PAGESIZE // 2 + 1)
        count = self._ioctl(self._pagemap, _PAGEMAP_SCAN, _scan(pages, found, _WP_MATCHING))
        return [range(found[3 * n], found[3 * n + 1]) for n in range(count)]

    def query(self, pages: range) -> array[int]:
        return _scan(pages, self._scratch, 0)

    def is_written(self, query: array[int]) -> bool:
        try:
            return bool(self._ioctl(self._pagemap, _PAGEMAP_SCAN, query))
        except OSError:  # The pages have been mapped anew.
            return True


def _regions(count: int) -> array[int]:
    """Room for the start, the end and the flags of each run of pages that a scan finds."""
    return array("Q", bytes(24 * count))


def _scan(pages: range, found: array[int], flags: int) -> array[int]:
    """A `struct pm_scan_arg` that asks for the written pages."""
    address, words = found.buffer_info()
    fields = {
        "flags": flags | _CHECK_WPASYNC,
        "start": pages.start,
        "end": pages.stop,
        "walk_end": 0,
        "vec": address,
        "vec_len": words // 3,
        "max_pages": 0,
        "category_inverted": 0,
        "category_mask": _PAGE_IS_WRITTEN,
        "category_anyof_mask": 0,
        "return_mask": _PAGE_IS_WRITTEN,
    }
    return array("Q", [8 * (1 + len(fields)), *fields.values()])  # It starts with its own size.


class _Span(NamedTuple):
    ends: list[memoryview]
    copy: bytes  # of the ends
    pages: range
    query: array[int] | None  # None if it has no whole page
    files: frozenset[bytes]  # Truncating a mapped file discards the pages, which is no write.


class Watch:
    """Of the given spans of addresses, `keys` has those that can be watched. `obstacle` says why
    the system refused others. Spans in shared mappings are skipped without setting it."""

    def __init__(self, spans: Mapping[int, range]) -> None:
        self._spans: dict[int, _Span] = {}
        self._files: dict[bytes, object] = {}
        self._written: set[int] = set()  # spans whose written pages a later reset has cleared
        self._pages: _Pages | None = None
        self.obstacle, mappings = "", _Mappings()
        with _lock:
            others = [x for x in _watches if x._pages]
            self._pages = others[0]._pages if others else None
            _watches.add(self)
            for key, span in spans.items():
                try:
                    self._add(key, span, mappings, others)
                except OSError as error:
                    self.obstacle = str(error)
        self.keys = [*self._spans]

    def _add(self, key: int, span: range, mappings: _Mappings, others: Iterable[Watch]) -> None:
        size = mmap.PAGESIZE
        pages = range(span.start + -span.start % size, span.stop - span.stop % size)
        ends, query, files = [span], None, frozenset[bytes]()
        if pages:
            ends = [range(span.start, pages.start), range(pages.stop, span.stop)]
            if any(x.is_shared for x in mappings.under(pages)):
                return
            self._pages = self._pages or _Pages()
            files = frozenset(x.file for x in mappings.under(pages) if x.file)
            self._files |= {file: _version(file) for file in files - self._files.keys()}
            written, query = self._pages.reset(pages), self._pages.query(pages)
            for watch, run in itertools.product((self, *others), written):
                watch._written |= {
                    n
                    for n, x in watch._spans.items()
                    if x.pages.start < run.stop and run.start < x.pages.stop
                }
            for run in written if files else ():  # An earlier watch detached the other pages.
                _detach(run)
                self._pages.reset(run)
        views = [memoryview((ctypes.c_char * len(x)).from_address(x.start)) for x in ends]
        self._spans[key] = _Span(views, b"".join(views), pages or range(0), query, files)

    def copy_of(self, key: int) -> bytes:
        """The bytes with which a span is compared. Empty if it has a whole page."""
        return b"" if self._spans[key].pages else self._spans[key].copy

    def changed(self, keys: Iterable[int]) -> set[int]:
        """Which of these spans may have changed. They must not have been freed."""
        files = {x for x, version in self._files.items() if _version(x) not in (version, None)}
        found, pages = set(), self._pages
        with _lock:
            for key in keys:
                ends, copy, _, query, own_files = self._spans[key]
                if (
                    key in self._written
                    or b"".join(ends) != copy
                    or (query and (pages is None or pages.is_written(query) or files & own_files))
                ):
                    found.add(key)
        return found


def _forget_pages() -> None:
    """A forked child has no record of its own, and its descriptors refer to its parent's."""
    for watch in _watches:
        if watch._pages:
            watch._pages.close()
            watch._pages = None


system.call_after_fork(_forget_pages)


class _Mapping(NamedTuple):
    start: int
    stop: int
    is_shared: bool
    file: bytes


class _Mappings:
    def __init__(self) -> None:
        self._all = []
        with suppress(OSError):  # Then there is no record of pages either.
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, permissions, _, _, inode, *name = line.split(maxsplit=5)
                start, stop = (int(x, 16) for x in span.split(b"-"))
                file = name[0] if inode != b"0" else b""
                self._all.append(_Mapping(start, stop, permissions.endswith(b"s"), file))

    def under(self, span: range) -> list[_Mapping]:
        first = bisect.bisect_right(self._all, span.start, key=lambda x: x.stop)
        return self._all[first : bisect.bisect_left(self._all, span.stop, key=lambda x: x.start)]


def _detach(pages: range) -> None:
    """Until a page of a private mapping is copied, it shows what others write to the file."""
    where = ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages))
    if ctypes.CDLL(None, use_errno=True).madvise(*where, _MADV_POPULATE_WRITE):
        raise OSError(f"madvise failed: {os.strerror(ctypes.get_errno())}")


def _version(file: bytes) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
