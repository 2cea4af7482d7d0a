"""Plan and apply the vector code of elementwise blocks, including copies, transposes and scans."""

from __future__ import annotations

from typing import Literal, NamedTuple

from tensorir.auto.cost.machine import LINE, PAGE, Machine
from tensorir.auto.cpu.axes import interleaved_group, reshaped, transposed_axis, vector_axis
from tensorir.auto.cpu.plans import by_stride
from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import Axis, Nest, ceildiv, volume
from tensorir.ir import IntImm
from tensorir.schedule.handles import BlockRV, LoopRV

# "tile" copies a register tile, and "pack" fills a buffer in the order of its source.
Purpose = Literal["map", "tile", "pack"]

_UNROLLED_WORK = 160  # in vector instructions
_LONG_CHAIN = 16  # in additions
_WIDEST_SQUARE = 16  # Its code grows as the square of this.
_CHUNK = 1024  # the fewest elements that a thread takes of a single loop


class MapPlan(NamedTuple):
    """The loops are `outer`, the pieces of `vector`, the scans, `rows`, and the lanes."""

    outer: list[Axis]
    vector: Axis
    pieces: list[int]  # the sizes into which the vector axis is split, if any
    rows: Axis | None = None  # an axis that is unrolled around the vector
    height: int = 0  # how much of it; 0 for all


