"""The description of an accelerator that computes from scratchpad memories."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorir.errors import BuildError, did_you_mean

GLOBAL = "global"  # Every accelerator has it, with no limit.
defined_scopes: set[str] = set()  # of every `Memory` that has been made


@dataclass(frozen=True)
class Memory:
    """A scratchpad, which holds the buffers of a scope. Both sizes are in bytes."""

    scope: str
    capacity: int
    alignment: int = 8

    def __post_init__(self) -> None:
        _require_name("a scope", self.scope)
        _require_count(f'the capacity of "{self.scope}"', self.capacity, least=1)
        _require_count(f'the alignment of "{self.scope}"', self.alignment, least=8)
        if self.alignment.bit_count() != 1:
            raise BuildError(f'the alignment of "{self.scope}" must be a power of two')
        defined_scopes.add(self.scope)


@dataclass(frozen=True)
class CopyEngine:
    """Copies along `paths`, each a (source, destination) pair of scopes, at `speed` bytes a cycle.
    Each instruction takes `setup` cycles more."""

    name: str
    paths: Sequence[tuple[str, str]]
    speed: float
    setup: int = 0

    def __post_init__(self) -> None:
        _require_timing(self)
        paths = _listed(f'the paths of "{self.name}"', self.paths, tuple | list)
        if any(len(path) != 2 for path in paths):
            raise BuildError(f'each path of "{self.name}" must be a (source, destination) pair')
        object.__setattr__(self, "paths", tuple(map(tuple, paths)))

    @property
    def scopes(self) -> tuple[str, ...]:
        return tuple(scope for path in self.paths for scope in path)


@dataclass(frozen=True)
class ComputeUnit:
    """Computes on buffers of `scopes`, at `speed` operations a cycle. Each instruction takes
    `setup` cycles more. With `only_intrinsics`, it runs just the intrinsics that name it."""

    name: str
    scopes: Sequence[str]
    speed: float
    setup: int = 0
    only_intrinsics: bool = False

    def __post_init__(self) -> None:
        _require_timing(self)
        scopes = _listed(f'the scopes of "{self.name}"', self.scopes, str)
        object.__setattr__(self, "scopes", scopes)


Unit = CopyEngine | ComputeUnit


@dataclass(frozen=True)
class Accelerator:
    """A target. Its `name` is also the feature that its intrinsics require. `auto_schedule` calls
    each of `rules` as `rule(sch, stage, target)`, until one returns true."""

    name: str
    memories: Sequence[Memory]
    units: Sequence[Unit]
    rules: Sequence[Callable[..., object]] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        _require_name("an accelerator's name", self.name)
        for part, kind in ("memories", Memory), ("units", Unit), ("rules", Callable):
            listed = _listed(f'the {part} of "{self.name}"', getattr(self, part), kind)
            object.__setattr__(self, part, listed)
        scopes = [GLOBAL, *(memory.scope for memory in self.memories)]
        for names in scopes, [unit.name for unit in self.units]:
            if twice := next((name for name in names if names.count(name) > 1), None):
                raise BuildError(f'"{self.name}" has "{twice}" twice')
        for unit in self.units:
            for scope in unit.scopes:
                if scope not in scopes:
                    cause = f'"{unit.name}" uses the scope "{scope}", which "{self.name}" lacks'
                    raise BuildError(cause, hint=did_you_mean(str(scope), scopes))

    @property
    def paths(self) -> list[tuple[str, str]]:
        return [path for unit in self.units if isinstance(unit, CopyEngine) for path in unit.paths]

    def memory(self, scope: str) -> Memory:
        known = {memory.scope: memory for memory in self.memories}
        if scope not in known:
            listed = ", ".join([GLOBAL, *known])
            raise BuildError(f'"{self.name}" has no scope "{scope}"', hint=f"It has {listed}.")
        return known[scope]

    def unit(self, name: str) -> Unit:
        known = {unit.name: unit for unit in self.units}
        if name not in known:
            listed = ", ".join(known)
            raise BuildError(f'"{self.name}" has no unit "{name}"', hint=f"It has {listed}.")
        return known[name]


def _require_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII)):
        raise BuildError(f"{what} must be made of letters, digits, _ and dots, but is {name!r}")


def _require_count(what: str, count: object, least: int) -> None:
    if type(count) is not int or count < least:
        raise BuildError(f"{what} must be an integer of at least {least}, but is {count!r}")


def _require_timing(unit: Unit) -> None:
    _require_name("a unit's name", unit.name)
    _require_count(f'the setup of "{unit.name}"', unit.setup, least=0)
    if not (isinstance(unit.speed, int | float) and 0 < unit.speed < math.inf):
        raise BuildError(f'the speed of "{unit.name}" must be positive, but is {unit.speed!r}')


def _listed(what: str, items: object, kind: Any) -> tuple[Any, ...]:
    if not isinstance(items, tuple | list):
        raise BuildError(f"{what} must be a list, but got {type(items).__name__}")
    for item in items:
        if not isinstance(item, kind):
            raise BuildError(f"{what} cannot include {item!r}")
    return tuple(items)
