"""Reductions other than matrix products. Their accumulators stay in vector registers.

If the results are contiguous in memory, as in pooling, a vector holds several. If the terms are
contiguous, as in the sum of a row, `rfactor` gives each lane a partial result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorir.auto.cost.model import ceildiv
from tensorir.auto.cpu import maps
from tensorir.auto.cpu.axes import reshaped, vector_axis
from tensorir.auto.sketch import AnchorStage, Sketch
from tensorir.auto.stages.nest import Axis, Nest, volume
from tensorir.ir import TRUE
from tensorir.schedule.handles import BlockRV, LoopRV

_CHAINS = 8  # independent results that keep two units with a latency of four cycles busy
_UNROLLED = 128  # The innermost reduction loop is unrolled if it updates no more vectors than this.


class _Tile(NamedTuple):
    vectors: int
    rows: int


def spread(sketch: Sketch, stage: AnchorStage) -> BlockRV | None:
    """If there are too few results to occupy the threads, split the terms among them."""
    nest, cores = sketch.nest(stage.block), sketch.machine.cores
    lanes = sketch.machine.lanes(nest.dtype)
    vector = vector_axis(nest, nest.axes, lanes)
    tasks = volume(nest.spatial) // (1 if vector.reduces else 16 * lanes)
    longest = next((axis for axis in nest.reducing if axis.size >= 2 * cores), None)
    if longest is None or tasks >= cores:
        return None
    is_open = longest.is_symbolic and not nest.spatial
    if not (sketch.wants_threads(sketch.work(nest)) or is_open):
        return None
    unit = 4 * lanes if longest is vector else 1
    length = ceildiv(longest.size, sketch.machine.enough_tasks * unit) * unit
    loops = sketch.loops(stage.block, nest)
    parts, _ = sketch.sch.split(loops[longest], [None, 16384 if is_open else length])
    sketch.reorder(parts, *(loops[x] for x in nest.axes[: nest.axes.index(longest)]))
    return sketch.sch.rfactor(parts, 0)


def schedule(sketch: Sketch, stage: AnchorStage, is_root: bool) -> list[LoopRV]:
    """Returns the loops outside a tile. The epilogue is fused into them."""
    nest = reshaped(sketch, stage.block)
    lanes = sketch.machine.lanes(nest.dtype)
    vector = vector_axis(nest, nest.axes, lanes)
    # A narrow product that was left for a micro-kernel, but did not get one, must keep its order.
    if vector.reduces and (vector.size < lanes or nest.has_narrow_sum) and nest.spatial:
        vector = vector_axis(nest, nest.spatial, lanes)
    row = _row_axis(nest, vector)
    tile = sketch.choices.choose_plan(stage.name, _tiles(sketch, nest, vector, row, is_root))

    sch, loops = sketch.sch, sketch.loops(stage.block, nest)
    inner = []
    width = tile.vectors * lanes if vector.is_symbolic else min(tile.vectors * lanes, vector.size)
    for axis, size in (row, tile.rows), (vector, width):
        if axis is not None and size == axis.size and not (axis.is_symbolic or axis.reduces):
            inner.append(loops.pop(axis))
        elif axis is not None and size > 1:
            loops[axis], part = sch.split(loops[axis], [None, size])
            inner.append(part)
    outer = [loops[axis] for axis in nest.spatial if axis in loops]
    steps = [loops[axis] for axis in nest.reducing]
    sketch.reorder(*outer, *steps, *inner)

    block, followers = stage.block, [stage.epilogue] if stage.epilogue else []
    if vector.reduces:
        block, followers = sch.rfactor(inner[-1], -1), [block, *followers]
    elif nest.block.init and len(nest.outputs) == 1 and not followers:
        followers = [sch.cache_write(block, 0, "local")]
    for follower in followers if outer else ():
        sch.reverse_compute_at(follower, outer[-1])
    if len(inner) > 1:
        sch.unroll(inner[0])
    sch.vectorize(inner[-1])
    last = nest.reducing[-1]
    is_short = last.size <= 8 and last.size * tile.vectors * tile.rows <= _UNROLLED
    if is_short and not last.is_symbolic and last is not vector:
        sch.unroll(steps[-1])
    if sch.get(block).init:
        sch.decompose_reduction(block, steps[0])
    for follower in followers:
        if follower is stage.block:
            _total(sketch, follower)
        else:
            maps.schedule(sketch, follower, unroll=True)
    return outer


def _total(sketch: Sketch, block: BlockRV) -> None:
    """Reduce the lanes of several rows at once; lowering transposes them in registers."""
    nest = sketch.nest(block)
    is_even = nest.block.predicate == TRUE and nest.spatial and nest.spatial[-1].size % 4 == 0
    if is_even and volume(nest.axes) <= 1024:
        loops = sketch.loops(block, nest)
        lane, row = loops[nest.reducing[-1]], loops[nest.spatial[-1]]
        sketch.reorder(lane, row)
        sketch.sch.unroll(lane)
        sketch.sch.vectorize(row)


def _row_axis(nest: Nest, vector: Axis) -> Axis | None:
    """The axis whose iterations share the most loads, and of those the innermost."""
    others = [axis for axis in reversed(nest.spatial) if axis is not vector]

    def shared(axis: Axis) -> int:
        return sum(x.uses(vector) and not x.uses(axis) for x in nest.inputs)

    return max(others, key=shared, default=None)


def _tiles(
    sketch: Sketch, nest: Nest, vector: Axis, row: Axis | None, is_root: bool
) -> dict[_Tile, float]:
    """The cycles for a vector of terms, in each tile that the registers hold."""
    machine = sketch.machine
    lanes = machine.lanes(nest.dtype)
    available = ceildiv(vector.size, lanes)
    is_short = volume(nest.reducing) < 64  # Then a large tile is mostly code to compile.
    registers = machine.registers * 5 // 8 if is_short or vector.reduces else machine.registers - 2
    costs = {}
    for vectors in (n for n in (1, 2, 3, 4, 8) if n <= available):
        for rows in _row_counts(nest, row, vector):
            if vectors * rows * len(nest.outputs) > registers - vectors and vectors * rows > 1:
                continue
            loads = sum(
                (vectors if x.uses(vector) else 1) * (rows if row and x.uses(row) else 1)
                for x in nest.inputs
            )
            results = vectors * rows
            cycles = max(loads, (nest.arithmetic - 1 or 1) * results, _CHAINS) / 2 + 0.4 * loads + 1
            steps = volume(nest.reducing) / (vectors * lanes if vector.reduces else 1)
            ending = results * (lanes if rows % 4 == 0 else 3 * lanes) if vector.reduces else 4
            cost = (cycles + ending / max(steps, 1)) / results * _waste(vector, vectors * lanes)
            costs[_Tile(vectors, rows)] = cost * (_waste(row, rows) if row else 1)

    read_once = [x for x in nest.inputs if x.stride(vector) == 1 and all(map(x.uses, nest.axes))]
    streamed = sum(nest.footprint(x, nest.axes) for x in read_once)
    if not vector.reduces and streamed > machine.l2 and volume(nest.reducing) >= 64:
        # Terms that are far apart stream from memory better in long rows, with the results in L1.
        tasks = machine.cores if is_root and volume(nest.spatial) == vector.size else 1
        parts = ceildiv(available, tasks * machine.l1 // 4 // machine.vector_bytes) * tasks
        if (vectors := ceildiv(available, parts)) > 8:
            costs[_Tile(vectors, 1)] = min(costs.values()) * 0.8
    return costs


def _row_counts(nest: Nest, row: Axis | None, vector: Axis) -> Sequence[int]:
    """A tile that may be partial is compiled in several versions, so it is kept small."""
    is_ragged = nest.block.predicate != TRUE or any(axis.is_symbolic for axis in nest.axes)
    most = 1 if row is None else min(row.size, 4 if is_ragged else 14)
    return [n for n in range(1, most + 1) if n.bit_count() == 1 or not vector.reduces]


def _waste(axis: Axis, size: int) -> float:
    """A partial tile takes as long as a whole one, and its code is compiled too."""
    is_even = axis.size % size == 0 or size > axis.size
    return math.ceil(axis.size / size) * size / axis.size * (1 if is_even else 1.1)
