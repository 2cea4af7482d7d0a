"""Vectorize elementwise blocks, including copies and transposes."""

from __future__ import annotations

import math

from tensorir.auto.cpu.axes import reshaped, transposed_axis, vector_axis
from tensorir.auto.cpu.plans import by_stride
from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import Axis, Nest
from tensorir.ir import IntImm
from tensorir.schedule.handles import BlockRV, LoopRV

_UNROLLED_WORK = 160  # in vector instructions
_LONG_CHAIN = 16  # in additions
_WIDEST_SQUARE = 16  # Its code grows as the square of this.
_CHUNK = 1024  # the fewest elements that a thread takes of a single loop


def schedule_alone(sketch: Sketch, block: BlockRV) -> None:
    nest = sketch.nest(block)
    outer = schedule(sketch, block, is_root=nest.is_whole)
    sketch.parallelize(outer if nest.is_whole else (), sketch.work(nest))


def schedule(
    sketch: Sketch,
    block: BlockRV,
    unroll: bool = False,
    is_root: bool = False,
    follows_input: bool = False,
) -> list[LoopRV]:
    """Returns the loops outside the vector. `unroll` is for a tile that may stay in registers."""
    nest = reshaped(sketch, block)
    if not nest.spatial:
        return []
    sch, machine, lanes = sketch.sch, sketch.machine, sketch.machine.lanes(nest.dtype)
    vector, loops = vector_axis(nest, nest.spatial, lanes), sketch.loops(block, nest)
    if follows_input and nest.inputs:
        loops = {axis: loops[axis] for axis in by_stride(nest.inputs[0], nest.axes)}
    if (across := transposed_axis(nest, vector)) is not None:
        return _in_squares(sketch, nest, loops, vector, across)

    inner = loops.pop(vector)
    outer = list(loops.values())
    sketch.reorder(*outer, inner)

    def in_chunks(size: int) -> LoopRV:
        chunks, chunk = sch.split(inner, [None, size])
        outer.append(chunks)
        return chunk

    has_few_tasks = is_root and math.prod(map(sketch.size, outer)) < machine.enough_tasks
    if has_few_tasks and (vector.size >= 2 * _CHUNK or (vector.is_symbolic and not outer)):
        inner = in_chunks(_CHUNK)
    # A long dependence chain is latency-bound, unless several vectors are interleaved.
    width, size = lanes * machine.registers // 8, sketch.size(inner)
    is_even = not vector.is_symbolic and size > 8 * lanes and size % width == 0
    if nest.arithmetic >= _LONG_CHAIN and is_even:
        inner = in_chunks(width)
    sch.vectorize(inner)
    is_known = not any(axis.is_symbolic for axis in nest.axes)
    if unroll and outer and is_known and sketch.work(nest) <= _UNROLLED_WORK:
        sch.unroll(outer.pop())
    return outer


def _in_squares(
    sketch: Sketch, nest: Nest, loops: dict[Axis, LoopRV], vector: Axis, across: Axis
) -> list[LoopRV]:
    """An unrolled loop around the vector, whose strided loads lowering turns into shuffles."""
    width = min(sketch.machine.lanes(nest.dtype), _WIDEST_SQUARE)
    height = 4 if nest.arithmetic >= _LONG_CHAIN else max(width, 8)
    outer = [loop for axis, loop in loops.items() if axis not in (vector, across)]

    def part(axis: Axis, most: int) -> LoopRV:
        size = _even_part(axis, most)
        if size == axis.size and not axis.is_symbolic:
            return loops[axis]
        squares, within = sketch.sch.split(loops[axis], [None, size])
        outer.append(squares)
        return within

    lanes, rows = part(vector, width), part(across, height)
    sketch.reorder(*outer, rows, lanes)
    sketch.sch.unroll(rows)
    sketch.sch.vectorize(lanes)
    return outer


def stagger_rows(sketch: Sketch, block: BlockRV) -> None:
    """Pad a temporary's rows if their pitch is a large power of two, to avoid L1 conflicts."""
    buffer = sketch.nest(block).outputs[0].buffer
    length = buffer.shape[-1] if len(buffer.shape) > 1 else None
    if isinstance(length, IntImm) and length.value * buffer.dtype.bytes % 1024 == 0:
        line = 64 // buffer.dtype.bytes
        sketch.sch.storage_align(block, 0, len(buffer.shape) - 2, 2 * line, line)


def _even_part(axis: Axis, most: int) -> int:
    """A size for a tile: if possible, a multiple of four that leaves no remainder."""
    if axis.is_symbolic:
        return most
    sizes = [size for size in range(most, most // 2 - 1, -4) if size and axis.size % size == 0]
    return sizes[0] if sizes else min(most, axis.size)
