"""What `model.explain` and `model.profile` show."""

from __future__ import annotations

import html
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import NamedTuple

from tensorir.analysis.summaries import model_of
from tensorir.artifact.files import save
from tensorir.auto.tuning.history import show_time
from tensorir.graph.backend.compiling import Compiled
from tensorir.graph.backend.plan import Plan, Step
from tensorir.graph.ir import sizes
from tensorir.graph.ir.sizes import printable
from tensorir.graph.runtime.interface import ModelInterface
from tensorir.ir import PrimFunc, Var, as_module
from tensorir.target import Target

_ORIGINS_SHOWN = 12


def _steps_by_kernel(plan: Plan) -> dict[str, list[Step]]:
    found = defaultdict(list)
    for step in plan.steps:
        found[step.kernel].append(step)
    return found


def _result(func: PrimFunc) -> str:
    result = func.buffers[max(model_of(as_module(func)).written(func.name), default=-1)]
    return f"{result.dtype}[{', '.join(map(str, result.shape))}]"


def _table(rows: Sequence[Sequence[str]], right: Sequence[int]) -> str:
    """The columns at the positions `right` hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        (x.rjust(widths[n]) if n in right else x.ljust(widths[n]) for n, x in enumerate(row))
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)


def describe_model(plan: Plan, interface: ModelInterface, target: Target) -> str:
    arena: sizes.Size = 0
    for slot in plan.slots:
        arena += max(slot, key=sizes.estimate)
    lines = [
        f'A model for "{target}": {len(plan.steps)} calls of {len(plan.functions)} kernels.',
        *(f"input   {spec}{' (updated in place)' * spec.is_updated}" for spec in interface.inputs),
        *(f"output  {spec}" for spec in interface.outputs),
        *(
            f"state   {printable(x.name)}: {sizes.type_text(x.dtype, x.shape)}"
            for x in interface.states
        ),
        f"weights {interface.weights_bytes:,} bytes",
        f"arena   {arena:,} bytes" if isinstance(arena, int) else f"arena   about {arena} bytes",
    ]
    rows = [
        (name, str(len(steps)), _result(plan.functions[name].func), printable(steps[0].origin))
        for name, steps in _steps_by_kernel(plan).items()
    ]
    return "\n".join(
        [*lines, "", _table([("kernel", "calls", "result", "first used by"), *rows], [1])]
    )


def describe_kernel(plan: Plan, kernel: Compiled) -> str:
    origins = [printable(x.origin) for x in _steps_by_kernel(plan)[kernel.func.name] if x.origin]
    more = [f"and {len(origins) - _ORIGINS_SHOWN} more"] * (len(origins) > _ORIGINS_SHOWN)
    used = "".join(f"#   {origin}\n" for origin in (*origins[:_ORIGINS_SHOWN], *more))
    return (
        f"# Used by:\n{used}" * bool(used)
        + "".join(f"# {line}\n" for note in kernel.notes for line in note.splitlines())
        + f"{kernel.func.script()}\n# Its trace:\n{kernel.trace}\n\n"
        + f"# After scheduling:\n{kernel.scheduled.script()}"
    )


class Row(NamedTuple):
    kernel: str
    calls: int
    seconds: float  # of all its calls
    share: float
    origin: str  # of its first call


class Profile:
    """The kernels of one call, the slowest first. Printing it gives a table."""

    def __init__(
        self,
        plan: Plan,
        kernels: Mapping[str, Compiled],
        seconds: Sequence[float],
        symbols: Mapping[Var, int],
    ) -> None:
        self._plan, self._kernels, self.symbols = plan, kernels, symbols
        self.seconds = sum(seconds)
        totals: dict[str, float] = defaultdict(float)
        for step, time in zip(plan.steps, seconds, strict=True):
            totals[step.kernel] += time
        rows = (
            Row(name, len(steps), totals[name], totals[name] / self.seconds, steps[0].origin)
            for name, steps in _steps_by_kernel(plan).items()
        )
        self.rows = sorted(rows, key=lambda row: -row.seconds)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def _cells(self, row: Row) -> list[str]:
        result = _result(self._kernels[row.kernel].func)
        return [
            row.kernel,
            f"{row.share:.1%}",
            show_time(row.seconds),
            str(row.calls),
            result,
            printable(row.origin),
        ]

    def __repr__(self) -> str:
        header = "kernel", "share", "time", "calls", "result", "first used by"
        total = "total", "", show_time(self.seconds), str(len(self._plan.steps)), "", ""
        return _table([header, *map(self._cells, self.rows), total], [1, 2, 3])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page with the table, in which each row opens to show its kernel."""
        rows = []
        for row in self.rows:
            cells = "".join(f"<span>{html.escape(cell)}</span>" for cell in self._cells(row))
            code = html.escape(describe_kernel(self._plan, self._kernels[row.kernel]))
            style = f"--share: {row.share:.2%}"
            rows.append(
                f'<details><summary style="{style}">{cells}</summary><pre>{code}</pre></details>'
            )
        template = Template(files(__package__).joinpath("profile.html").read_text("utf-8"))
        summary = (
            f"{show_time(self.seconds)} in {len(self._plan.steps)} calls of {len(rows)} kernels"
        )
        save(path, template.substitute(summary=summary, rows="\n".join(rows)).encode())
