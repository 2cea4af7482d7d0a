"""What tensorir assumes about the operating system of this process: POSIX, and in places Linux.

The system calls that generated code makes depend on the target instead, and are in `codegen` and
`runtime/cpu/native`.
"""

import ctypes
import itertools
import math
import os
import platform
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

from tensorir.errors import BuildError, KernelError

IS_LINUX = sys.platform == "linux"
IS_POSIX = sys.platform != "win32" and hasattr(os, "register_at_fork")
PLATFORMS = (
    "tensorir installs without a compiler on Linux (x86-64 or AArch64, glibc 2.27 or later) and on "
    "macOS 12 or later with Apple silicon."
)
CUDA_DRIVER, CUDA_HOME = "libcuda.so.1", "/usr/local/cuda"

_ARCH_PRCTL, _ARCH_GET_XCOMP_SUPP, _TILE_DATA = 158, 0x1021, 1 << 18
_MFD_CLOEXEC = 1

_loaded_libraries = itertools.count(1)


def require_posix() -> None:
    if not IS_POSIX:
        raise BuildError(
            f"kernels need POSIX threads and processes, which this system ({sys.platform}) lacks",
            hint=f"{PLATFORMS} On Windows, use WSL.",
        )


def require_package(module: str) -> None:
    """Import a module of llvmlite or islpy, which have wheels for only some platforms."""
    try:
        import_module(module)
    except (ImportError, OSError) as error:
        name, here = module.partition(".")[0], f"{sys.platform} on {platform.machine()}"
        raise BuildError(
            f"the compiler needs {name}, which cannot be loaded here ({here}): {error}",
            hint=f"{PLATFORMS} On another POSIX system, build {name} from source.",
        ) from None


def usable_cores() -> int:
    """The cores in the process's affinity mask, limited by the CPU quota of its cgroups."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, cpu_quota(Path("/")) or cores)


@cache
def cpu_quota(root: Path) -> int | None:
    """The CPU time that the process's cgroups (v1 or v2) allow, in cores, rounded up."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        own = Path(group.lstrip("/"))
        for folder in (mount / part for part in (own, *own.parents)):
            v1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            if limit := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", _read(folder / "cpu.max") or v1):
                quotas.append(math.ceil(int(limit[1]) / int(limit[2])))
    return min(quotas, default=None)


@cache
def cache_sizes() -> dict[int, int]:
    """The bytes of a core's data cache at each level, where Linux reports them."""
    sizes = {}
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(ValueError):
            kind, level, size = (_read(index / part) for part in ("type", "level", "size"))
            if kind != "Instruction" and (kibibytes := int(size.rstrip("K"))):
                sizes[int(level)] = kibibytes << 10
    return sizes


def cpu_flags() -> set[str]:
    """The words of /proc/cpuinfo, which include Linux's names for the CPU's features."""
    return set(_read(Path("/proc/cpuinfo")).split())


def supports_amx() -> bool:
    """A sandbox may report AMX and be unable to enable it. This requests no permission."""
    supported = ctypes.c_uint64()
    numbers = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_GET_XCOMP_SUPP))
    ctypes.CDLL(None).syscall(*numbers, ctypes.byref(supported))
    return bool(supported.value & _TILE_DATA)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def cache_home() -> Path:
    """The user's cache folder. It is a relative path if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def is_private(status: os.stat_result) -> bool:
    """Whether a file belongs to this user, and no other user can write to it."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def fork_safe_lock() -> AbstractContextManager[object]:
    """A reentrant lock that `fork` waits for, so that a child never inherits it held."""
    lock = threading.RLock()
    if IS_POSIX:
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def call_after_fork(function: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=function)


def claim_driver(name: str) -> None:
    """Call this before each use of a GPU driver. A forked child inherits a started driver's state
    but not its threads, so it would hang or fail."""
    if _first_user(name) != os.getpid():
        raise KernelError(
            f"{name} cannot be used in a process that was forked after {name} had started",
            hint='Start processes with multiprocessing.get_context("spawn") or "forkserver".',
        )


@cache
def _first_user(driver: str) -> int:
    return os.getpid()


def disable_core_dumps() -> None:
    resource = import_module("resource")  # Only worker processes need it.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def killed_by_ctrl_c() -> Iterator[None]:
    """Let Ctrl-C end the process. Python's handler would wait for native code to return."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def symbol_address(name: str, library: str | None = None) -> int:
    """The address of a C symbol in a library, or else in this process; 0 if there is none."""
    try:
        return ctypes.cast(ctypes.CDLL(library)[name], ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def is_in_libc(name: str) -> bool:
    return bool(symbol_address(name, "libc.so.6"))


def library_of(name: str) -> str:
    """The path of the loaded library that defines a C symbol, or ""."""
    info = (ctypes.c_char_p * 4)()  # a Dl_info, whose first field is the path
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(symbol_address(name)), info)
    return os.fsdecode(info[0] or b"")


def load_library(data: bytes) -> ctypes.CDLL:
    """Load a shared library from memory. Given a path, dlopen would return an older library that
    it had loaded from that path, or might read other bytes than those that the caller checked."""
    libc = ctypes.CDLL(None, use_errno=True)  # Some builds of Python lack os.memfd_create.
    if (descriptor := libc.memfd_create(b"tensorir", _MFD_CLOEXEC)) < 0:
        raise OSError(f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    # A descriptor's number is reused once it is closed. To keep the paths distinct, each contains a
    # serial number in binary, written with components that have no effect.
    serial = f"{next(_loaded_libraries):b}".replace("0", "/").replace("1", "./")
    path = f"/proc/self/fd/{serial}{descriptor}"
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            return ctypes.CDLL(path, os.RTLD_NOW)
    except OSError as error:
        raise OSError(str(error).removeprefix(f"{path}: ")) from None
