"""The driver that goes through pycuda, which compiles with nvcc."""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycuda import compiler

from tensorir.errors import BuildError, KernelError
from tensorir.runtime.cuda import libcuda, toolkit
from tensorir.runtime.cuda.binary import OPTIONS, Binary
from tensorir.runtime.cuda.driver import Context, Extents, Handle
from tensorir.runtime.gpu.arrays import DEFAULT_STREAM
from tensorir.runtime.gpu.device import Bytes

_FORMATS = {1: "B", 2: "H", 4: "I", 8: "Q"}  # by size. A scalar goes as its bits.
_NON_BLOCKING = 1  # for a stream

_compiling = threading.Lock()  # The filters for warnings are the whole process's.
_launching = threading.Lock()  # `prepare` rebuilds a function's format in place.


def _nvcc() -> str | None:
    return shutil.which("nvcc") or next(iter(toolkit.programs("nvcc")), None)


def obstacle() -> str:
    return "" if _nvcc() else "it compiles with nvcc, which is not on PATH"


def compile_source(source: str, arch: str) -> Binary:
    nvcc = _nvcc()
    assert nvcc is not None
    with tempfile.TemporaryDirectory() as folder:
        options = [f"-arch={arch}", *OPTIONS, "--keep", f"--keep-dir={folder}"]
        try:
            # `compiler.compile` would import libcuda. Either gives nvcc's log as a warning.
            with _compiling, warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                cubin = compiler.compile_plain(source, options, False, nvcc, False)
        except Exception as error:
            # Without libcuda, pycuda cannot import its own error, and the log is lost.
            Path(folder, "kernel.cu").write_text(source, encoding="utf-8")
            command = [nvcc, "--cubin", *options, "kernel.cu"]
            again = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            raise BuildError(
                f"nvcc could not compile the CUDA source for {arch}",
                place=(again.stdout + again.stderr).strip() if again.returncode else str(error),
            ) from None
        ptx = Path(folder, "kernel.ptx").read_text(encoding="utf-8")
    return Binary(cubin, ptx, "\n".join(str(warning.message) for warning in said))


class _Context:
    def __init__(self, ordinal: int) -> None:
        try:
            from pycuda import driver
        except ImportError as error:
            raise KernelError(
                f"pycuda cannot be loaded: {error}",
                hint="Build it against a toolkit that is no newer than NVIDIA's driver.",
            ) from None
        self._cu: Any = driver
        self._call(driver.init)
        self._context = self._call(self._call(driver.Device, ordinal).retain_primary_context)
        # It is never collected: pycuda would call cuCtxDetach on a context that others still use.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._context))
        self._allocations: dict[int, Handle] = {}
        self._streams: dict[int, Handle] = {}  # by the stream that each stands in for

    def _call(self, function: Callable[..., Any], *args: object, **keywords: object) -> Any:
        try:
            return function(*args, **keywords)
        except self._cu.Error as error:
            call, _, description = str(error).partition(" failed: ")
            raise libcuda.failure(call, libcuda.code_in(description)) from None

    def push(self) -> None:
        self._call(self._context.push)

    def pop(self) -> None:
        self._call(self._cu.Context.pop)

    def load(self, image: bytes) -> Handle:
        return self._call(self._cu.module_from_buffer, image)

    def unload(self, module: Handle) -> None:
        """pycuda does, once nothing refers to it."""

    def function(self, module: Handle, name: str) -> Handle:
        return self._call(module.get_function, name)

    def allow_shared(self, function: Handle, dynamic_bytes: int) -> None:
        attribute = self._cu.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(function.set_attribute, attribute, dynamic_bytes)

    def stream(self, wanted: int) -> tuple[Handle, int]:
        """pycuda takes no stream but the default one and its own."""
        if wanted == DEFAULT_STREAM:
            return None, wanted
        if wanted not in self._streams:
            self._streams.setdefault(wanted, self._call(self._cu.Stream, _NON_BLOCKING))
        return self._streams[wanted], int(self._streams[wanted].handle)

    def allocate(self, size: int) -> int:
        allocation = self._call(self._cu.mem_alloc, size)
        self._allocations[int(allocation)] = allocation
        return int(allocation)

    def free(self, address: int) -> None:
        self._call(self._allocations.pop(address).free)

    def upload(self, target: int, data: Bytes, stream: Handle) -> None:
        self._call(self._cu.memcpy_htod_async, target, data, stream)

    def download(self, data: Bytes, source: int, stream: Handle) -> None:
        self._call(self._cu.memcpy_dtoh_async, data, source, stream)

    def copy(self, target: int, source: int, size: int, stream: Handle) -> None:
        self._call(self._cu.memcpy_dtod_async, target, source, size, stream)

    def launch(
        self,
        function: Handle,
        grid: Extents,
        block: Extents,
        shared_bytes: int,
        args: Sequence[int | np.generic],
        stream: Handle,
    ) -> None:
        formats = [_FORMATS[8 if isinstance(x, int) else x.itemsize] for x in args]
        bits = [
            x if isinstance(x, int) else int.from_bytes(x.tobytes(), sys.byteorder) for x in args
        ]
        call = function.prepared_async_call
        with _launching:
            function.prepare(formats)
            self._call(call, grid, block, stream, *bits, shared_size=shared_bytes)


def primary_context(ordinal: int) -> Context:
    return _Context(ordinal)
