"""Timing the program after each step of a schedule, and plotting the times."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence

from tensorir.auto.tuning import extras
from tensorir.driver.build import build
from tensorir.errors import TensorIRError
from tensorir.ir import IRModule
from tensorir.target import Target
from tensorir.tools.measure import measure

_SAMPLES = 3  # Few, since the first steps of a large kernel take seconds a call.
_INK, _ACCENT = "#010101", "#2a7fd4"  # The first is replaced by the page's own colour for text.


def time_each(
    programs: Sequence[IRModule], function: str, target: Target, sizes: Mapping[str, float]
) -> list[float | TensorIRError]:
    """Seconds per call, or the error: an unfinished GPU schedule may fail to build."""
    results: list[float | TensorIRError] = []
    for mod in programs:
        try:
            kernel = build(mod, target)[function]
            results.append(measure(kernel, mod[function], sizes, {}, _SAMPLES).median)
        except TensorIRError as error:
            results.append(error)
    if all(isinstance(result, TensorIRError) for result in results):
        assert isinstance(results[-1], TensorIRError)
        raise results[-1]
    return results


def plot(results: Sequence[float | TensorIRError]) -> str:
    """An SVG element in which each step's point, `#point-N`, is a link to that step."""
    ticker = extras.load("matplotlib.ticker")
    timed = {n: seconds for n, seconds in enumerate(results) if isinstance(seconds, float)}
    inked = ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color")
    settings = {"svg.fonttype": "none", "font.size": 9, **dict.fromkeys(inked, _INK)}
    with extras.load("matplotlib.style").context(["default", settings]):
        figure = extras.load("matplotlib.figure").Figure(figsize=(11, 1.9), layout="constrained")
        axes = figure.subplots()
        axes.plot([*timed], [*timed.values()], color=_ACCENT, linewidth=1)
        for step, seconds in timed.items():
            axes.plot(step, seconds, "o", color=_ACCENT, mew=0, gid=f"point-{step}", url=f"#{step}")
        axes.set(xlabel="step", ylabel="time per call", yscale="log")
        axes.set_xlim(-0.5, len(results) - 0.5)
        axes.set_ylim(min(timed.values()) / 1.7, max(timed.values()) * 1.7)
        is_narrow = max(timed.values()) < 30 * min(timed.values())
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        axes.yaxis.set_major_formatter(ticker.EngFormatter(unit="s"))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
        axes.grid(axis="y", color=_INK, alpha=0.15)
        axes.spines[["top", "right"]].set_visible(False)
        text = io.StringIO()
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=nothing)
    svg = text.getvalue()
    return svg[svg.index("<svg") :].replace(_INK, "currentColor").replace(' target="_blank"', "")
