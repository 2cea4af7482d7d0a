"""The output of a command, as text and as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tensorir.errors import ScriptError, TensorIRError


def as_json(error: TensorIRError) -> dict[str, Any]:
    file, line, column = _where(error)
    where = {"file": file or None, "line": line or None, "column": column or None}
    return {**where, "message": error.cause, "hint": error.hint or None}


def as_text(error: TensorIRError, severity: str) -> str:
    where = ":".join(str(part) for part in _where(error) if part) or "tensorir"
    return f"{where}: {severity}: {TensorIRError.__str__(error)}"


def _where(error: TensorIRError) -> tuple[str, int, int]:
    if isinstance(error, ScriptError):
        return error.filename, error.line, error.column
    return "", 0, 0


@dataclass
class Output:
    """An error or a warning that has a place in a file is a `ScriptError`."""

    data: dict[str, Any] = field(default_factory=dict)  # what --json prints
    script: str = ""  # printed without --json, highlighted
    lines: list[str] = field(default_factory=list)  # printed after the script
    errors: list[TensorIRError] = field(default_factory=list)
    warnings: list[TensorIRError] = field(default_factory=list)

    @contextmanager
    def collecting_errors(self) -> Iterator[None]:
        try:
            yield
        except TensorIRError as error:
            self.errors.append(error)
