"""Reading the metadata of an exported library, without loading the library.

Its ELF section holds a `Package` and a checksum: the SHA-256 of the library's code and data, or
zeros if the user linked it. The checksum survives stripping the library or changing its rpath.
"""

from __future__ import annotations

import hashlib
import struct
from typing import NamedTuple

from tensorir.artifact.package import Damaged, Package

SECTION = ".tensorir"
UNSEALED = bytes(32)

_IDENTITY = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_HEADER = struct.Struct("<16xH22xQ12xHH")
_SECTION = struct.Struct("<IIQ8xQQ24x")
_OBJECT_FILE = 1
_BYTES, _RELOCATIONS, _ZEROS = 1, 4, 8  # kinds of section
_IN_MEMORY = 2


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    start: int
    size: int


def _read(data: bytes) -> tuple[_Section, bytes]:
    """The tensorir section, and the expected checksum."""
    if not _IDENTITY.startswith(data[: len(_IDENTITY)]):
        raise Damaged("it is not a shared library")
    truncated = Damaged(f"it is truncated, after {len(data):,} bytes")
    if len(data) < _HEADER.size:
        raise truncated
    kind, start, count, names = _HEADER.unpack_from(data)
    if kind == _OBJECT_FILE:
        raise Damaged("it is an object file, and only a shared library (.so) can be loaded")
    if (end := start + count * _SECTION.size) > len(data):
        raise truncated
    sections = [_Section(*fields) for fields in _SECTION.iter_unpack(data[start:end])]
    if any(x.kind != _ZEROS and x.start + x.size > len(data) for x in sections):
        raise truncated
    ours, digest = None, hashlib.sha256()
    for section in sections if names < count else ():
        if data.startswith(f"{SECTION}\0".encode(), sections[names].start + section.name):
            ours = section
        elif section.kind in (_BYTES, _RELOCATIONS) and section.flags & _IN_MEMORY:
            digest.update(data[section.start : section.start + section.size])
    if ours is None:
        raise Damaged("it was not written by export_library, or it is damaged")
    return ours, digest.digest()


def sealed(library: bytes) -> bytes:
    ours, checksum = _read(library)
    end = ours.start + ours.size
    return library[: end - len(checksum)] + checksum + library[end:]


def package_in(library: bytes) -> Package:
    ours, checksum = _read(library)
    data = library[ours.start : ours.start + ours.size]
    package = Package.from_bytes(data)
    if len(data) > Package.length(data) + len(checksum):
        raise Damaged("several modules are linked into it; export each as a library of its own")
    if data[-len(checksum) :] not in (checksum, UNSEALED):
        raise Damaged("its code is damaged")
    return package
