"""Plan the arena: values that are not live at the same time share a slot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tensorir.graph.ir import sizes
from tensorir.graph.ir.sizes import Size
from tensorir.graph.ir.values import Value
from tensorir.graph.runtime.model import ALIGNMENT


class Arena(NamedTuple):
    slots: list[list[Size]]  # the distinct sizes in bytes of the values in each
    slot_of: dict[Value, int]


def aligned_bytes(value: Value) -> Size:
    return sizes.ceildiv(value.size * value.dtype.bytes, ALIGNMENT) * ALIGNMENT


def plan_arena(lives: Mapping[Value, range]) -> Arena:
    """`lives` has the steps from each value's definition to its last use, in order of definition.
    Slots work for symbolic sizes too, where a search for gaps could not compare addresses."""
    arena, free = Arena([], {}), list[int]()
    ending: dict[int, list[int]] = defaultdict(list)
    now = 0
    for value, life in lives.items():
        for step in range(now, life.start + 1):
            free += ending.pop(step, ())
        now, size = life.start + 1, aligned_bytes(value)
        wanted = sizes.estimate(size)

        def misfit(slot: int, wanted: int = wanted) -> tuple[bool, int]:
            spare = max(map(sizes.estimate, arena.slots[slot])) - wanted
            return spare < 0, abs(spare)

        if free:  # Of equal slots, the one that was freed last is the likeliest to be in the cache.
            free.remove(slot := min(reversed(free[-32:]), key=misfit))
            if size not in arena.slots[slot]:
                arena.slots[slot].append(size)
        else:
            slot = len(arena.slots)
            arena.slots.append([size])
        arena.slot_of[value] = slot
        ending[life.stop].append(slot)
    return arena
