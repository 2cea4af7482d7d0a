"""One program on CUDA devices: compiled for each, loaded into each, and launched on a stream."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache

import numpy as np

from tensorir.artifact.device_program import DeviceProgram, Launch
from tensorir.errors import BuildError, KernelError
from tensorir.ir import Buffer
from tensorir.runtime.call.signature import wrong
from tensorir.runtime.cuda import libcuda, with_ctypes
from tensorir.runtime.cuda.binary import Binary
from tensorir.runtime.cuda.driver import Context, Extents, Handle, chosen_driver
from tensorir.runtime.cuda.pool import Pool
from tensorir.runtime.gpu.arrays import PER_THREAD_STREAM, Operand, Streams, cuda_operands
from tensorir.runtime.gpu.device import Bytes
from tensorir.runtime.gpu.hardware import TimedDevice
from tensorir.runtime.gpu.host import require_shared

# A kernel must ask for more than 48 KiB. The margin is for the compiler's padding.
USUAL_SHARED_BYTES = 47 << 10


class _Gpu:
    """What all programs share of one device."""

    def __init__(self, primary_context: Callable[[int], Context], ordinal: int) -> None:
        self.name, self.capability, self.max_shared_bytes = libcuda.properties(ordinal)
        self.context = primary_context(ordinal)
        self.pool = Pool(self.context)
        self.unused_modules: list[Handle] = []


_gpus = cache(_Gpu)
_starting = threading.Lock()  # `cache` alone would let two threads each make one.


class _Module:
    """A program, loaded into a device."""

    def __init__(self, gpu: _Gpu, image: bytes) -> None:
        self.gpu = gpu
        self._lock = threading.Lock()
        self._functions: dict[str, tuple[Handle, int]] = {}  # with the dynamic bytes it may have
        gpu.context.push()
        try:
            self._unload_unused()
            self._handle = gpu.context.load(image)
        finally:
            gpu.context.pop()
        # The collector can strike in the middle of any call, so it must not call the driver.
        weakref.finalize(self, gpu.unused_modules.append, self._handle)

    def _unload_unused(self) -> None:
        with suppress(IndexError):
            while True:
                module = self.gpu.unused_modules.pop()
                libcuda.wait_for_all()
                self.gpu.context.unload(module)

    def function(self, launch: Launch, dynamic_bytes: int) -> Handle:
        function, allowed = self._functions.get(launch.kernel, (None, -1))
        if dynamic_bytes <= allowed:
            return function
        gpu = self.gpu
        require_shared(launch, dynamic_bytes, gpu.max_shared_bytes, gpu.name)
        with self._lock:
            function, allowed = self._functions.get(launch.kernel, (None, -1))
            if function is None:
                function = gpu.context.function(self._handle, launch.kernel)
            needed = max(dynamic_bytes, allowed)
            if needed + launch.static_shared_bytes > USUAL_SHARED_BYTES:
                gpu.context.allow_shared(function, needed)
            self._functions[launch.kernel] = function, needed
        return function


class CudaBackend:
    def __init__(self, program: DeviceProgram, exported: Binary | None = None) -> None:
        """With the binary of an `exported` module, nothing is ever compiled."""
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
                driver = chosen_driver(to_run=False)
                self._binaries[arch] = driver.compile_source(self._source, arch)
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
                    with _starting:
                        driver = with_ctypes if self._is_exported else chosen_driver(to_run=True)
                        gpu = _gpus(driver.primary_context, ordinal)
                    self._modules[ordinal] = _Module(gpu, self._image(gpu))
        return self._modules[ordinal]

    def _image(self, gpu: _Gpu) -> bytes:
        """Machine code runs on later GPUs of its generation, and PTX on all later ones."""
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
            raise wrong(param, expected, f"one on GPU {other}")
    return ordinal


def device_name() -> str:
    libcuda.device_count()
    chosen_driver(to_run=True)
    return libcuda.properties(libcuda.current_device()).name


class _Device:
    """For one call. While it is entered the context is pushed, and its work is ordered after what
    the other streams had queued and before what they queue next."""

    def __init__(self, find_module: Callable[[], _Module], streams: Streams) -> None:
        self._find_module, self._streams = find_module, streams

    def __enter__(self) -> _Device:
        self._module = self._find_module()
        self._context, self._pool = self._module.gpu.context, self._module.gpu.pool
        wanted, of_arrays = self._streams
        self._context.push()
        try:
            self._stream, self._number = self._context.stream(wanted)
            self._others = {wanted, *of_arrays} - {self._number}
            for other in self._others:
                libcuda.order(other, self._number)
        except BaseException:
            self._context.pop()
            raise
        is_per_thread = self._number == PER_THREAD_STREAM
        self._queue = threading.current_thread() if is_per_thread else self._number
        return self

    def __exit__(self, *error: object) -> None:
        try:
            for other in self._others:
                libcuda.order(self._number, other)
        finally:
            self._context.pop()

    def allocate(self, size: int, name: str) -> int:
        return self._pool.take(self._queue, size, name)

    def free(self, memory: int) -> None:
        self._pool.give(self._queue, memory)

    def upload(self, memory: int, data: Bytes) -> None:
        self._context.upload(memory, data, self._stream)
        libcuda.wait(self._number)  # Page-locked bytes are read later, when they may be gone.

    def download(self, data: Bytes, memory: int) -> None:
        self._context.download(data, memory, self._stream)
        libcuda.wait(self._number)

    def copy(self, target: int, source: int, size: int) -> None:
        self._context.copy(target, source, size, self._stream)

    def launch(
        self,
        launch: Launch,
        grid: Extents,
        dynamic_shared_bytes: int,
        args: Sequence[int | np.generic],
    ) -> None:
        try:
            function = self._module.function(launch, dynamic_shared_bytes)
            self._context.launch(
                function, grid, launch.block, dynamic_shared_bytes, args, self._stream
            )
        except libcuda.CudaError as error:
            cause = f'"{launch.kernel}" could not be launched: {error.cause}'
            raise KernelError(cause, hint=error.hint) from None

    def time(self, work: Callable[[], None]) -> float:
        with libcuda.event(self._number) as start:
            work()
            with libcuda.event(self._number) as end:
                return libcuda.seconds_between(start, end)
