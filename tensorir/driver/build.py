"""From a program to a kernel."""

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
from tensorir.driver.explain import explain as explain_build
from tensorir.driver.held_warnings import held_warnings
from tensorir.errors import BuildError
from tensorir.ir import Buffer, IRModule, PrimFunc, as_module
from tensorir.ir.collector import collector_paused
from tensorir.lowering.accelerator import Lowered, lower_for_accelerator
from tensorir.lowering.cpu import lower_function
from tensorir.lowering.gpu import lower_for_gpu
from tensorir.runtime import Kernel
from tensorir.runtime.call.kernel import Origin, aliases_of
from tensorir.runtime.gpu_kernel import GpuKernel
from tensorir.simulate import open_emulator
from tensorir.simulate.accelerator import SimulatedKernel
from tensorir.target import Target, TargetSpec
from tensorir.target.accelerator import Accelerator


@collector_paused()
def lower(
    mod: IRModule | PrimFunc, target: TargetSpec = "llvm", *, check_bounds: bool = True
) -> IRModule:
    """The program as the code generator sees it: flat buffers, vector statements, no blocks."""
    module, machine = as_module(mod, BuildError), Target(target)
    if machine.accelerator:
        found = _for_accelerator(module, machine.accelerator, check_bounds)
        return IRModule({name: lowered.func for name, lowered in found.items()}, module.attrs)
    _require_defined(module)
    passes = lower_for_gpu if machine.gpu else lower_function
    lowered = {
        name: passes(func, module, machine, check_bounds)
        for name, func in module.functions.items()
        if not (machine.gpu and func.private)  # A kernel cannot call it, and nor can Python.
    }
    return IRModule(lowered, module.attrs)


def _require_defined(module: IRModule) -> None:
    for func in module.functions.values():
        if (name := stray_name(func)) is not None:
            raise BuildError(f"{func.name} uses {name.name}, which nothing defines")


def _for_accelerator(
    module: IRModule, machine: Accelerator, check_bounds: bool
) -> dict[str, Lowered]:
    _require_defined(module)
    return {
        name: lower_for_accelerator(func, module, machine, check_bounds)
        for name, func in module.functions.items()
    }


@collector_paused()
def build(
    mod: IRModule | PrimFunc, target: TargetSpec = "llvm", *, check_bounds: bool = True
) -> Kernel:
    """Compile a program, or find it in the cache. With `check_bounds` off, an access that cannot
    be proved inside its buffer is trusted to be."""
    module, machine = as_module(mod, BuildError), Target(target)
    if machine.accelerator:
        lowered = _for_accelerator(module, machine.accelerator, check_bounds)
        return SimulatedKernel(lowered, machine.accelerator, partial(build, check_bounds=False))

    def may_alias(name: str, source: int, output: int) -> bool:
        return is_safe_in_place(module[name], source, output)

    def explain(name: str) -> str:
        return explain_build(module, name, machine, check_bounds)

    def export(path: object, name: str | None, entry: str | None) -> None:
        facts = {"entry": entry, "aliases": aliases, "in_place": _in_place(module, program)}
        # Few builds are exported, and the others need not wait for this.
        import_module("tensorir.codegen.export").export_library(program, path, name, facts)

    aliases, said = aliases_of(module), list[str]()
    try:
        program = _program(module, machine, check_bounds, said)
    finally:
        for message in said:
            warnings.warn(message, stacklevel=3)
    if isinstance(program, DeviceProgram):
        kernel: Kernel = GpuKernel(program, may_alias, open_emulator)
    else:
        kernel = load_program(program, may_alias)
    return kernel._with(aliases, Origin(explain, export))


def _in_place(module: IRModule, program: CpuProgram | DeviceProgram) -> list[tuple[str, int, int]]:
    """Each function, input and output for which one array may be passed."""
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
        and is_safe_in_place(module[name], source, output)
    ]


def _program(
    module: IRModule, target: Target, check_bounds: bool, said: list[str]
) -> CpuProgram | DeviceProgram:
    """Its warnings go into `said`."""
    machine = target.kind, target.machine, sorted(target.features), target.num_cores, target.gpu
    entry = cache.Entry(module, machine, bool(check_bounds))
    if package := entry.read():
        said += package.contents["warnings"]
        if target.gpu:
            return device_json.from_json(package.contents, target, package.blobs["source"].decode())
        return CpuProgram.from_package(package, target)

    with held_warnings(said):
        lowered = lower(module, target, check_bounds=check_bounds)
    program = (
        write_program(lowered, target) if target.gpu else compile_module(lowered, target, module)
    )
    if entry.is_kept:
        contents, blobs = (
            (device_json.to_json(program), {"source": program.source.encode()})
            if isinstance(program, DeviceProgram)
            else program.to_package()
        )
        entry.write(Package({**contents, "warnings": said}, blobs))
    return program
