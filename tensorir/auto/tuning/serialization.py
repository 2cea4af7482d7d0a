"""Sending a search space to a worker: the user's rules, intrinsics and C libraries.

Pickles are sent only between this program's own processes, and are never stored.
"""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from tensorir import version
from tensorir.auto.cost.machine import Machine
from tensorir.auto.space import Space
from tensorir.auto.tuning import extras
from tensorir.errors import TensorIRError
from tensorir.intrin import TensorIntrin, _registry
from tensorir.ir import IRModule, PrimFunc, structural_hash
from tensorir.ir.traverse import callees
from tensorir.script import parse
from tensorir.target import Target, system


@dataclasses.dataclass(frozen=True)
class PackedSpace:
    target: str  # as it was written, so that "llvm" is the CPU of the worker
    allowed: tuple[str, ...] | None
    functions: bytes
    intrinsics: Mapping[str, tuple[str, str, Mapping[str, Any]]]
    libraries: tuple[str, ...]

    @staticmethod
    def pack(space: Space, mod: IRModule) -> PackedSpace:
        registered = dict(_registry)
        intrinsics = {name: _described(intrin) for name, intrin in registered.items()}
        programs = [*mod.functions.values(), *(intrin.impl for intrin in registered.values())]
        target, libraries = str(space.machine.target), _libraries(programs)
        return PackedSpace(target, space.intrinsics, _pickled(space), intrinsics, libraries)

    def unpack(self) -> Space:
        for path in self.libraries:
            with suppress(OSError):  # Another host may lack it; a build that needs it will say so.
                ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        rules, function = pickle.loads(self.functions)
        for name, (*scripts, options) in self.intrinsics.items():
            # Load an installed intrinsic first: loading it later would clash with an override.
            own = TensorIntrin.get(name, allow_missing=True)
            if own is None or _described(own) != (*scripts, options):
                desc, impl = (next(iter(parse(text).functions.values())) for text in scripts)
                TensorIntrin.register(name, desc, impl, override=True, **options)
        return Space(Machine.of(Target(self.target)), rules, self.allowed, function)


def _described(intrin: TensorIntrin) -> tuple[str, str, Mapping[str, Any]]:
    options = {"features": intrin.features, "speed": intrin.speed}
    return intrin.desc.script(), intrin.impl.script(), options


def _pickled(space: Space) -> bytes:
    """Pickle by value if possible: a worker may be unable to import the user's module."""
    cloudpickle = extras.load("cloudpickle")
    functions = space.rules, space.function
    names = {getattr(f, "__module__", None) for f in (*space.rules, space.function)}
    names -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    modules = [sys.modules[name] for name in names if name in sys.modules and _is_user_module(name)]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        with suppress(TypeError, pickle.PicklingError):
            return bytes(cloudpickle.dumps(functions))
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(functions))
    except (TypeError, pickle.PicklingError) as error:
        raise TensorIRError(
            f"the rules or the space cannot be sent to a worker process: {error}",
            hint="They must not refer to open files, locks or built kernels.",
        ) from None


def _is_user_module(module: str) -> bool:
    return module.partition(".")[0] not in {"tensorir", *sys.stdlib_module_names}


def _libraries(programs: Iterable[PrimFunc]) -> tuple[str, ...]:
    """The shared libraries that define the C functions that the programs call."""
    names = (x for func in programs for x in callees(func.body, "call_extern", "call_pure_extern"))
    return tuple(dict.fromkeys(filter(None, map(system.library_of, names))))


def label(space: Space, names: object) -> str:
    """A key that identifies a search space, so that a search resumes only its own trials.

    It includes the function's `names`: a user's rules may depend on them, and its hash does not.
    """
    words = [version.__version__]
    if space.function is None:
        given = space.intrinsics
        allowed = TensorIntrin.available(space.machine.target) if given is None else given
        intrinsics = [(name, _registry[name].impl) for name in sorted(allowed)]
        words.append(f"intrinsics={structural_hash(intrinsics):016x}")
    if functions := [*space.rules, *filter(None, [space.function])]:
        parts = [names, *(part for function in functions for part in _traits(function))]
        words.append(f"code={hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()}")
    return " ".join(words)


def _traits(value: object, depth: int = 0) -> Iterator[object]:
    """The parts of a function that determine its behaviour and are the same in every process."""
    inner: Iterable[object] = ()
    if isinstance(value, int | float | str | bytes | range | None):
        yield value
    elif isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, dict):
        inner = value.items()
    elif isinstance(value, CodeType):
        inner = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, partial):
        inner = value.func, value.args, value.keywords
    elif isinstance(code := getattr(value, "__code__", None), CodeType):
        function: Any = value
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # Its variable has no value yet.
                cells.append(cell.cell_contents)
        used = [function.__globals__.get(name) for name in code.co_names]
        inner = code, function.__defaults__, cells, used
    else:
        yield type(value).__qualname__
    for item in inner if depth < 8 else ():
        yield from _traits(item, depth + 1)
