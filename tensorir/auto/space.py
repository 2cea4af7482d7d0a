"""The schedules of one function that `auto_schedule` and `tune` choose among."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tensorir.auto import accelerator, plain_loops
from tensorir.auto.choices import Choices
from tensorir.auto.cost.machine import Machine
from tensorir.auto.cpu import scopes
from tensorir.auto.gpu import rules as gpu_rules
from tensorir.auto.sketch import Sketch
from tensorir.auto.stages import accumulators, inlining
from tensorir.schedule import Schedule
from tensorir.schedule.handles import BlockRV
from tensorir.target import Target

Rule = Callable[[Schedule, BlockRV, Target], object]


@dataclass(frozen=True)
class Space:
    """A user's `function` replaces the whole space. Otherwise the user's `rules` see each block
    first, and the built-in rules take the blocks for which none returns true."""

    machine: Machine
    rules: tuple[Rule, ...] = ()
    intrinsics: tuple[str, ...] | None = None  # None for all that the target has
    function: Callable[[Schedule], object] | None = None
    sizes: Mapping[str, float] | None = None  # those with which a search measures

    def apply(self, sch: Schedule, choices: Choices) -> Schedule:
        """Schedule the function that `sch` works on. Returns `sch`.

        Built-in rules ask `choices`; a user's code calls `sch.sample_*`.
        """
        if self.function is not None:
            self.function(sch)
            return sch
        sketch = Sketch(sch, self.machine, choices, self.intrinsics)
        raised = plain_loops.raise_loops(sketch)
        target, left = self.machine.target, self._blocks_left(sketch)
        done = plain_loops.schedule_raised(sketch, [block for block in raised if block in left])
        names = {x: name for x, name in left.items() if x not in done and sketch.is_open(x)}
        if target.gpu or target.accelerator:
            names = accumulators.widen(sketch, inlining.skip_inserted_zeros(sketch, names))
            (gpu_rules.schedule_kernels if target.gpu else accelerator.schedule_stages)(
                sketch, names
            )
        else:
            scopes.schedule_function(sketch, names, self.sizes)
        return sch

    def _blocks_left(self, sketch: Sketch) -> dict[BlockRV, str]:
        """The blocks that are left for the built-in rules, each with a unique name."""
        names = {}
        for position, block in enumerate(sketch.blocks()):
            if not any(sketch.attempt(_is_taken, sketch, rule, block) for rule in self.rules):
                names[block] = f"{position}:{block.name}"
        return names


def _is_taken(sketch: Sketch, rule: Rule, block: BlockRV) -> bool:
    return not sketch.has(block) or bool(rule(sketch.sch, block, sketch.machine.target))
