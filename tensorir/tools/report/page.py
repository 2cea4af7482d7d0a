"""The contents of the report page. `page.html` has its layout."""

from __future__ import annotations

import html
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Any

from tensorir.artifact.files import destination, save
from tensorir.auto.tuning import extras
from tensorir.auto.tuning.history import show_time
from tensorir.auto.tuning.tune import checked_sizes
from tensorir.errors import ScheduleError, TensorIRError
from tensorir.ir import IRModule
from tensorir.ir.printer import display
from tensorir.schedule import diffs
from tensorir.schedule.state import Snapshot
from tensorir.schedule.trace import Trace
from tensorir.target import Target, TargetSpec
from tensorir.testing.arguments import with_defaults
from tensorir.tools.report import timings


def write_report(
    path: object,
    stages: Sequence[Snapshot],
    function: str | None,
    timing: bool,
    target: TargetSpec,
    sizes: Mapping[str, float] | None,
) -> None:
    destination(path)
    results: Sequence[float | TensorIRError] = ()
    figure = ""
    if timing:
        results, figure = _timed([stage.mod for stage in stages], function, target, sizes)
    elif sizes is not None or target != "llvm":
        raise ScheduleError("target and sizes are used only for timing", hint="Add timing=True.")

    lines: dict[str, int] = {}  # Most lines occur in many steps, so each is stored once.
    steps = list(_steps(stages, lines))
    for step, result in zip(steps, results, strict=False):
        if isinstance(result, TensorIRError):
            step["note"] = f"Not timed: {result.cause}"
        else:
            step["time"] = show_time(result)
    contents = {"lines": [*map(display.spans, lines)], "steps": steps}
    data = json.dumps(contents, separators=(",", ":"))
    page = Template(files(__package__).joinpath("page.html").read_text("utf-8")).substitute(
        title=html.escape(", ".join(stages[-1].mod)),
        figure=figure,
        data=data.replace("<", "\\u003c"),  # A name must not close the <script> element.
    )
    save(path, page.encode("utf-8", "replace"))


def _timed(
    programs: list[IRModule],
    function: str | None,
    target: TargetSpec,
    sizes: Mapping[str, float] | None,
) -> tuple[list[float | TensorIRError], str]:
    """The times, and the HTML figure that plots them."""
    if function is None:
        hint = "Choose the one to time with sch.work_on(name)."
        raise ScheduleError('the module has several functions, and none is "main"', hint=hint)
    extras.require("matplotlib")
    machine = Target(target)
    values = with_defaults(programs[0][function], checked_sizes(sizes, programs[0]))
    results = timings.time_each(programs, function, machine, values)
    caption = f"Median time of {function} on {machine}, with random arguments"
    caption += "".join(f", {name} = {value}" for name, value in values.items())
    svg = timings.plot(results)
    return results, f"<figure>{svg}<figcaption>{html.escape(caption)}.</figcaption></figure>"


def _steps(stages: Sequence[Snapshot], lines: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Each line of text is represented by its number in `lines`."""

    def known(line: str) -> int:
        return lines.setdefault(line, len(lines))

    before: list[str] = []
    for number, stage in enumerate(stages):
        after = stage.mod.script().split("\n")
        changes = diffs.rows(before, after) if number else ()
        yield {
            "name": stage.name,
            "calls": [*map(known, Trace(stage.steps).as_python())],
            "program": [*map(known, after)],
            "diff": [[x.sign, x.number, known("" if x.sign == "@" else x.text)] for x in changes],
        }
        before = after
