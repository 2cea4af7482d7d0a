"""The driver that needs only wheels: NVRTC compiles, and cuda-bindings launches."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from tensorir.errors import BuildError
from tensorir.runtime.call.layout import address
from tensorir.runtime.cuda import libcuda, toolkit
from tensorir.runtime.cuda.binary import OPTIONS, Binary
from tensorir.runtime.cuda.driver import Context, Extents, Handle
from tensorir.runtime.gpu.device import Bytes


def obstacle() -> str:
    try:
        nvrtc.nvrtcVersion()
    except (OSError, RuntimeError) as error:
        return str(error).partition("\n")[0]
    return ""


def compile_source(source: str, arch: str) -> Binary:
    version = _nvrtc(nvrtc.nvrtcVersion)
    options = [f"--gpu-architecture={arch}", *OPTIONS]
    options += [f"--include-path={folder}" for folder in toolkit.include_folders(version[0])]
    if version >= [12, 9]:
        options.append("--no-cache")  # A result from its cache has no log.
    (program,) = _nvrtc(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        (code,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        if int(code):
            lacks_header = "open source file" in log
            raise BuildError(
                f"NVRTC {version[0]}.{version[1]} could not compile the CUDA source for {arch}",
                place=log or code.name,
                hint='Install the headers with tensorir\'s "nvrtc" extra, or set CUDA_HOME.'
                * lacks_header,
            )
        return Binary(_read(program, "CUBIN"), _read(program, "PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Handle, what: str) -> bytes:
    (size,) = _nvrtc(getattr(nvrtc, f"nvrtcGet{what}Size"), program)
    data = bytearray(size)
    _nvrtc(getattr(nvrtc, f"nvrtcGet{what}"), program, data)
    return bytes(data)


def _nvrtc(function: Callable[..., Any], *args: object) -> list[Any]:
    code, *results = function(*args)
    if int(code):
        raise BuildError(f"{function.__name__} failed with {code.name}")
    return list(results)


def _call(function: Callable[..., Any], *args: object) -> Any:
    result = function(*args)
    if code := int(result[0]):
        raise libcuda.failure(function.__name__, code)
    return result[-1]


class _Context:
    def __init__(self, ordinal: int) -> None:
        self._context = _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, ordinal))

    def push(self) -> None:
        _call(cu.cuCtxPushCurrent, self._context)

    def pop(self) -> None:
        _call(cu.cuCtxPopCurrent)

    def load(self, image: bytes) -> Handle:
        return _call(cu.cuModuleLoadData, image)

    def unload(self, module: Handle) -> None:
        _call(cu.cuModuleUnload, module)

    def function(self, module: Handle, name: str) -> Handle:
        return _call(cu.cuModuleGetFunction, module, name.encode())

    def allow_shared(self, function: Handle, dynamic_bytes: int) -> None:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cu.cuFuncSetAttribute, function, attribute, dynamic_bytes)

    def stream(self, wanted: int) -> tuple[Handle, int]:
        return cu.CUstream(wanted), wanted

    def allocate(self, size: int) -> int:
        return int(_call(cu.cuMemAlloc, size))

    def free(self, address: int) -> None:
        _call(cu.cuMemFree, address)

    def upload(self, target: int, data: Bytes, stream: Handle) -> None:
        _call(cu.cuMemcpyHtoDAsync, target, address(data), data.size, stream)

    def download(self, data: Bytes, source: int, stream: Handle) -> None:
        _call(cu.cuMemcpyDtoHAsync, address(data), source, data.size, stream)

    def copy(self, target: int, source: int, size: int, stream: Handle) -> None:
        _call(cu.cuMemcpyDtoDAsync, target, source, size, stream)

    def launch(
        self,
        function: Handle,
        grid: Extents,
        block: Extents,
        shared_bytes: int,
        args: Sequence[int | np.generic],
        stream: Handle,
    ) -> None:
        # One word for each value, and then a table of pointers to those words.
        count = len(args)
        words = (ctypes.c_uint64 * (2 * count))()
        values = ctypes.addressof(words)
        table = values + 8 * count
        struct.pack_into(
            "".join(["Q" if isinstance(arg, int) else "8s" for arg in args]) + "Q" * count,
            words,
            0,
            *[arg if isinstance(arg, int) else arg.tobytes() for arg in args],
            *range(values, table, 8),
        )
        _call(cu.cuLaunchKernel, function, *grid, *block, shared_bytes, stream, table, 0)


def primary_context(ordinal: int) -> Context:
    return _Context(ordinal)
