"""Reshape a block's loops to suit its operands, and choose the one to vectorize."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import Axis, Nest, Operand, volume
from tensorir.schedule.handles import BlockRV


def reshaped(sketch: Sketch, block: BlockRV) -> Nest:
    """Split and fuse loops so that each has constant strides and the innermost is long."""
    nest = sketch.nest(block)
    nest = with_even_strides(sketch, block, [x for x in nest.axes[-1:] if _is_shuffled(nest, x)])
    return _with_whole_words(sketch, block, _with_long_runs(sketch, block, nest))


def _is_shuffled(nest: Nest, axis: Axis) -> bool:
    """Whether an axis can be vectorized as it is, with shuffles for the inputs that divide it."""
    is_plain = all(x.stride(axis) == 1 for x in nest.outputs) and axis.size >= 8
    return is_plain and all(x.stride(axis) in (0, 1) or _stays_near(x, axis) for x in nest.inputs)


def _stays_near(operand: Operand, axis: Axis) -> bool:
    """Whether only the last index uses an axis, and divides it by no more than a vector's lanes."""
    *others, last = operand.indices
    divisions = [a for a in last.atoms if a.kind in ("//", "%") and a.varies({axis.var})]
    is_short = all((atom.args[1].value or 9) <= 8 for atom in divisions)
    is_even = operand.stride(axis) is not None or last.is_data
    return is_short and not (is_even or any(index.varies({axis.var}) for index in others))


def _with_whole_words(sketch: Sketch, block: BlockRV, nest: Nest) -> Nest:
    """Fuse the last two loops of a copy that interleaves narrow elements for a dot product."""
    if len(nest.axes) < 2 or len(nest.outputs) != 1 or nest.axes[-1].is_symbolic:
        return nest
    outer, inner = nest.axes[-2:]
    is_word = inner.size * nest.outputs[0].buffer.dtype.bytes in (4, 8) and inner.size < outer.size
    if not is_word or outer.is_symbolic or not nest.outputs[0].continues(outer, inner):
        return nest
    sketch.sch.fuse(*sketch.sch.get_loops(block)[nest.around.index(outer.loop) :])
    return sketch.nest(block)


def interleaved_group(nest: Nest) -> int:
    """The elements in a word, if the last loop runs over words and the elements in each; or 1."""
    last = nest.axes[-1]
    if any(x.stride(last) != 1 or x.buffer.dtype.bytes >= 4 for x in nest.outputs):
        return 1
    atoms = [a for x in nest.inputs for a in x.offset.atoms if a.kind in ("//", "%")]
    sizes = {a.args[1].value or 1 for a in atoms if a.args[0].weight(last.var) == 1}
    return max((size for size in sizes if size <= 8), default=1)


def with_even_strides(sketch: Sketch, block: BlockRV, kept: Sequence[Axis] = ()) -> Nest:
    """Split each loop where an index divides it, as those of a packed or fused layout do."""
    nest = sketch.nest(block)
    polys = [poly for x in nest.operands for poly in (x.offset, *x.conditions)]
    divisions = [a.args for poly in polys for a in poly.atoms if a.kind in ("//", "%")]
    cuts: dict[Axis, list[int | None]] = {}
    for axis in (axis for axis in nest.axes if axis not in kept):
        periods = set()
        for dividend, divisor in divisions:
            own, rest = dividend.split({axis.var})
            if own.atom is not None and own.atom.var is axis.var and divisor.value:
                period = math.gcd(divisor.value, *(weight for _, weight in rest.items()))
                is_worth_it = period >= 4 or period == divisor.value
                if is_worth_it and (axis.is_symbolic or period < axis.size):
                    periods.add(period)
        chain = [1]
        for period in sorted(periods):
            if period % chain[-1] == 0 and period > chain[-1]:
                chain.append(period)
        if len(chain) > 1:
            cuts[axis] = [None, *(b // a for a, b in reversed([*itertools.pairwise(chain)]))]
    if not cuts:
        return nest
    loops = sketch.loops(block, nest)
    for axis, factors in cuts.items():
        sketch.sch.split(loops[axis], factors)
    return sketch.nest(block)


def _with_long_runs(sketch: Sketch, block: BlockRV, nest: Nest) -> Nest:
    """Fuse the loops along which an operand is contiguous, while they would leave much of a vector
    unused."""
    lanes, runs = sketch.machine.lanes(nest.dtype), []
    pending = list(nest.axes)
    while pending:
        joined = [pending.pop()]
        is_contiguous = any(x.stride(joined[0]) == 1 for x in nest.operands)
        while is_contiguous and pending and _continues(nest, pending[-1], joined[0]):
            if volume(joined) >= 4 * lanes or volume(joined) % lanes == 0:
                break
            joined.insert(0, pending.pop())
        runs += [joined] if len(joined) > 1 else []
    if not runs:
        return nest
    loops = sketch.sch.get_loops(block)
    ids = [loop.id for loop in loops]
    for run in runs:
        sketch.sch.fuse(*loops[ids.index(run[0].loop.id) : ids.index(run[-1].loop.id) + 1])
    return sketch.nest(block)


def _continues(nest: Nest, outer: Axis, inner: Axis) -> bool:
    """Whether two axes are contiguous in every operand, so that they can be fused."""
    if inner.is_symbolic or outer.is_scan or inner.is_scan:
        return False
    for poly in (*nest.guards, *(poly for x in nest.operands for poly in x.conditions)):
        (long, rest), (short, other) = poly.factor(outer.var), poly.factor(inner.var)
        if (
            long != short * inner.size
            or outer.var in rest.variables
            or inner.var in other.variables
        ):
            return False
    return all(x.continues(outer, inner) for x in nest.operands)


def vector_axis(nest: Nest, axes: list[Axis], lanes: int) -> Axis:
    """The axis whose vectorization takes the fewest instructions per element."""

    def cost(axis: Axis) -> float:
        vectors = math.ceil(axis.size / lanes) / axis.size
        total = nest.arithmetic * vectors + (vectors if axis.reduces else 0)
        for operand in nest.operands:
            stride = operand.stride(axis)
            if stride in (0, 1, -1):
                total += vectors
            elif operand in nest.outputs:
                total += 3 * vectors if stride in (2, 3, 4) else 3 if stride is None else 2
            elif stride in (2, 3, 4) or _stays_near(operand, axis):
                total += 3 * vectors
            else:
                total += 0.4 if stride and _along(nest, operand, axis) else 1
        return total

    return min(reversed(axes), key=cost)


def _along(nest: Nest, operand: Operand, vector: Axis, group: int = 1) -> Axis | None:
    """The axis along which an operand is contiguous, if a transpose can produce its vectors."""
    found = [x for x in nest.spatial if operand.stride(x) == group and x.size >= 4]
    return found[0] if found and vector.size >= 4 and not vector.reduces else None


def transposed_axis(nest: Nest, vector: Axis, group: int) -> Axis | None:
    """`group` is the number of consecutive lanes that are contiguous in the inputs."""
    near = (-1, 0, 1, 2) if group > 1 else (None, -1, 0, 1, 2)
    strided = [x for x in nest.inputs if x.stride(vector) not in near]
    return next(filter(None, (_along(nest, x, vector, group) for x in strided)), None)
