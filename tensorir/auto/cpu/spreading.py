"""Divide a reduction's terms among the threads, if it has too few results to occupy them."""

from __future__ import annotations

from tensorir.auto.cpu.axes import vector_axis
from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import ceildiv, volume
from tensorir.auto.stages.terms import has_reuse
from tensorir.schedule.handles import BlockRV

_OPEN_PART = 16384  # the terms in a part, if their number is symbolic


def spread_terms(sketch: Sketch, block: BlockRV) -> BlockRV | None:
    """Returns the block that computes the parts."""
    nest, cores = sketch.nest(block), sketch.machine.cores
    if not (nest.is_whole and nest.commutes) or nest.has_narrow_sum:
        return None
    lanes = sketch.machine.lanes(nest.dtype)
    vector = vector_axis(nest, nest.axes, lanes)
    per_task = 12 * lanes if has_reuse(nest) else 1 if vector.reduces else 16 * lanes
    longest = next((axis for axis in nest.reducing if axis.size >= 2 * cores), None)
    if longest is None or volume(nest.spatial) // per_task >= cores:
        return None
    is_open = longest.is_symbolic and not nest.spatial
    is_long = volume(nest.reducing) >= 32 * sketch.machine.enough_tasks
    if not (sketch.wants_threads(sketch.work(nest)) and is_long) and not (is_open and cores > 1):
        return None
    unit = 4 * lanes if longest is vector else 1
    length = ceildiv(longest.size, sketch.machine.enough_tasks * unit) * unit
    loops = sketch.loops(block, nest)
    parts, _ = sketch.sch.split(loops[longest], [None, _OPEN_PART if is_open else length])
    sketch.reorder(parts, *(loops[x] for x in nest.axes[: nest.axes.index(longest)]))
    return sketch.sch.rfactor(parts, 0)
