"""A search's request for a candidate: the decisions that it fixes, and how to make the others."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorir.auto.choices import Choices, T
from tensorir.auto.database import Decision


@dataclass(frozen=True)
class Request:
    """A choice that is not in `wanted` takes its cheapest option, or is sampled if there is a
    `sharpness`. So the empty request gives the result of `auto_schedule`."""

    wanted: Mapping[str, str] = field(default_factory=dict)
    sharpness: float | None = None
    seed: int = 0

    def decide(self, name: str, costs: Mapping[str, float]) -> Decision:
        wanted = self.wanted.get(name)
        if wanted is not None and wanted in costs:
            return Decision(name, wanted, costs)
        options = sorted(costs, key=costs.__getitem__)
        if wanted is not None and (size := as_number(wanted)) is not None:
            # An earlier choice ruled this size out. The nearest one stays closest to the parent.
            sizes = {o: number for o in options if (number := as_number(o)) is not None}
            options = sorted(sizes, key=lambda option: abs(sizes[option] - size)) or options
        elif self.sharpness is not None:
            options = [draw(costs, self.sharpness, random.Random(f"{self.seed} {name}"))]
        return Decision(name, options[0], costs)


class RequestedChoices(Choices):
    """Makes the rules' choices according to a request, and records the decisions."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.decisions: list[Decision] = []

    def choose(self, name: str, costs: Mapping[T, float]) -> T:
        options = {repr(option): option for option in costs}
        decision = self._request.decide(name, {text: costs[o] for text, o in options.items()})
        if len(options) > 1:
            self.decisions.append(decision)
        return options[decision.option]


def weights(costs: Mapping[str, float], sharpness: float) -> dict[str, float]:
    least = min(costs.values())
    return {option: (least / cost) ** sharpness for option, cost in costs.items()}


def draw(costs: Mapping[str, float], sharpness: float, rng: random.Random) -> str:
    return rng.choices(list(costs), list(weights(costs, sharpness).values()))[0]


def regret(decision: Decision) -> float:
    """log(this option's cost / the best option's), according to the analytical model."""
    return min(math.log(decision.costs[decision.option] / min(decision.costs.values())), 5.0)


def as_number(option: str) -> float | None:
    """A numeric option on a log scale, so that doubling a size is one step; otherwise None."""
    try:
        number = float(option)
    except ValueError:
        return None
    return math.copysign(math.log2(1 + abs(number)), number) if math.isfinite(number) else None