def plan_map(nest: Nest, machine: Machine, purpose: Purpose) -> MapPlan | None:
    lanes, free = machine.lanes(nest.dtype), [x for x in nest.spatial if not x.is_scan]
    if not free:
        return None
    group = interleaved_group(nest)
    vector = nest.axes[-1] if group > 1 else vector_axis(nest, free, lanes)
    is_ordered = purpose == "pack" and bool(nest.inputs)
    outer = by_stride(nest.inputs[0], nest.axes) if is_ordered else list(nest.axes)
    outer.remove(vector)
    if not nest.has_loops and (across := transposed_axis(nest, vector, group)) is not None:
        # Lowering turns the strided loads of the unrolled rows into shuffles.
        outer.remove(across)
        width = _even_part(vector, min(machine.vector_bytes // 4, _WIDEST_SQUARE, lanes) * group)
        is_long = nest.arithmetic >= _LONG_CHAIN
        height = _even_part(across, 4 if is_long else max(min(lanes, width, _WIDEST_SQUARE), 8))
        if across.is_scan:  # Its rows may share a set of the cache, so each line is used at once.
            height = _even_part(across, LINE // nest.dtype.bytes)
            if not is_long and _rows_share_sets(nest, vector):
                width = _even_part(vector, min(machine.l1_ways // 2, width))
                height = _even_part(across, min(2 * LINE // nest.dtype.bytes, 32))
        return MapPlan(outer, vector, [width], across, height)

    pieces = []
    tasks = volume(axis for axis in outer if not axis.is_scan)
    if nest.is_whole and purpose != "tile" and tasks < machine.enough_tasks:
        if any(axis.is_scan for axis in outer):
            pieces.append(max(ceildiv(vector.size, machine.cores * 4 * lanes), 1) * 4 * lanes)
        elif vector.size >= 2 * _CHUNK or (vector.is_symbolic and not outer):
            pieces.append(_CHUNK)
    # A long dependence chain is latency-bound, unless several vectors are interleaved.
    width, size = lanes * machine.registers // 8, pieces[0] if pieces else vector.size
    is_even = not vector.is_symbolic and size > 8 * lanes and size % width == 0
    if nest.has_sparse_rows:  # Each vector makes its own pass over the row.
        pieces = [2 * lanes if vector.is_symbolic else _even_part(vector, 4 * width)]
    elif nest.has_loops:
        pieces = [pieces[0] // lanes, lanes] if pieces else [lanes]
    elif nest.arithmetic >= _LONG_CHAIN and is_even:
        pieces = [pieces[0] // width, width] if pieces else [width]

    parts = [
        x
        for x in outer
        if x.size <= 8 and not x.is_symbolic and not any(y.uses(x) for y in nest.inputs)
    ]
    if is_ordered and parts:  # They are parts of a word, and unrolling makes the shifts constant.
        return MapPlan([x for x in outer if x is not parts[0]], vector, pieces, parts[0])
    last = nest.axes[-1]
    if last is not vector and last.size <= 4 and not (last.is_symbolic or last.is_scan):
        # Lowering interleaves the strided stores of the unrolled rows.
        return MapPlan([x for x in outer if x is not last], vector, pieces or [lanes], last)
    work = volume(nest.axes) * (len(nest.operands) + nest.arithmetic) / lanes
    is_known = not any(axis.is_symbolic for axis in nest.axes)
    if purpose == "tile" and outer and is_known and work <= _UNROLLED_WORK:
        return MapPlan(outer[:-1], vector, pieces, outer[-1])
    return MapPlan(outer, vector, pieces)


def _rows_share_sets(nest: Nest, rows: Axis) -> bool:
    """Whether the rows may be a multiple of half a page apart. Then too many of them at once evict
    each other from L1, and their loads wait for stores that only seem to overlap."""
    step = nest.outputs[0].step(rows)
    return step is None or step.const * nest.outputs[0].buffer.dtype.bytes % (PAGE // 2) == 0


def _even_part(axis: Axis, most: int) -> int:
    """A size for a tile: if possible, a multiple of four that leaves no remainder."""
    if axis.is_symbolic:
        return most
    sizes = [size for size in range(most, most // 2 - 1, -4) if size and axis.size % size == 0]
    return sizes[0] if sizes else min(most, axis.size)


def schedule(sketch: Sketch, block: BlockRV, purpose: Purpose = "map") -> None:
    """Vectorize a block. It also gets the threads, unless it shares a loop with another."""
    sch, nest = sketch.sch, reshaped(sketch, block)
    if (plan := plan_map(nest, sketch.machine, purpose)) is None:
        return
    loops = sketch.loops(block, nest)

    def split(axis: Axis, sizes: list[int]) -> list[LoopRV]:
        is_whole = not sizes or (sizes[0] >= axis.size and not axis.is_symbolic and len(sizes) == 1)
        return [loops[axis]] if is_whole else sch.split(loops[axis], [None, *sizes])

    *pieces, lanes = split(plan.vector, plan.pieces)
    rows = split(plan.rows, [plan.height] if plan.height else []) if plan.rows else []
    scans = [loops[axis] for axis in plan.outer if axis.is_scan]
    outer = [*(loops[axis] for axis in plan.outer if not axis.is_scan), *pieces[:1]]
    is_ordered = bool(scans) or bool(plan.rows and plan.rows.is_scan)
    sketch.reorder(*outer, *scans, *pieces[1:], *rows, lanes)
    if rows:
        sch.unroll(rows[-1])
    is_scatter = any(x.offset.is_data and x.stride(plan.vector) is None for x in nest.outputs)
    if not is_scatter or nest.arithmetic >= _LONG_CHAIN:  # It would store one lane at a time.
        sch.vectorize(lanes)
    if nest.is_whole and not nest.shared:
        sketch.parallelize(
            outer if is_ordered or pieces[1:] else outer + rows[:-1], sketch.work(nest)
        )


def stagger_rows(sketch: Sketch, block: BlockRV) -> None:
    """Pad a temporary's rows if their pitch is a large power of two, to avoid L1 conflicts."""
    buffer = sketch.nest(block).outputs[0].buffer
    length = buffer.shape[-1] if len(buffer.shape) > 1 else None
    if isinstance(length, IntImm) and length.value * buffer.dtype.bytes % 1024 == 0:
        line = LINE // buffer.dtype.bytes
        sketch.sch.storage_align(block, 0, len(buffer.shape) - 2, 2 * line, line)
