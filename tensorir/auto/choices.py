"""The decisions that rules leave open."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

log = logging.getLogger("tensorir.auto")

T = TypeVar("T", bound=Hashable)
Plan = TypeVar("Plan", bound=NamedTuple)

_WORST = 1.6  # An option that the model finds this much slower than the best is not offered.


def near_best(costs: Mapping[T, float]) -> dict[T, float]:
    """The options that are worth offering to a search."""
    limit = _WORST * min(costs.values(), default=0)
    return {option: cost for option, cost in costs.items() if cost <= limit}


class Choices:
    """Picks the option with the lowest estimated cost. A search overrides `choose`."""

    def choose(self, name: str, costs: Mapping[T, float]) -> T:
        """One of the keys. A name is unique in a function and stable across runs; which names are
        asked, and with which options, may depend on earlier choices. An option is identified by its
        `repr`. Costs are positive time estimates, of which only the ratios matter."""
        chosen = min(costs, key=costs.__getitem__)
        log.info("%s is %r, of %s", name, chosen, list(costs))
        return chosen

    def choose_plan(self, name: str, costs: Mapping[Plan, float]) -> Plan:
        """Choose one field at a time. A value costs as much as the best plan that has it."""
        plans = list(costs)
        for position, field in enumerate(plans[0]._fields):
            options: dict[Hashable, float] = {}
            for plan in plans:
                options[plan[position]] = min(costs[plan], options.get(plan[position], costs[plan]))
            chosen = self.choose(f"{name}.{field}", options)
            plans = [plan for plan in plans if plan[position] == chosen]
        return plans[0]
