"""Writing files atomically, so that a reader never sees a partial file."""

import os
import stat
from pathlib import Path

from tensorir.errors import TensorIRError

PARTIAL = ".partial"


def write_atomically(
    path: Path, data: bytes | memoryview, mode: int = 0o666, *, durable: bool = True
) -> None:
    """Without `durable` there is no fsync: much faster, but a power cut may damage the file."""
    partial = path.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(descriptor)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def destination(path: object) -> Path:
    """Check that `save` can write to a path. Call it before long work, to fail early."""
    if not isinstance(path, str | os.PathLike):
        raise TensorIRError(f"expected a file name, but got {type(path).__name__}")
    try:
        given = Path(path)
        if given.is_dir():
            reason = "it is a folder"
        elif given.exists() and not os.access(given, os.W_OK):
            reason = "it is read-only"
        elif not given.parent.is_dir():
            reason = f"there is no folder {given.parent}"
        else:
            return given
    except OSError as error:
        reason = error.strerror or str(error)
    raise TensorIRError(f"cannot write {path}: {reason}")


def save(path: object, data: bytes | memoryview, mode: int = 0o666) -> None:
    """Write atomically. An existing file keeps its permissions, and a symlink stays a symlink."""
    target = destination(path)
    try:
        if not target.exists():
            write_atomically(target.resolve(), data, mode)
        elif target.is_file():
            mode = stat.S_IMODE(target.stat().st_mode)
            write_atomically(target.resolve(), data, mode)
            target.chmod(mode)  # The new file's mode was reduced by the umask.
        else:  # A pipe or a device must not be replaced by a file.
            target.write_bytes(data)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise TensorIRError(f"cannot write {path}: {reason}") from None
