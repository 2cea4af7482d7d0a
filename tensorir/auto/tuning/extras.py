"""Importing the optional packages that only tuning needs."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tensorir.errors import TensorIRError


class MissingExtra(TensorIRError, ImportError):
    """An optional package is missing. It can be caught as either base class."""


def require(*packages: str) -> None:
    """Check that packages are installed, without the second that importing them takes."""
    for package in packages:
        if find_spec(package) is None:
            raise _missing(package, "is not installed")


def load(module: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # LightGBM raises OSError without OpenMP's library.
        raise _missing(module.partition(".")[0], f"cannot be imported ({error})") from None


def _missing(package: str, problem: str) -> MissingExtra:
    extra = "distributed" if package == "distributed" else "tune"
    return MissingExtra(
        f"this needs {package}, which {problem}",
        hint=f'Install the extra: pip install ".[{extra}]" in a checkout.',
    )
