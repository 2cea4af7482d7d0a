"""A lock that holds between hosts on NFS, where `fcntl` locks may be local to each host.

The lock is a folder that contains one file, named after its owner. Taking it renames a prepared
folder into place, which the server does atomically and only if no owner's file is there. Releasing
or breaking it removes one particular owner's file, so it can never remove a later owner's lock.
"""

from __future__ import annotations

import errno
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tensorir.target import system

LEASE_SECONDS = 60.0  # An owner that keeps the lock for this long is taken to have died.


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lock a file for a short operation. In a folder that cannot be written, this does nothing."""
    path = Path(os.path.realpath(path))
    lock, token = path.parent / f".{path.name}.lock", os.urandom(8).hex()
    prepared, owner = path.parent / f".{token}.lock", f"{token}.{os.getpid()}.{_host()}"
    try:
        try:
            prepared.mkdir()
        except OSError:
            pass
        else:
            (prepared / owner).touch()
            _take(prepared, lock, owner)
        yield
    finally:
        _remove(prepared, owner)
        _remove(lock, owner)


def _take(prepared: Path, lock: Path, owner: str) -> None:
    first_seen: dict[str, float] = {}  # by this host's clock, since others may differ
    while True:
        try:
            prepared.rename(lock)
            return
        except OSError as error:
            if (lock / owner).exists():  # NFS repeated a request that had succeeded.
                return
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        now = time.monotonic()
        with suppress(FileNotFoundError):
            for other in os.listdir(lock):
                if _is_dead(other) or now - first_seen.setdefault(other, now) > LEASE_SECONDS:
                    (lock / other).unlink()
        with suppress(OSError):
            lock.rmdir()
        time.sleep(0.005)


def _remove(folder: Path, owner: str) -> None:
    with suppress(OSError):
        (folder / owner).unlink()
    with suppress(OSError):
        folder.rmdir()


def _host() -> str:
    return re.sub(r"[^\w.-]", "_", socket.gethostname())


def _is_dead(owner: str) -> bool:
    """Whether the owner was a process of this host, and has ended."""
    process = re.fullmatch(rf"\w+\.([0-9]{{1,9}})\.{re.escape(_host())}", owner)
    if process and system.IS_POSIX:  # On Windows, any signal ends a process.
        try:
            os.kill(int(process[1]), 0)
        except OSError as error:
            return error.errno == errno.ESRCH
    return False
