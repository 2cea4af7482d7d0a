"""The driver of loaded modules. It cannot compile, and needs no package: only NVIDIA's library."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from tensorir.runtime.call.layout import address
from tensorir.runtime.cuda.driver import Context, Extents, Handle
from tensorir.runtime.cuda.libcuda import MAX_DYNAMIC_SHARED, call
from tensorir.runtime.gpu.device import Bytes


def _made(function: str, *args: object) -> c_uint64:
    result = c_uint64()
    call(function, byref(result), *args)
    return result


def _copy(direction: str, target: int, source: int, size: int, stream: Handle) -> None:
    function = f"cuMemcpy{direction}Async_v2"
    call(function, c_uint64(target), c_uint64(source), c_size_t(size), stream)


class _Context:
    def __init__(self, ordinal: int) -> None:
        self._context = _made("cuDevicePrimaryCtxRetain", _made("cuDeviceGet", ordinal).value)

    def push(self) -> None:
        call("cuCtxPushCurrent_v2", self._context)

    def pop(self) -> None:
        _made("cuCtxPopCurrent_v2")

    def load(self, image: bytes) -> Handle:
        return _made("cuModuleLoadData", image)

    def unload(self, module: Handle) -> None:
        call("cuModuleUnload", module)

    def function(self, module: Handle, name: str) -> Handle:
        return _made("cuModuleGetFunction", module, name.encode())

    def allow_shared(self, function: Handle, dynamic_bytes: int) -> None:
        call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED, dynamic_bytes)

    def stream(self, wanted: int) -> tuple[Handle, int]:
        return c_void_p(wanted), wanted

    def allocate(self, size: int) -> int:
        return _made("cuMemAlloc_v2", c_size_t(size)).value

    def free(self, address: int) -> None:
        call("cuMemFree_v2", c_uint64(address))

    def upload(self, target: int, data: Bytes, stream: Handle) -> None:
        _copy("HtoD", target, address(data), data.size, stream)

    def download(self, data: Bytes, source: int, stream: Handle) -> None:
        _copy("DtoH", address(data), source, data.size, stream)

    def copy(self, target: int, source: int, size: int, stream: Handle) -> None:
        _copy("DtoD", target, source, size, stream)

    def launch(
        self,
        function: Handle,
        grid: Extents,
        block: Extents,
        shared_bytes: int,
        args: Sequence[int | np.generic],
        stream: Handle,
    ) -> None:
        numbers = (x if isinstance(x, int) else int.from_bytes(x.tobytes(), "little") for x in args)
        words = (c_uint64 * len(args))(*numbers)
        start = ctypes.addressof(words)
        table = (c_void_p * len(args))(*range(start, start + 8 * len(args), 8))
        call("cuLaunchKernel", function, *grid, *block, shared_bytes, stream, table, None)


def primary_context(ordinal: int) -> Context:
    return _Context(ordinal)
