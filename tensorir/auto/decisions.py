"""Route a user's `sample_*` steps through `Choices`, so a search steers them like any rule."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self, TypeVar

from tensorir.auto.choices import Choices
from tensorir.auto.memo import Memo, MemoizedSchedule
from tensorir.auto.space import Space
from tensorir.ir import Block, For, IRModule
from tensorir.ir.traverse import substmts
from tensorir.schedule import ExprRV, LoopRV, Schedule
from tensorir.schedule.handles import INLINE
from tensorir.schedule.primitives.sampling import divisors
from tensorir.schedule.schedule import BlockRef

S = TypeVar("S", bound=Schedule)

# A search draws an option with a weight of its cost to this negative power.
SHARPNESS = 4

_TIE = 1 + 1e-6  # a tie-breaker: just above 1, and not an estimate of time


def schedulable(mod: IRModule) -> list[str]:
    """The functions that have loops or blocks."""
    return [
        name for name in mod if any(isinstance(x, For | Block) for x in substmts(mod[name].body))
    ]


def apply_space(
    space: Space, sch: Schedule, choices: Choices, memo: Memo | None = None
) -> Schedule:
    """A copy of `sch` with the space applied to its current function. The result depends only on
    the answers of `choices`."""
    steered = _copy_as(_Steered, sch)
    steered.choices, steered.memo, steered._asked = choices, memo, Counter()
    return _copy_as(Schedule, space.apply(steered, choices))


def _copy_as(kind: type[S], source: Schedule) -> S:
    """`copy()`, into a schedule of another class."""
    sch, state = kind(source.mod), vars(source.copy())
    vars(sch).update({key: state[key] for key in vars(sch)})
    sch.seed(0)
    return sch


class _Steered(MemoizedSchedule):
    """A schedule whose sampling steps ask `choices`.

    Each step is first taken on a copy, which checks the arguments and gives the default option: the
    user's `decision`, or else a draw with a fixed seed.
    """

    choices: Choices
    _asked: Counter[str]

    def copy(self) -> Self:
        other = super().copy()
        other.choices, other._asked = self.choices, self._asked
        return other

    def sample_categorical(
        self, candidates: Sequence[float], probs: Sequence[float], decision: int | None = None
    ) -> ExprRV:
        Schedule.sample_categorical(self.copy(), candidates, probs, decision)
        costs = {i: float(p) ** (-1 / SHARPNESS) for i, p in enumerate(probs) if p > 0}
        if decision is not None:
            costs[int(decision)] = min(costs.values()) / _TIE
        chosen = self.choices.choose(self._name("categorical"), costs)
        return super().sample_categorical(candidates, probs, chosen)

    def sample_perfect_tile(
        self,
        loop: LoopRV,
        n: int,
        max_innermost_factor: int = 16,
        decision: Sequence[int] | None = None,
    ) -> list[ExprRV]:
        drawn = Schedule.sample_perfect_tile(self.copy(), loop, n, max_innermost_factor, decision)
        factors = self._factors(loop, drawn, limit=max_innermost_factor)
        return super().sample_perfect_tile(loop, n, max_innermost_factor, factors)

    def sample_partitioned_tile(
        self,
        loop: LoopRV,
        n: int,
        partition_pos: int = 0,
        innerpart_factor: int = 1,
        decision: Sequence[int] | None = None,
    ) -> list[ExprRV]:
        shape = n, partition_pos, innerpart_factor
        drawn = Schedule.sample_partitioned_tile(self.copy(), loop, *shape, decision)
        factors = self._factors(loop, drawn, partition=partition_pos, multiple=innerpart_factor)
        return super().sample_partitioned_tile(loop, *shape, factors)

    def sample_compute_location(self, block: BlockRef, decision: int | None = None) -> LoopRV:
        probe = self.copy()
        Schedule.sample_compute_location(probe, block, decision)
        drawn = probe.trace.insts[-1].decision
        assert isinstance(drawn, int)
        consumers = probe.get_consumers(block)
        places = range(INLINE, len(probe.get_loops(consumers[0])) if consumers else 0)
        name = self._name(f"location({self.get(block).name_hint})")
        return super().sample_compute_location(block, self._among(name, places, drawn))

    def _factors(
        self,
        loop: LoopRV,
        drawn: list[ExprRV],
        limit: int = 0,
        partition: int = 0,
        multiple: int = 1,
    ) -> list[int]:
        """A choice for each factor from the innermost out, so that a search can change just one."""
        factors = [*map(int, drawn)]
        if factors[0] < 0:  # The extent is symbolic, or cannot be divided as was asked.
            return factors
        name = self._name(f"tile({loop.name})")
        extent = left = math.prod(factors)
        for position in range(len(factors) - 1, 0, -1):
            options = divisors(left)
            if position == len(factors) - 1 and limit > 0:
                options = [size for size in options if size <= limit]
            if position == partition:
                options = [size for size in options if extent // left * size % multiple == 0]
            if factors[position + 1 :] == [*map(int, drawn[position + 1 :])]:
                options.append(factors[position])  # A user's own decision may break the limits.
            factors[position] = self._among(f"{name}[{position}]", options, factors[position])
            left //= factors[position]
        return [left, *factors[1:]]

    def _among(self, name: str, options: Iterable[int], first: int) -> int:
        return self.choices.choose(name, {o: 1.0 if o == first else _TIE for o in options})

    def _name(self, subject: str) -> str:
        self._asked[subject] += 1
        return f"{subject}#{self._asked[subject]}"
