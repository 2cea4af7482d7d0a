"""The calls that both drivers make straight to NVIDIA's library: queries, events and waits.

pycuda cannot ask where a pointer is, name an error's code, or touch a stream that another library
made. Some releases of cuda-bindings say that every pointer is on device 0.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import NamedTuple

from tensorir.errors import KernelError

EMULATE = "kernel.emulate(*args) runs a CUDA kernel on the CPU."
OUT_OF_MEMORY = 2

PROPERTIES = 75, 76, 97  # attributes of a device: major, minor, and the most shared memory
MAX_DYNAMIC_SHARED = 8  # of a function
DEVICE_ORDINAL = 9  # of a pointer
_NO_TIMING = 2  # for an event

_STALE = "NVIDIA's driver may be older than the compiler. Update it, or use an older CUDA."
_FAULT = "The fault may be an earlier kernel's, and CUDA stays unusable in this process. " + EMULATE
_HINTS = {
    "CUDA_ERROR_INVALID_IMAGE": _STALE,
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": _STALE,
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "Its threads need more registers than a block has.",
    "CUDA_ERROR_ILLEGAL_ADDRESS": _FAULT,
    "CUDA_ERROR_MISALIGNED_ADDRESS": _FAULT,
    "CUDA_ERROR_LAUNCH_FAILED": _FAULT,
}


class CudaError(KernelError):
    code = 0


class Properties(NamedTuple):
    name: str
    capability: int  # such as 86
    max_shared_bytes: int  # of a block that asks for more than the usual


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise KernelError(
            "there is no CUDA GPU here: NVIDIA's driver (libcuda.so.1) is not installed",
            hint=EMULATE,
        ) from None


def _text(function: str, code: int) -> str:
    text = c_char_p()
    getattr(_library(), function)(code, byref(text))
    return (text.value or b"").decode(errors="replace")


def failure(function: str, code: int) -> CudaError:
    name = _text("cuGetErrorName", code) or f"CUDA error {code}"
    description = _text("cuGetErrorString", code) or "unknown"
    error = CudaError(f"{function} failed with {name} ({description})", hint=_HINTS.get(name, ""))
    error.code = code
    return error


def code_in(message: str) -> int:
    """The code whose description a message quotes."""
    texts = {code: _text("cuGetErrorString", code) for code in range(1, 1000)}
    quoted = [code for code, text in texts.items() if text and text in message]
    return max(quoted, key=lambda code: len(texts[code]), default=999)  # CUDA_ERROR_UNKNOWN


def call(function: str, *args: object) -> None:
    if code := getattr(_library(), function)(*args):
        raise failure(function, code)


def _integer(function: str, *args: object) -> int:
    result = c_int()
    call(function, byref(result), *args)
    return result.value


@cache
def device_count() -> int:
    """Starts the library. It is an error to have no device."""
    try:
        call("cuInit", 0)
        count = _integer("cuDeviceGetCount")
    except CudaError as error:
        raise KernelError(f"there is no usable CUDA GPU here: {error}", hint=EMULATE) from None
    if not count:
        raise KernelError("there is no CUDA GPU here", hint=EMULATE)
    return count


def current_device() -> int:
    """That of this thread's context, which PyTorch and CuPy set; without one, the first."""
    context = c_void_p()
    call("cuCtxGetCurrent", byref(context))
    return _integer("cuCtxGetDevice") if context else 0


def device_of(address: int) -> int:
    return _integer("cuPointerGetAttribute", DEVICE_ORDINAL, ctypes.c_uint64(address))


def properties(ordinal: int) -> Properties:
    device, name = _integer("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    major, minor, shared = (
        _integer("cuDeviceGetAttribute", attribute, device) for attribute in PROPERTIES
    )
    return Properties(name.value.decode(errors="replace"), 10 * major + minor, shared)


@contextmanager
def event(stream: int, flags: int = 0) -> Iterator[c_void_p]:
    """Marks what has been queued on a stream so far."""
    handle = c_void_p()
    call("cuEventCreate", byref(handle), flags)
    try:
        call("cuEventRecord", handle, c_void_p(stream))
        yield handle
    finally:
        call("cuEventDestroy_v2", handle)


def order(first: int, then: int) -> None:
    """What is queued on one stream from now on waits for what the other has now."""
    with event(first, _NO_TIMING) as mark:
        call("cuStreamWaitEvent", c_void_p(then), mark, 0)


def wait(stream: int) -> None:
    call("cuStreamSynchronize", c_void_p(stream))


def wait_for_all() -> None:
    call("cuCtxSynchronize")


def seconds_between(start: c_void_p, end: c_void_p) -> float:
    milliseconds = ctypes.c_float()
    call("cuEventSynchronize", end)
    call("cuEventElapsedTime", byref(milliseconds), start, end)
    return milliseconds.value / 1000
