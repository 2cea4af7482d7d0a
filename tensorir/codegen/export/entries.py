"""Emit the C entry points that the header declares, for the architecture's baseline CPU."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Protocol

from tensorir.codegen.export.argument_checks import Arguments
from tensorir.codegen.export.features import feature_tests
from tensorir.codegen.export.reporting import Reporting, literal, load, null, text
from tensorir.codegen.llvm import arithmetic, tiles
from tensorir.codegen.llvm.frame import Program
from tensorir.codegen.llvm.writer import Function, Module, Value, llvm_type, when
from tensorir.ir import BOOL, HANDLE, INT32, INT64, VOID, Var
from tensorir.runtime import Signature
from tensorir.runtime.cpu.abi import C_VERSION, Failure, Outcome, Status, wide
from tensorir.runtime.cpu.thread_pool import MAX_THREADS
from tensorir.target import Target

CHECK = "tensorir_ready"  # It is private, so that no other library can interpose it.


class Backend(Protocol):
    """The parts of the entry points that differ between CPU and CUDA modules."""

    def start(self, code: Function) -> None:
        """Emit the initialization that runs once per process."""

    def check(self, code: Reporting) -> None:
        """Emit the check that this machine can run the module."""

    def alignments(self, name: str) -> Mapping[Var, int]: ...

    def run(self, code: Reporting, name: str, args: Arguments, outcome: Value) -> Sequence[Value]:
        """Emit the call. Returns the extra C parameters that follow the function's own."""


def write_entries(
    output: Module, backend: Backend, functions: Mapping[str, Signature]
) -> dict[str, str]:
    """Emit all entry points; return each function's. The three common ones are "tensorir_*"."""
    own = {name: _write_entry(output, backend, name, functions[name]) for name in functions}
    _write_check(output, backend)
    _write_set_threads(output)
    version = Function(output, "@tensorir_abi_version")
    version.emit(f"ret i32 {C_VERSION}")
    version.finish(internal=False)
    return own


def _write_entry(output: Module, backend: Backend, name: str, signature: Signature) -> str:
    code = Reporting(output, output.symbol("entry"))
    status = code.call(INT32, f"@{CHECK}", [code.error])
    with when(status.compare("!=", 0)):
        code.leave(status)
    args = Arguments(code, signature, backend.alignments(name))
    layout = f"[{ctypes.sizeof(Outcome) // 8} x i64]"
    outcome = code.alloca(layout, "outcome")
    code.emit(f"store {layout} zeroinitializer, {outcome}")
    more = backend.run(code, name, args, outcome)
    _report(code, literal(name), outcome)
    code.succeed(*args.parameters, *more)
    return code.symbol.removeprefix("@")


def _report(code: Reporting, name: str, outcome: Value) -> None:
    """Emit code that reports a kernel's failure, with the same text as `Failure.error`."""
    message, kind = load(HANDLE, outcome), load(INT64, outcome, Outcome.kind.offset)
    first, second = (load(INT64, outcome, Outcome.details.offset + 8 * i) for i in range(2))

    def report(failure: Failure, form: str, *values: Value) -> None:
        code.refuse(kind.compare("==", failure.value), Status.KERNEL_FAILED, form, *values)

    report(Failure.BOUNDS, "%s: the index is %lld, and the extent is %lld", message, first, second)
    report(Failure.MEMORY, f'"{name}" could not allocate %lld bytes for "%s"', first, message)
    report(Failure.ASSERTION, f'an assertion failed in "{name}": %s', message)


def _write_check(output: Module, backend: Backend) -> None:
    start = Function(output, output.symbol("start"))
    backend.start(start)
    start.emit("ret i32 0")
    start.finish(internal=True)
    output.definitions.append("@once = internal global i64 0")
    code = Reporting(output, f"@{CHECK}")
    code.call_c(INT32, "pthread_once", "ptr @once", f"ptr {start.symbol}")
    backend.check(code)
    code.succeed()
    public = Reporting(output, "@tensorir_check")
    public.leave(public.call(INT32, code.symbol, [public.error]))
    public.succeed()


def _write_set_threads(output: Module) -> None:
    code = Reporting(output, "@tensorir_set_threads")
    count = code.register(INT32, "count")
    form = f"the number of threads must be from 1 to {MAX_THREADS}, but is %d"
    code.refuse((count < 1) | (count > MAX_THREADS), Status.BAD_ARGUMENT, form, count)
    if "pool" in output.support:
        code.call_c(VOID, "tensorir1_choose_threads", count)
    code.succeed(count)


class CpuBackend:
    def __init__(self, target: Target, functions: Mapping[str, Signature]) -> None:
        self._target, self._functions = target, functions

    def start(self, code: Function) -> None:
        """Emit code that lists the missing CPU features in `@lacking`."""
        output, target = code.module, self._target
        tests = feature_tests(code, target.arch, target.features)
        size = sum(len(name) + 2 for name in tests) + 3
        output.definitions.append(f"@lacking = internal global [{size} x i8] zeroinitializer")
        for name, is_present in tests.items():
            with when(~is_present):
                code.call_c(HANDLE, "strcat", "ptr @lacking", text(code, f", {name}"))
        if "workspace" in output.support:
            code.call_c(VOID, "tensorir_start_workspace")

    def check(self, code: Reporting) -> None:
        lacks = code.value(INT32, f"zext i8 {code.raw('load i8, ptr @lacking')} to i32") > 0
        listed = code.value(HANDLE, "getelementptr i8, ptr @lacking, i64 2")
        form = f"it was built for {self._target.machine.cpu} and may use %s, which this CPU lacks"
        code.refuse(lacks, Status.UNSUPPORTED, f"the module cannot run here: {form}", listed)
        if "tiles" in code.module.support:
            form = f"the module cannot run here: {literal(tiles.REFUSAL)}"
            code.refuse(~tiles.is_permitted(code), Status.UNSUPPORTED, form)
        if "pool" in code.module.support:
            is_set = code.call_c(BOOL, "tensorir1_start_pool")
            form = f"TENSORIR_NUM_THREADS must be a number from 1 to {MAX_THREADS}"
            code.refuse(~is_set, Status.KERNEL_FAILED, form)

    def alignments(self, name: str) -> Mapping[Var, int]:
        return {}

    def run(self, code: Reporting, name: str, args: Arguments, outcome: Value) -> Sequence[Value]:
        returns = self._functions[name].returns
        result = [] if returns is VOID else [code.alloca(llvm_type(returns), "result")]
        passed = [outcome, *args.inputs.values(), *result]
        types = ", ".join(llvm_type(value.dtype) for value in passed)
        code.module.definitions.append(f"declare i32 {Program.symbol(name)}({types})")
        status = code.call(INT32, Program.symbol(name), passed)
        if not result:
            return []
        wanted = code.register(HANDLE, "result")
        with when(status.compare("==", 0) & wanted.compare("!=", null(code))):
            value = arithmetic.cast(wide(returns), load(returns, result[0]))
            code.emit(f"store {value}, {wanted}")
        return [wanted]
