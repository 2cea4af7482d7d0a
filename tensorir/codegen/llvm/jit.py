"""Run LLVM: optimise IR, compile it to machine code, and load that into this process.

llvmlite's ORC interface is experimental, so pyproject.toml allows only tested releases.
"""

from __future__ import annotations

import ctypes
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache

from tensorir.codegen.llvm.workarounds import work_around_bugs
from tensorir.errors import BuildError
from tensorir.runtime import Library, support_source
from tensorir.target import Target, system
from tensorir.target.llvm_probe import LlvmMachine

system.require_package("llvmlite.binding")
import llvmlite.binding as llvm  # noqa: E402

# A child that is forked while another thread is inside LLVM would inherit LLVM's locks held.
lock = system.fork_safe_lock()

_USES = 16  # of a pass builder or a JIT session, before it is replaced
_runs, _serial = itertools.count().__next__, itertools.count().__next__


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # for inline assembly, such as CPUID


@cache
def _target_machine(machine: LlvmMachine, effort: int = 2) -> llvm.TargetMachine:
    _initialize()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu,
        features=machine.attributes,
        abiname=machine.abi,
        opt=effort,
        reloc="pic",
        codemodel="small",
    )


@contextmanager
def _parsed(text: str, machine: llvm.TargetMachine, *others: str) -> Iterator[llvm.ModuleRef]:
    """Parse a module in its own context, so that its types and constants are freed with it."""
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    with (
        lock,
        llvm.create_context() as context,
        llvm.parse_assembly(header + text, context) as module,
    ):
        module.name = "tensorir"
        for other in others:
            module.link_in(llvm.parse_assembly(header + other, context))
        module.verify()
        yield module


def parsed(text: str, target: Target, *others: str) -> AbstractContextManager[llvm.ModuleRef]:
    """A module, with the others linked into it."""
    return _parsed(text, _target_machine(target.machine), *others)


@contextmanager
def _optimized(text: str, target: Target) -> Iterator[tuple[llvm.ModuleRef, llvm.TargetMachine]]:
    machine = _target_machine(target.machine)
    with _parsed(text, machine) as module:
        if "optnone" in text:
            _optimize(module, _pass_builder(machine))
        else:
            _optimize(module, _shared_pass_builder(target.machine, _runs() // _USES))
        yield module, machine


@contextmanager
def _for_back_end(module: llvm.ModuleRef, target: Target) -> Iterator[llvm.ModuleRef]:
    """An optimised module, without the patterns that the back end miscompiles."""
    text = str(module)
    if (changed := work_around_bugs(text, target)) != text:
        with llvm.create_context() as context, llvm.parse_assembly(changed, context) as rewritten:
            yield rewritten
    else:
        yield module


def _pass_builder(machine: llvm.TargetMachine) -> llvm.PassBuilder:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.slp_vectorization = True
    return llvm.create_pass_builder(machine, options)


@lru_cache(maxsize=8)
def _shared_pass_builder(machine: LlvmMachine, generation: int) -> llvm.PassBuilder:
    """llvmlite never frees a builder's 1.5 KB of callbacks, so several modules share a builder.

    Each run leaves a callback in it, which slows later runs. That callback reads state from its own
    run if it meets an `optnone` function, so a module that has one needs a new builder.
    """
    return _pass_builder(_target_machine(machine))


def _optimize(module: llvm.ModuleRef, builder: llvm.PassBuilder) -> None:
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # A pipeline can run only once, and llvmlite has no public way to free it: `close` resolves to
    # another base class's empty `_dispose`.
    llvm.NewPassManager._dispose(passes)
    passes.detach()


def optimized_ir(text: str, target: Target) -> str:
    with _optimized(text, target) as (module, _):
        return str(module)


def assembly(text: str, target: Target) -> str:
    with _optimized(text, target) as (module, machine), _for_back_end(module, target) as final:
        return str(machine.emit_assembly(final))


def object_code(text: str, target: Target) -> bytes:
    with _optimized(text, target) as (module, machine), _for_back_end(module, target) as final:
        return bytes(machine.emit_object(final))


def plain_object_code(text: str, target: Target) -> bytes:
    """Compile quickly, with no optimisation."""
    machine = _target_machine(target.machine, effort=0)
    with _parsed(text, machine) as module:
        return bytes(machine.emit_object(module))


def with_attributes(text: str, attributes: str) -> str:
    """Add attributes to each function that a module defines."""
    return re.sub(r"(?m)^(define .*) \{$", rf"\1 {attributes} {{", text)


def joined_object_code(texts: Sequence[str], target: Target, exports: Mapping[str, str]) -> bytes:
    """Link several modules into one object file. Its only visible symbols are the shared thread
    pool and the keys of `exports`, each renamed to its value."""
    machine, names = _target_machine(target.machine), set(exports.values())
    with _parsed(texts[0], machine, *texts[1:]) as module:
        symbols = {x.name: x for x in (*module.functions, *module.global_variables)}
        for name, symbol in symbols.items():
            if symbol.is_declaration and name in names:
                raise BuildError(
                    f"the exported name {name} is also a C function that the module calls",
                    hint="Give export_library another name.",
                )
            if name.startswith("tensorir1_") and not symbol.is_declaration:
                symbol.linkage = "weak_any"
            elif not (symbol.is_declaration or name in exports or name.startswith("llvm.")):
                symbol.linkage = "internal"
            if name in names or name in exports:
                symbol.name = f"{name}.own"
        for name, exported in exports.items():
            symbols[name].name = exported
        _optimize(module, _pass_builder(machine))
        with _for_back_end(module, target) as final:
            return bytes(machine.emit_object(final))


def address_of(name: str) -> int:
    """Look up a C function that is loaded, or registered with `llvmlite.binding.add_symbol`."""
    if address := llvm.address_of_symbol(name) or system.symbol_address(name):
        return int(address)
    raise BuildError(
        f'the program calls the C function "{name}", which is not loaded in this process',
        hint="Load its library before the build: ctypes.CDLL(path, ctypes.RTLD_GLOBAL).",
    )


@lru_cache(maxsize=1)
def _session(generation: int) -> llvm.LLJIT:
    """A session keeps 9 KB for each library that it has linked, even after that is unloaded, and
    costs 110 KB itself. So it links only a few, and is freed with the last of them."""
    _initialize()
    # JITLink keeps an object's sections together. RuntimeDyld maps each separately, and a huge
    # array between two of them would put constants out of the code's addressing range.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(objects: Iterable[bytes], exports: Iterable[str], imports: Mapping[str, int]) -> Library:
    """Load machine code. It is unloaded when the last reference to the library goes."""
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    exports = list(exports)
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    try:
        with lock:
            serial = _serial()
            session = _session(serial // _USES)
            tracker = builder.link(session, f"tensorir.{serial}")
    except RuntimeError as error:
        raise BuildError(f"the kernel could not be linked: {error}") from None
    tracker.session = session  # keeps it alive
    return Library({name: tracker[name] for name in exports}, tracker)


def load_support(part: str) -> Mapping[str, int]:
    """Compile and permanently load a part of the native runtime. Returns function addresses."""
    # It is already in SSA form and spends its time in calls, so it needs no optimisation.
    target = Target()
    text = support_source(part, target.arch)
    library = link([plain_object_code(text, target)], re.findall(r"@(tensorir_\w+)", text), {})
    # Threads may run this code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library.owner))
    return library.addresses
