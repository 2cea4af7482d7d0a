"""Runs one program on CUDA devices: compiles and loads it for each, and launches on a stream."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from ctypes import c_uint64
from functools import cache

from tensorir.artifact.device_program import DeviceProgram, Launch
from tensorir.errors import BuildError, KernelError
from tensorir.ir import Buffer
from tensorir.ir.arrays import address
from tensorir.runtime.call.signature import mismatch
from tensorir.runtime.cuda import libcuda
from tensorir.runtime.cuda.binary import Binary
from tensorir.runtime.cuda.compilers import chosen_compiler
from tensorir.runtime.cuda.memory_pool import MemoryPool
from tensorir.runtime.gpu.device import Arguments, Bytes, Grid, TimedDevice
from tensorir.runtime.gpu.host_program import require_shared
from tensorir.runtime.gpu.operands import (
    DEFAULT_STREAM,
    PER_THREAD_STREAM,
    Operand,
    Streams,
    cuda_operands,
)

# A kernel must opt in to more than 48 KiB. The margin allows for the compiler's padding.
USUAL_SHARED_BYTES = 47 << 10


class _Gpu:
    """The state of one device, shared by all programs."""

    def __init__(self, ordinal: int) -> None:
        self.name, self.capability, self.max_shared_bytes = libcuda.properties(ordinal)
        self.context = libcuda.PrimaryContext(ordinal)
        self.pool = MemoryPool()
        self.unused_modules: list[c_uint64] = []


_gpus = cache(_Gpu)
_starting = threading.Lock()  # `cache` alone would let two threads each make one.


class _Module:
    """A program, loaded into a device."""

    def __init__(self, gpu: _Gpu, image: bytes) -> None:
        self.gpu = gpu
        self._lock = threading.Lock()
        self._functions: dict[str, tuple[c_uint64, int]] = {}  # with its dynamic shared limit
        with gpu.context:
            self._unload_unused()
            self._handle = libcuda.handle("cuModuleLoadData", image)
        # A finalizer can run in the middle of any call, so it must not call the driver.
        weakref.finalize(self, gpu.unused_modules.append, self._handle)

    def _unload_unused(self) -> None:
        with suppress(IndexError):
            while True:
                module = self.gpu.unused_modules.pop()
                libcuda.wait_for_all()
                libcuda.call("cuModuleUnload", module)

    def function(self, launch: Launch, dynamic_bytes: int) -> c_uint64:
        function, allowed = self._functions.get(launch.kernel, (None, -1))
        if function is not None and dynamic_bytes <= allowed:
            return function
        gpu, name = self.gpu, launch.kernel.encode()
        require_shared(launch, dynamic_bytes, gpu.max_shared_bytes, gpu.name)
        with self._lock:
            function, allowed = self._functions.get(launch.kernel, (None, -1))
            if function is None:
                function = libcuda.handle("cuModuleGetFunction", self._handle, name)
            needed = max(dynamic_bytes, allowed)
            if needed + launch.static_shared_bytes > USUAL_SHARED_BYTES:
                libcuda.call("cuFuncSetAttribute", function, libcuda.MAX_DYNAMIC_SHARED, needed)
            self._functions[launch.kernel] = function, needed
        return function


class CudaBackend:
    def __init__(self, program: DeviceProgram, exported: Binary | None = None) -> None:
        """If `exported` gives the binary of an exported module, nothing is compiled."""
        assert program.target.gpu is not None
        self._source, self._target = program.source, program.target.gpu
        self._lock = threading.RLock()
        self._is_exported = exported is not None
        self._binaries = {self._target.arch: exported} if exported else {}
        self._modules: dict[int, _Module] = {}  # by device

    def binary(self, arch: str = "") -> Binary:
        arch = arch or self._target.arch
        with self._lock:
            if arch not in self._binaries:
                self._binaries[arch] = chosen_compiler().compile_source(self._source, arch)
            return self._binaries[arch]

    def prepare(
        self, params: Mapping[int, Buffer], args: Sequence[object], stream: object
    ) -> tuple[dict[int, Operand], AbstractContextManager[TimedDevice]]:
        operands, streams = cuda_operands(params, args, stream)
        return operands, _Device(lambda: self._module(_ordinal(params, operands)), streams)

    def _module(self, ordinal: int) -> _Module:
        if ordinal not in self._modules:
            with self._lock:
                if ordinal not in self._modules:
                    if not self._is_exported:
                        chosen_compiler(KernelError)
                    with _starting:
                        gpu = _gpus(ordinal)
                    self._modules[ordinal] = _Module(gpu, self._image(gpu))
        return self._modules[ordinal]

    def _image(self, gpu: _Gpu) -> bytes:
        """A cubin runs on later GPUs of the same major version, and PTX on all later GPUs."""
        arch, own = self._target.arch, f"sm_{gpu.capability}"
        built = int(arch.removeprefix("sm_").removesuffix("a"))
        is_older = built < gpu.capability
        if not (self._target.is_pinned or self._is_exported):
            try:
                return self.binary(own).cubin
            except BuildError:
                if not is_older:  # Otherwise the GPU may be newer than the compiler.
                    raise
        if built != gpu.capability and (not is_older or arch.endswith("a")):
            alone = ', or for "cuda" alone' * (not self._is_exported)
            raise KernelError(
                f"a kernel built for {arch} cannot run on {gpu.name}, which is {own}",
                hint=f'Build for "cuda -arch={own}"{alone}. {libcuda.EMULATE}',
            )
        binary = self.binary()
        return binary.cubin if built // 10 == gpu.capability // 10 else binary.ptx.encode() + b"\0"


def _ordinal(params: Mapping[int, Buffer], operands: Mapping[int, Operand]) -> int:
    """The device that the arrays are on."""
    if libcuda.device_count() == 1:
        return 0
    found = {
        params[i]: libcuda.device_of(operand.address)
        for i, operand in operands.items()
        if operand.on_host is None and operand.layout.size
    }
    if not found:
        return libcuda.current_device()
    (first, ordinal), *others = found.items()
    for param, other in others:
        if other != ordinal:
            expected = f'an array on GPU {ordinal}, where "{first.name}" is'
            raise mismatch(param, expected, f"one on GPU {other}")
    return ordinal


def current_device() -> int:
    """The device of a call that has no array on a device."""
    return _ordinal({}, {})


def free_later(ordinal: int, blocks: Iterable[int]) -> None:
    """Free what a call on the default stream allocated and kept. A finalizer may call this."""
    _gpus(ordinal).pool.give_later(DEFAULT_STREAM, blocks)


def device_name() -> str:
    libcuda.device_count()
    chosen_compiler(KernelError)
    return libcuda.properties(libcuda.current_device()).name


class _Device:
    """The device for one call. While it is entered, the context is current. Its work runs after
    what the arrays' streams had queued, and before what they queue next."""

    def __init__(self, find_module: Callable[[], _Module], streams: Streams) -> None:
        self._find_module, self._stream = find_module, streams.wanted
        self._others, self._waits = streams.of_arrays - {self._stream}, streams.has_unknown
        is_per_thread = self._stream == PER_THREAD_STREAM
        self._queue = threading.current_thread() if is_per_thread else self._stream

    def __enter__(self) -> _Device:
        self._module = self._find_module()
        self._context, self._pool = self._module.gpu.context, self._module.gpu.pool
        self._context.__enter__()
        try:
            for other in self._others:
                libcuda.order(other, self._stream)
        except BaseException:
            self._context.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            for other in self._others:
                libcuda.order(self._stream, other)
            if self._waits:  # The library may read or reuse the memory as soon as the call returns.
                libcuda.wait(self._stream)
        finally:
            self._context.__exit__()

    def allocate(self, size: int, name: str) -> int:
        return self._pool.take(self._queue, size, name)

    def free(self, memory: int) -> None:
        self._pool.give(self._queue, memory)

    def upload(self, memory: int, data: Bytes) -> None:
        libcuda.copy("HtoD", memory, address(data), data.size, self._stream)
        libcuda.wait(self._stream)  # Page-locked data is read asynchronously, and may be freed.

    def download(self, data: Bytes, memory: int) -> None:
        libcuda.copy("DtoH", address(data), memory, data.size, self._stream)
        libcuda.wait(self._stream)

    def copy(self, target: int, source: int, size: int) -> None:
        libcuda.copy("DtoD", target, source, size, self._stream)

    def launch(self, launch: Launch, grid: Grid, dynamic_bytes: int, args: Arguments) -> None:
        try:
            function = self._module.function(launch, dynamic_bytes)
            libcuda.launch(function, (*grid, *launch.block, dynamic_bytes), self._stream, args)
        except libcuda.CudaError as error:
            cause = f'"{launch.kernel}" could not be launched: {error.cause}'
            raise KernelError(cause, hint=error.hint) from None

    def time(self, work: Callable[[], None]) -> float:
        with libcuda.event(self._stream) as start:
            work()
            with libcuda.event(self._stream) as end:
                return libcuda.seconds_between(start, end)
