"""Emit the host code of an exported CUDA module. It loads libcuda on the first call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorir import ir
from tensorir.artifact.device_program import STATUS_WORDS, BoundsCheck, DeviceProgram, Launch
from tensorir.codegen.export.argument_checks import Arguments
from tensorir.codegen.export.reporting import Reporting, load, null, text
from tensorir.codegen.llvm import arithmetic
from tensorir.codegen.llvm.aliasing import PointerUse
from tensorir.codegen.llvm.frame import Frame, Program
from tensorir.codegen.llvm.stmts import Statements
from tensorir.codegen.llvm.writer import Function, Module, Value, when
from tensorir.ir import HANDLE, INT32, INT64, DType, IRModule, PrimFunc, Var
from tensorir.lowering.common.widen import Widener
from tensorir.runtime.cpu.abi import MAX_ALLOCATION, Failure, Outcome, Status
from tensorir.runtime.cuda import libcuda
from tensorir.runtime.cuda.backend import USUAL_SHARED_BYTES
from tensorir.runtime.cuda.binary import Binary

_MAX_DEVICES = 64
_DRIVER_FUNCTIONS = (
    *("cuInit", "cuGetErrorName", "cuPointerGetAttribute", "cuDeviceGet", "cuDeviceGetAttribute"),
    *("cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"),
    *("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuLaunchKernel"),
    *("cuMemAllocAsync", "cuMemFreeAsync", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"),
    "cuStreamSynchronize",
)
_GLOBALS = f"""
@driver = internal global [{len(_DRIVER_FUNCTIONS)} x ptr] zeroinitializer
@driver.status = internal global i32 -1 ; cuInit's result, or -1 without libcuda
@driver.lock = internal global [128 x i8] zeroinitializer, align 16
@no.failure = internal constant [{STATUS_WORDS} x i64] zeroinitializer
define internal i32 @not.supported() #0 {{
  ret i32 801
}}
"""


def _driver(code: Function, name: str, *args: Value | str) -> Value:
    function = load(HANDLE, Value(code, HANDLE, "@driver"), 8 * _DRIVER_FUNCTIONS.index(name))
    return code.call(INT32, function.text, args)


def _checked(frame: Frame, name: str, *args: Value | str, doing: str = "") -> None:
    status = arithmetic.cast(INT64, _driver(frame.code, name, *args))
    frame.require(status.compare("==", 0), Failure.DEVICE, doing or name, status)


def _asked(frame: Frame, dtype: DType, name: str, *args: Value | str) -> Value:
    """Call a driver function that returns its result through its first parameter."""
    answer = frame.code.alloca("i64", "answer")
    _checked(frame, name, answer, *args)
    return load(dtype, answer)


def _word(pointer: Value, position: int) -> Value:
    return pointer.code.value(HANDLE, f"getelementptr i64, {pointer}, i64 {position}")


def _error_name(code: Function, status: Value) -> Value:
    answer, unknown = code.alloca("ptr", "name"), text(code, "an unknown error")
    is_known = _driver(code, "cuGetErrorName", status, answer).compare("==", 0)
    return is_known.select(load(HANDLE, answer), unknown)


class CudaBackend:
    """`@devices` has one row per GPU: its context, set when loading is done, then its kernels."""

    def __init__(self, output: Module, program: DeviceProgram, binary: Binary) -> None:
        self._program = program
        functions = {name: host.func for name, host in program.functions.items()}
        uses = dict.fromkeys(functions, PointerUse(frozenset(), 1, True))
        self._frames = Program(IRModule(functions), output, uses)
        self._row = f"[{len(program.launches) + 1} x ptr]"
        output.support.add("failure")
        devices = f"@devices = internal global [{_MAX_DEVICES} x {self._row}] zeroinitializer"
        output.definitions += [_GLOBALS, devices]
        images = output.constant(binary.cubin), output.constant(binary.ptx.encode() + b"\0")
        self._load = self._write_load(next(iter(functions.values())), *images)

    def start(self, code: Function) -> None:
        library = code.call_c(HANDLE, "dlopen", text(code, "libcuda.so.1"), "i32 2")  # RTLD_NOW
        with when(library.compare("!=", null(code))):
            for position, name in enumerate(_DRIVER_FUNCTIONS):
                found = code.call_c(HANDLE, "dlsym", library, text(code, name))
                missing = Value(code, HANDLE, "@not.supported")
                function = found.compare("==", null(code)).select(missing, found)
                code.emit(f"store {function}, {_word(Value(code, HANDLE, '@driver'), position)}")
            code.emit(f"store {_driver(code, 'cuInit', 'i32 0')}, ptr @driver.status")

    def check(self, code: Reporting) -> None:
        status = code.value(INT32, "load i32, ptr @driver.status")
        code.refuse(status < 0, Status.UNSUPPORTED, libcuda.NO_DRIVER)
        with when(failed := status > 0):
            form = "there is no usable CUDA GPU here: cuInit failed with %s"
            code.refuse(failed, Status.UNSUPPORTED, form, _error_name(code, status))

    def alignments(self, name: str) -> Mapping[Var, int]:
        host = self._program.functions[name]
        return {
            buffer.data: max(host.alignments.get(buffer.data, 1), buffer.dtype.scalar.bytes)
            for buffer in host.func.buffers
        }

    def run(self, code: Reporting, name: str, args: Arguments, outcome: Value) -> Sequence[Value]:
        stream, ordinal = code.register(HANDLE, "stream"), _ordinal(code, args)
        row = code.value(HANDLE, f"getelementptr {self._row}, ptr @devices, {ordinal}")
        code.call_c(INT32, "pthread_mutex_lock", "ptr @driver.lock")
        status = code.call(INT32, self._load, [outcome, ordinal, row])
        code.call_c(INT32, "pthread_mutex_unlock", "ptr @driver.lock")
        with when(status.compare("==", 0)):
            host = self._write_host(name, list(args.inputs))
            code.call(INT32, host, [outcome, row, stream, *args.inputs.values()])
        message, kind = load(HANDLE, outcome), load(INT64, outcome, Outcome.kind.offset)
        detail = load(INT32, outcome, Outcome.details.offset)
        form = "a kernel built for %s cannot run on this GPU, which is sm_%d"
        is_unfit = kind.compare("==", Failure.ARCHITECTURE.value)
        code.refuse(is_unfit, Status.UNSUPPORTED, form, message, detail)
        with when(failed := kind.compare("==", Failure.DEVICE.value)):
            error = _error_name(code, detail)
            code.refuse(failed, Status.DEVICE_FAILED, "%s failed with %s", message, error)
        return [stream]

    def _frame(self, func: PrimFunc, hint: str) -> Frame:
        return Frame(self._frames, func, self._frames.output.symbol(hint))

    def _in_context(self, frame: Frame, context: Value, inner: Frame, *args: Value) -> None:
        _checked(frame, "cuCtxPushCurrent_v2", context)
        status = frame.code.call(INT32, inner.code.symbol, [frame.outcome, *args])
        _driver(frame.code, "cuCtxPopCurrent_v2", frame.code.alloca("ptr", "popped"))
        frame.pass_on(status)

    def _write_load(self, func: PrimFunc, cubin: str, ptx: str) -> str:
        """Emit `load(outcome, ordinal, row)`, which fills in a GPU's row on first use."""
        frame = self._frame(func, "load")
        code, arch = frame.code, self._program.target.arch
        ordinal, row = code.register(INT32, "ordinal"), code.register(HANDLE, "row")
        with when(load(HANDLE, row).compare("==", null(code))):
            device = _asked(frame, INT32, "cuDeviceGet", ordinal)
            major, minor, shared = (
                _asked(frame, INT32, "cuDeviceGetAttribute", f"i32 {attribute}", device)
                for attribute in libcuda.PROPERTIES
            )
            # Machine code runs on later GPUs of its generation, and PTX on all later ones.
            own, built = major * 10 + minor, int(arch.removeprefix("sm_").removesuffix("a"))
            fits = own.compare("==" if arch.endswith("a") else ">=", built)
            frame.require(fits, Failure.ARCHITECTURE, arch, arithmetic.cast(INT64, own))
            images = Value(code, HANDLE, cubin), Value(code, HANDLE, ptx)
            image = major.compare("==", built // 10).select(*images)
            context = _asked(frame, HANDLE, "cuDevicePrimaryCtxRetain", device)
            self._in_context(frame, context, self._write_lookups(func), row, image, shared)
            code.emit(f"store {context}, {row}")
        frame.finish(ordinal, row)
        return code.symbol

    def _write_lookups(self, func: PrimFunc) -> Frame:
        frame = self._frame(func, "look_up")
        code = frame.code
        row, image = code.register(HANDLE, "row"), code.register(HANDLE, "image")
        shared = code.register(INT32, "shared")
        module = _asked(frame, HANDLE, "cuModuleLoadData", image)
        for position, launch in enumerate(self._program.launches, 1):
            name = text(code, launch.kernel)
            function = _asked(frame, HANDLE, "cuModuleGetFunction", module, name)
            code.emit(f"store {function}, {_word(row, position)}")
            dynamic, static = launch.dynamic_shared_bytes, launch.static_shared_bytes
            if not isinstance(dynamic, ir.IntImm):
                allowed = shared - (static and static + 1024)  # NVRTC may have added padding.
            elif dynamic.value + static > USUAL_SHARED_BYTES:
                allowed = shared.like(dynamic.value)
            else:
                continue
            attribute = f"i32 {libcuda.MAX_DYNAMIC_SHARED}"
            doing = f'requesting shared memory for "{launch.kernel}"'
            _checked(frame, "cuFuncSetAttribute", function, attribute, allowed, doing=doing)
        frame.finish(row, image, shared)
        return frame

    def _write_host(self, name: str, inputs: Sequence[Var]) -> str:
        """Emit `host(outcome, row, stream, inputs...)`. It always frees memory and pops context."""
        func = self._program.functions[name].func
        steps = _Steps(self._frame(func, "steps"), self._program, inputs)
        frames = self._frame(func, "host"), self._frame(func, "holding")
        (outer, inner), parameters = frames, []
        for frame in frames:
            values = [frame.code.register(HANDLE, hint) for hint in ("row", "stream")]
            parameters.append(values + [frame.code.register(x.dtype, x.name) for x in inputs])

        code, layout = inner.code, f"[{steps.held_count} x ptr]"
        held, stream = code.alloca(layout, "held"), parameters[1][1]
        code.emit(f"store {layout} zeroinitializer, {held}")
        status = code.call(INT32, steps.code.symbol, [inner.outcome, held, *parameters[1]])
        for position in range(steps.held_count):
            _release(_word(held, position), stream)
        inner.pass_on(status)

        self._in_context(outer, load(HANDLE, parameters[0][0]), inner, *parameters[0])
        for frame, values in zip(frames, parameters, strict=True):
            frame.finish(*values)
        return outer.code.symbol


def _ordinal(code: Reporting, args: Arguments) -> Value:
    """Emit code that finds the device that the arrays are on."""
    found, answer = code.alloca("i32", "ordinal"), code.alloca("i32", "answer")
    code.emit(f"store i32 -1, {found}")
    for array in args.arrays:
        with when(array.is_filled):
            attribute = f"i32 {libcuda.DEVICE_ORDINAL}"
            status = _driver(code, "cuPointerGetAttribute", answer, attribute, array.data)
            form = "an array in a CUDA device's memory"
            args.refuse(array.buffer, status.compare("!=", 0), form)
            own, others = load(INT32, answer), load(INT32, found)
            form = f"an array on one of the first {_MAX_DEVICES} GPUs, but got one on GPU %d"
            args.refuse(array.buffer, own.view("uint32") >= _MAX_DEVICES, form, own)
            form = "an array on GPU %d, where the others are, but got one on GPU %d"
            args.refuse(array.buffer, (others >= 0) & others.compare("!=", own), form, others, own)
            code.emit(f"store {own}, {found}")
    return load(INT32, found).intrinsic("smax", 0)


def _release(slot: Value, stream: Value) -> None:
    code, memory = slot.code, load(HANDLE, slot)
    with when(memory.compare("!=", null(code))):
        _driver(code, "cuMemFreeAsync", memory, stream)
        code.emit(f"store ptr null, {slot}")


class _Steps(Statements):
    """Emits `steps(outcome, held, row, stream, inputs...)`, the native form of `HostProgram`.

    `held` lists the device memory to free: the status buffer, and then each temporary.
    """

    def __init__(self, frame: Frame, program: DeviceProgram, inputs: Sequence[Var]) -> None:
        super().__init__(frame, in_parallel=True)
        code, host = frame.code, program.functions[frame.func.name]
        self._program, self._own, self._all = program, host.launches, program.launches
        self._held, self._row, self._stream = (code.register(HANDLE, x) for x in "hrs")
        self._widener = Widener(host.func)
        self.held_count = 1
        for var in inputs:
            frame.define(var, code.register(var.dtype, var.name))
        parameters = [self._held, self._row, self._stream, *frame.values.values()]
        reports = any(launch.reports for launch in host.launches.values())
        size = code.constant(8 * STATUS_WORDS, INT64)
        if reports:
            status = self._hold(self._held, size, "status")
            _checked(frame, "cuMemcpyHtoDAsync_v2", status, "ptr @no.failure", size, self._stream)
        self.body(host.func.body)
        if reports:
            words = code.alloca(f"[{STATUS_WORDS} x i64]", "status")
            _checked(frame, "cuMemcpyDtoHAsync_v2", words, status, size, self._stream)
            _checked(frame, "cuStreamSynchronize", self._stream)
            number, *details = (load(INT64, words, 8 * i) for i in range(STATUS_WORDS))
            for position, check in enumerate(program.checks, 1):
                kind = Failure.BOUNDS if isinstance(check, BoundsCheck) else Failure.ASSERTION
                frame.require(number.compare("!=", position), kind, str(check), *details)
        frame.finish(*parameters)

    def body(self, body: ir.Body) -> None:
        slots = []
        with self.frame.scope():
            for stmt in body:
                if isinstance(stmt, ir.For) and stmt.id in self._own:
                    self._start(self._own[stmt.id])
                elif isinstance(stmt, ir.Allocate):
                    slots.append(_word(self._held, self.held_count))
                    self.held_count += 1
                    self._allocate_in(slots[-1], stmt.buffer)
                else:
                    self.statement(stmt)
        for slot in slots:
            _release(slot, self._stream)

    def _size(self, size: ir.Expr) -> Value:
        exact = self._widener.exact(size) if size.is_index else size
        return arithmetic.cast(INT64, self._value(exact))

    def _allocate_in(self, slot: Value, buffer: ir.Buffer) -> None:
        size = self.frame.size(buffer.dtype.bytes, map(self._size, buffer.shape))
        self.frame.define(buffer.data, self._hold(slot, size.intrinsic("smax", 1), buffer.name))

    def _hold(self, slot: Value, size: Value, name: str) -> Value:
        self.frame.require(size.compare("<=", MAX_ALLOCATION), Failure.MEMORY, name, size)
        answer = self.code.alloca("ptr", "memory")
        doing = f'allocating "{name}"'
        _checked(self.frame, "cuMemAllocAsync", answer, size, self._stream, doing=doing)
        self.code.emit(f"store {(memory := load(HANDLE, answer))}, {slot}")
        return memory

    def _start(self, launch: Launch) -> None:
        frame, code, gpu = self.frame, self.code, self._program.target.gpu
        assert gpu is not None
        x, y, z = grid = [self._size(extent) for extent in launch.grid]
        with when((x > 0) & (y > 0) & (z > 0)):
            shared = self._size(launch.dynamic_shared_bytes).intrinsic("smax", 0)
            limits = [*gpu.max_grid, gpu.max_shared_bytes - launch.static_shared_bytes]
            units = [*(f"blocks along blockIdx.{axis}" for axis in "xyz"), "bytes of shared memory"]
            for value, limit, unit in zip([*grid, shared], limits, units, strict=True):
                message = f'"{launch.kernel}" needs more than {limit:,} {unit} for these arguments'
                frame.require(value.compare("<=", limit), Failure.ASSERTION, message)
            values = [frame.lookup(arg) for arg in launch.args]
            values += [load(HANDLE, self._held)] if launch.reports else []
            table = code.alloca(f"[{len(values)} x ptr]", "arguments")
            for position, value in enumerate(values):
                cell = code.alloca("i64", "argument")
                code.emit(f"store {arithmetic.to_stored(value)}, {cell}")
                code.emit(f"store {cell}, {_word(table, position)}")
            position = next(i for i, other in enumerate(self._all, 1) if other is launch)
            _checked(
                frame,
                "cuLaunchKernel",
                load(HANDLE, self._row, 8 * position),
                *(arithmetic.cast(INT32, extent) for extent in grid),
                *(f"i32 {extent}" for extent in launch.block),
                *(arithmetic.cast(INT32, shared), self._stream, table, null(code)),
                doing=f'launching "{launch.kernel}"',
            )
