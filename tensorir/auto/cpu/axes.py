"""Reshape a block's loops to suit its operands, and choose the one to vectorize."""

from __future__ import annotations

import itertools
import math

from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import Axis, Nest, Operand, volume
from tensorir.schedule.handles import BlockRV


def reshaped(sketch: Sketch, block: BlockRV) -> Nest:
    """Split and fuse loops so that each has constant strides and the innermost is long."""
    return _with_long_rows(sketch, block, _with_even_strides(sketch, block))


def _with_even_strides(sketch: Sketch, block: BlockRV) -> Nest:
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


def _with_long_rows(sketch: Sketch, block: BlockRV, nest: Nest) -> Nest:
    """Fuse the innermost loops while they would leave much of a vector unused."""
    lanes, joined = sketch.machine.lanes(nest.dtype), nest.axes[-1:]
    for axis in reversed(nest.axes[:-1]):
        is_long = volume(joined) >= 4 * lanes or volume(joined) % lanes == 0
        if is_long or not _continues(nest, axis, joined[0]):
            break
        joined.insert(0, axis)
    if len(joined) < 2:
        return nest
    loops = sketch.sch.get_loops(block)
    ids = [loop.id for loop in loops]
    sketch.sch.fuse(*loops[ids.index(joined[0].loop.id) :])
    return sketch.nest(block)


def _continues(nest: Nest, outer: Axis, inner: Axis) -> bool:
    """Whether two axes are contiguous in every operand, so that they can be fused."""
    if outer.is_symbolic or inner.is_symbolic or any(x.conditions for x in nest.operands):
        return False
    strides = [(x.stride(outer), x.stride(inner)) for x in nest.operands]
    return all(short is not None and long == short * inner.size for long, short in strides)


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
