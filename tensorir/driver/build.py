"""`lower` and `build`: compiling a program into a callable kernel."""

from __future__ import annotations

import warnings
from functools import partial
from importlib import import_module

from tensorir.analysis.in_place import is_safe_in_place
from tensorir.analysis.scoping import stray_name
from tensorir.artifact import cache, device_json
from tensorir.artifact.device_program import DeviceProgram
from tensorir.artifact.package import Package
from tensorir.codegen.c import write_program
from tensorir.codegen.llvm import CpuProgram, compile_module, load_program
from tensorir.driver.captured_warnings import captured_warnings
from tensorir.driver.explain import explain as explain_build
from tensorir.errors import BuildError
from tensorir.ir import Buffer, IRModule, PrimFunc, as_module
from tensorir.lowering.accelerator import Lowered, lower_for_accelerator
from tensorir.lowering.cpu import lower_function
from tensorir.lowering.gpu import lower_for_gpu
from tensorir.runtime import Kernel
from tensorir.runtime.call.kernel import CompilerHooks, aliases_of
from tensorir.runtime.gpu_kernel import GpuKernel
from tensorir.simulate import open_emulator
from tensorir.simulate.accelerator import SimulatedKernel
from tensorir.target import Target, TargetSpec
from tensorir.target.accelerator import Accelerator


def lower(
    mod: IRModule | PrimFunc, target: TargetSpec = "llvm", *, check_bounds: bool = True
) -> IRModule:
    """Lower a program to the code generator's input: flat buffers, vector statements, no blocks."""
    module, machine = as_module(mod, BuildError), Target(target)
    if machine.accelerator:
        found = _for_accelerator(module, machine.accelerator, check_bounds)
        return IRModule({name: lowered.func for name, lowered in found.items()}, module.attrs)
    _require_defined(module)
    passes = lower_for_gpu if machine.gpu else lower_function
    lowered = {
        name: passes(func, module, machine, check_bounds)
        for name, func in module.functions.items()
        if not (machine.gpu and func.private)  # Neither a kernel nor Python can call it.
    }
    return IRModule(lowered, module.attrs)


def _require_defined(module: IRModule) -> None:
    for func in module.functions.values():
        if (name := stray_name(func)) is not None:
            raise BuildError(f"{func.name} uses {name.name}, which is not defined")


def _for_accelerator(
    module: IRModule, machine: Accelerator, check_bounds: bool
) -> dict[str, Lowered]:
    _require_defined(module)
    return {
        name: lower_for_accelerator(func, module, machine, check_bounds)
        for name, func in module.functions.items()
    }


def build(
    mod: IRModule | PrimFunc, target: TargetSpec = "llvm", *, check_bounds: bool = True
) -> Kernel:
    """Compile a program, or load it from the cache. With `check_bounds` off, accesses that cannot
    be proved in bounds get no run-time check."""
    module, machine = as_module(mod, BuildError), Target(target)
    if machine.accelerator:
        lowered = _for_accelerator(module, machine.accelerator, check_bounds)
        return SimulatedKernel(lowered, machine.accelerator, partial(build, check_bounds=False))

    def export(path: object, name: str | None, entry: str | None) -> None:
        facts = {"entry": entry, "aliases": aliases, "in_place": _in_place(module, program)}
        # Imported on first use, since few builds are exported.
        import_module("tensorir.codegen.export").export_library(program, path, name, facts)

    may_alias = partial(is_safe_in_place, module)
    explain = partial(explain_build, module, target=machine, check_bounds=check_bounds)
    aliases, messages = aliases_of(module), list[str]()
    try:
        program = _program(module, machine, check_bounds, messages)
    finally:
        for message in messages:
            warnings.warn(message, stacklevel=3)
    if isinstance(program, DeviceProgram):
        kernel: Kernel = GpuKernel(program, may_alias, open_emulator)
    else:
        kernel = load_program(program, may_alias)
    return kernel._with(aliases, CompilerHooks(explain, export))


def _in_place(module: IRModule, program: CpuProgram | DeviceProgram) -> list[tuple[str, int, int]]:
    """The (function, input, output) triples for which the same array may be passed as both."""
    if isinstance(program, DeviceProgram):
        outputs = {name: host.written for name, host in program.functions.items()}
    else:
        outputs = {name: x.signature.written for name, x in program.interface.functions.items()}
    return [
        (name, source, output)
        for name, written in outputs.items()
        for source, param in enumerate(module[name].params)
        for output in sorted(written)
        if source not in written
        and isinstance(param, Buffer)
        and param.dtype is module[name].params[output].dtype
        and is_safe_in_place(module, name, source, output)
    ]


def _program(
    module: IRModule, target: Target, check_bounds: bool, messages: list[str]
) -> CpuProgram | DeviceProgram:
    """Compile, or read the cache. The build's warnings are appended to `messages`."""
    machine = target.kind, target.machine, sorted(target.features), target.num_cores, target.gpu
    entry = cache.Entry(module, machine, bool(check_bounds))
    if package := entry.read():
        messages += package.contents["warnings"]
        if target.gpu:
            return device_json.from_json(package.contents, target, package.blobs["source"].decode())
        return CpuProgram.from_package(package, target)

    with captured_warnings(messages):
        lowered = lower(module, target, check_bounds=check_bounds)
    program = (
        write_program(lowered, target) if target.gpu else compile_module(lowered, target, module)
    )
    if entry.is_enabled:
        contents, blobs = (
            (device_json.to_json(program), {"source": program.source.encode()})
            if isinstance(program, DeviceProgram)
            else program.to_package()
        )
        entry.write(Package({**contents, "warnings": messages}, blobs))
    return program
