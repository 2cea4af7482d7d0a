"""The outer loops into which several blocks are fused."""

from __future__ import annotations

from tensorir.auto.cost.machine import Machine
from tensorir.auto.cost.model import ceildiv
from tensorir.auto.sketch import AnchorStage, Shared, Sketch
from tensorir.schedule.handles import LoopRV


def share_loops(sketch: Sketch, stage: AnchorStage, shared: Shared) -> list[LoopRV]:
    """Move a stage's shared axes outermost, and tile the last. Returns their loops."""
    nest = sketch.nest(stage.block)
    loops = sketch.loops(stage.block, nest)
    *outer, tiled = (loops.pop(nest.axes[position]) for position in shared.axes)
    units = sketch.unit_loops(stage.block)
    tiles, rows = sketch.sch.split(tiled, [None, shared.tile])
    inner = sorted([rows, *loops.values()], key=lambda loop: len(sketch.program.paths[loop.id]))
    sketch.reorder(*outer, tiles, *units, *inner)
    return [*outer, tiles]


def feeding_loops(sketch: Sketch, stage: AnchorStage) -> list[LoopRV]:
    """A stage's outer loops, down to where its feeders' results fit in the cache."""
    nest, machine = sketch.nest(stage.block), sketch.machine
    feeders = [sketch.nest(feeder) for feeder in stage.feeders]
    held = sum(feeder.footprint(feeder.outputs[0], feeder.axes) for feeder in feeders)
    fed = [x for x in nest.inputs if any(x.buffer is f.outputs[0].buffer for f in feeders)]
    loops, tasks = sketch.loops(stage.block, nest), 1
    outer: list[LoopRV] = []
    for axis in nest.axes[:-1]:
        is_enough = held <= machine.l2 // 4 and tasks >= machine.enough_tasks
        if is_enough or axis.reduces or not all(x.uses(axis) for x in fed):
            break
        if len(feeders) > 1 or any(x.position(axis) is None for x in fed):
            costs = _overlapping_tiles(machine, axis.size, tasks, held)
            rows = sketch.choices.choose(f"{stage.name}.fed_rows", costs)
            return [*outer, sketch.sch.split(loops[axis], [None, rows])[0]]
        outer.append(loops[axis])
        held, tasks = held // axis.size, tasks * axis.size
    return outer


def _overlapping_tiles(machine: Machine, size: int, tasks: int, held: int) -> dict[int, float]:
    """A short tile recomputes more rows; a tall one fills the cache, or leaves a core idle."""
    costs: dict[int, float] = {}
    even = [rows for rows in range(5, 16) if size % rows == 0]
    for rows in sorted({4, 8, 16, 32, 64, *even}):
        count = tasks * ceildiv(size, rows)
        if not costs or count >= machine.enough_tasks // 2:
            unevenness = ceildiv(count, machine.cores) * machine.cores * rows / (tasks * size)
            costs[rows] = (1 + 1 / rows) * (1 + held * rows / size / machine.l2 / 2) * unevenness
    return costs
