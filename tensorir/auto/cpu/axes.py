"""Reshape a block's loops to suit its operands, and choose the one to vectorize."""

from __future__ import annotations

import itertools
import math

from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import Axis, Nest, Operand, volume
from tensorir.schedule.handles import BlockRV


def reshaped(sketch: Sketch, block: BlockRV) -> Nest:
    """Split and fuse loops so that each has constant strides and the innermost is long."""
    return _with_long_runs(sketch, block, with_even_strides(sketch, block))


def with_even_strides(sketch: Sketch, block: BlockRV) -> Nest:
    """Split each loop where an index divides it, as those of a packed or fused layout do."""
    nest = sketch.nest(block)
    polys = [poly for x in nest.operands for poly in (x.offset, *x.conditions)]
    divisions = [a.args for poly in polys for a in poly.atoms if a.kind in ("//", "%")]
    cuts: dict[Axis, list[int | None]] = {}
    for axis in nest.axes:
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
    if any(x.is_symbolic or x.is_guarded or x.is_scan for x in (outer, inner)):
        return False
    conditions = (poly for x in nest.operands for poly in x.conditions)
    is_tested = any(poly.varies({outer.var, inner.var}) for poly in conditions)
    return not is_tested and all(x.continues(outer, inner) for x in nest.operands)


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
                total += 3 if stride is None else 1.5
            elif stride == 2:
                total += 3 * vectors
            else:
                total += 2 if stride is None else 0.4 if _along(nest, operand, axis) else 1
        return total

    return min(reversed(axes), key=cost)


def _along(nest: Nest, operand: Operand, vector: Axis) -> Axis | None:
    """The axis along which an operand is contiguous, if a transpose can produce its vectors."""
    found = [x for x in nest.spatial if operand.stride(x) == 1 and x.size >= 4]
    return found[0] if found and vector.size >= 4 and not vector.reduces else None


def transposed_axis(nest: Nest, vector: Axis) -> Axis | None:
    strided = [x for x in nest.inputs if x.stride(vector) not in (None, -1, 0, 1, 2)]
    return next(filter(None, (_along(nest, operand, vector) for operand in strided)), None)
