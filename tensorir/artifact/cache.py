"""The on-disk build cache: one file for each build, named by a hash of all its inputs.

There are no locks. An entry is written atomically, and any process may remove one at any time.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import re
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from tensorir import version
from tensorir.artifact.files import PARTIAL, write_atomically
from tensorir.artifact.package import Damaged, Package
from tensorir.errors import BuildError
from tensorir.ir import DType
from tensorir.target import system

VARIABLE, SIZE_VARIABLE = "TENSORIR_CACHE", "TENSORIR_CACHE_MB"

_COMPILER = Path(__file__).parents[1]
_DEFAULT_MEGABYTES = 256
_MAX_ENTRIES = 2048  # Every write scans all entries.
_ABANDONED_SECONDS = 3600
_OUR_FILES = re.compile(rf"[0-9a-f]{{64}}|\.[0-9a-f]{{16}}{re.escape(PARTIAL)}")
_PLAIN = frozenset({int, bool, str, DType, type(None)})


class Entry:
    """The cache entry of one build. Without a usable folder, reads miss and writes do nothing."""

    def __init__(self, *inputs: object) -> None:
        folder = None if is_off() else private_folder("builds")
        self._limit = _limit() if folder else 0
        self._path = None
        if folder and self._limit and (key := fingerprint(*inputs)):
            self._path = folder / key

    @property
    def is_enabled(self) -> bool:
        return self._path is not None

    def read(self) -> Package | None:
        if self._path is None:
            return None
        try:
            package = Package.from_bytes(self._path.read_bytes())
        except (OSError, Damaged):
            return None
        with suppress(OSError):
            os.utime(self._path)  # Eviction removes the least recently used entries.
        return package if package.contents.get("key") == self._path.name else None

    def write(self, package: Package) -> None:
        if self._path is None:
            return
        data = Package({**package.contents, "key": self._path.name}, package.blobs).to_bytes()
        with suppress(OSError):
            if len(data) <= self._limit and _is_unedited():
                write_atomically(self._path, data, 0o600, durable=False)
            _trim(self._path.parent, self._limit)


def fingerprint(*inputs: object) -> str:
    """A hash of the compiler and of a build's inputs, or "" if the compiler's source is unknown."""
    compiler = _compiler_digest()
    return compiler and _digest((compiler, *inputs))


def is_off() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("off", "0", "false", "no")


def private_folder(name: str) -> Path | None:
    """A subfolder of the cache. Its files are executed, so no other user may write to it."""
    chosen = os.environ.get(VARIABLE, "").strip()
    if is_off() or chosen.lower() in ("on", "1", "true", "yes"):
        chosen = ""
    usual = system.cache_home() / "tensorir"
    if not chosen and not usual.is_absolute():  # There is no home.
        return None
    try:
        parent = Path(os.path.expanduser(chosen)).absolute() if chosen else usual
        for folder in parent, parent / name:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if system.is_private(folder.stat()) else None
    except OSError:
        return None


def _limit() -> int:
    text = os.environ.get(SIZE_VARIABLE, "").strip() or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text):
        raise BuildError(f'{SIZE_VARIABLE} must be a number of megabytes, but is "{text}"')
    return int(float(text) * 1e6)


def _trim(folder: Path, limit: int) -> None:
    entries = []
    for file in list(os.scandir(folder)):
        with suppress(OSError):
            if not _OUR_FILES.fullmatch(file.name):
                continue
            status = file.stat()
            if not file.name.endswith(PARTIAL):
                entries.append((status.st_mtime_ns, status.st_size, file.path))
            elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                os.unlink(file.path)
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        if (total := total + size) > limit or count > _MAX_ENTRIES:
            with suppress(OSError):
                os.unlink(path)


def _compiler_files() -> Iterator[str]:
    for folder, inner, names in os.walk(_COMPILER):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        yield from (f"{folder}/{name}" for name in sorted(names) if name.endswith((".py", ".ll")))


def _is_unedited() -> bool:
    """Whether the compiler's source files are unchanged since this process imported them."""
    return all(os.stat(path).st_ctime_ns < version.IMPORTED_AT for path in _compiler_files())


@cache
def _compiler_digest() -> str:
    """A hash of the compiler's version and source, or "" if they cannot be determined."""
    versions = [version.__version__, import_module("llvmlite").__version__]
    digest, paths = hashlib.sha256(repr(versions).encode()), list(_compiler_files())
    try:
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                digest.update(file.read() + b"\0")
        has_source = any(path.endswith(".py") for path in paths)
        return digest.hexdigest() if has_source and _is_unedited() else ""
    except OSError:
        return ""


@cache
def _fields(kind: type) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(kind):
        return ()
    return tuple(field.name for field in dataclasses.fields(kind) if field.init)


def _digest(root: object) -> str:
    """Unlike `structural_hash`, this includes names, which appear in symbols and messages."""
    words: list[object] = []
    numbers: dict[int, int] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        kind: type = type(value)
        if kind in _PLAIN:
            words.append(value)
        elif kind is float:  # repr does not distinguish NaN payloads.
            words.append(struct.pack("<d", value))
        elif isinstance(value, tuple | list):
            words.append((len(value),))
            pending += value
        elif fields := _fields(kind):
            # Equal constants may or may not be one object, so their identity is ignored.
            if kind.__name__ != "IntImm":
                if id(value) in numbers:
                    words.append([numbers[id(value)]])
                    continue
                numbers[id(value)] = len(numbers)
            words.append((kind.__name__,))
            pending += [getattr(value, name) for name in fields if name != "id"]
        elif isinstance(value, Mapping):
            words.append({"keys": list(value)})
            pending += value.values()
        else:
            words.append((kind.__name__, repr(value)))
    return hashlib.sha256(ascii(words).encode()).hexdigest()
