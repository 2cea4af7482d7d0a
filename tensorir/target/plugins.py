"""Targets and intrinsics that installed packages provide through entry points."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from tensorir.errors import BuildError
from tensorir.target.accelerator import Accelerator

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

TARGETS, INTRINSICS = "tensorir.targets", "tensorir.intrinsics"


@cache
def installed(group: str) -> list[EntryPoint]:
    return list(import_module("importlib.metadata").entry_points(group=group))


def load(entry: EntryPoint) -> object:
    try:
        return entry.load()
    except Exception as error:  # Name the plug-in, so that its bug is not taken for tensorir's.
        raise BuildError(
            f'the plug-in "{entry.name}" ({entry.value}) failed to load: '
            f"{type(error).__name__}: {error}",
            hint=f"Fix or uninstall {entry.dist.name}." if entry.dist else "",
        ) from error


def accelerator_names() -> list[str]:
    return [entry.name for entry in installed(TARGETS)]


def find_accelerator(name: str) -> Accelerator:
    entry = next(entry for entry in installed(TARGETS) if entry.name == name)
    found = load(entry)
    if not isinstance(found, Accelerator) or found.name != name:
        raise BuildError(f'the plug-in {entry.value} must be an Accelerator named "{name}"')
    return found
