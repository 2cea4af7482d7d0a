"""The history of a search."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from tensorir.auto.tuning import extras


@dataclass(frozen=True)
class Trial:
    function: str
    decisions: Mapping[str, str]
    seconds: float | None  # None if it failed
    error: str
    predicted: float | None  # the cost model's prediction, if the model was trained by then


@dataclass(frozen=True)
class TuningResult:
    trials: int
    is_exhausted: bool  # The search space ran out of new programs.
    seconds: float  # the winner's time in the final round
    model_seconds: float | None  # the time of `auto_schedule`'s choice, in the same round

    def __str__(self) -> str:
        text = f"{show_time(self.seconds)} after {self.trials} trial{'s' * (self.trials != 1)}"
        text += " (search space exhausted)" * self.is_exhausted
        if self.model_seconds is not None:
            text += f", {self.model_seconds / self.seconds:.2f}x the speed of the model's choice"
        return text


@dataclass
class TuningHistory:
    """Pass one to `tune`, which adds the trials that it resumes and then each new trial."""

    trials: list[Trial] = field(default_factory=list)
    outcomes: dict[str, TuningResult] = field(default_factory=dict)  # by function

    def plot(self, ax: Any = None) -> Any:
        """Plot each trial's time and the best so far. Returns the matplotlib axes."""
        if ax is None:
            _, ax = extras.load("matplotlib.pyplot").subplots(layout="constrained")
        for function in dict.fromkeys(trial.function for trial in self.trials):
            times = [1e3 * (t.seconds or math.inf) for t in self.trials if t.function == function]
            numbers = range(1, len(times) + 1)
            (line,) = ax.step(numbers, list(accumulate(times, min)), where="post", label=function)
            ax.plot(numbers, times, ".", color=line.get_color(), alpha=0.5)
        ax.set(xlabel="trial", ylabel="milliseconds", yscale="log")
        if self.trials:
            ax.legend()
        return ax


def show_time(seconds: float) -> str:
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.4g} us"
