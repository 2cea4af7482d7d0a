"""The stored form of a compiled module, in the cache and inside an exported library.

    16 bytes   MAGIC
    uint32     the format's version; numbers are little-endian
    uint32     zero
    uint64     the length of the rest, after the digest
    32 bytes   the SHA-256 of the rest
    JSON, then a zero byte: {"contents": ..., "blobs": {name: length}}
    the blobs, in that order

Only the first 20 bytes are the same in every version.
"""

from __future__ import annotations

import hashlib
import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

MAGIC = b"\x89tensorir\r\n\x1a\n\0\0\0"
VERSION = 1

_HEADER = struct.Struct("<16sI4xQ32s")


class Damaged(Exception):
    """A stored file is invalid. The message completes "cannot load the file: ..."."""


class Newer(Damaged):
    pass


class Package(NamedTuple):
    contents: dict[str, Any]
    blobs: Mapping[str, bytes]

    def to_bytes(self) -> bytes:
        lengths = {name: len(blob) for name, blob in self.blobs.items()}
        described = {"contents": self.contents, "blobs": lengths}
        # A node that was built by hand may hold a numpy scalar.
        text = json.dumps(described, separators=(",", ":"), default=lambda number: number.item())
        rest = b"".join([text.encode(), b"\0", *self.blobs.values()])
        return _HEADER.pack(MAGIC, VERSION, len(rest), hashlib.sha256(rest).digest()) + rest

    @staticmethod
    def length(data: bytes) -> int:
        """The length of the package at the start of `data`."""
        return _HEADER.size + int(_HEADER.unpack_from(data)[2])

    @staticmethod
    def from_bytes(data: bytes) -> Package:
        if len(data) < _HEADER.size or not data.startswith(MAGIC):
            raise Damaged("its metadata is damaged")
        _, version, length, digest = _HEADER.unpack_from(data)
        if version > VERSION:
            raise Newer(f"it has format {version}, and this tensorir reads up to {VERSION}")
        rest = data[_HEADER.size :][:length]
        if hashlib.sha256(rest).digest() != digest:
            raise Damaged("its metadata is damaged")
        text, _, rest = rest.partition(b"\0")
        described, blobs, start = json.loads(text), {}, 0
        for name, size in described["blobs"].items():
            blobs[name] = rest[start : start + size]
            start += size
        return Package(described["contents"], blobs)
