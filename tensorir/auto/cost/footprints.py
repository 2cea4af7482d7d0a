"""How much of an array a box of loop iterations touches, and in what pieces."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorir.auto.cost.machine import LINE, PAGE
from tensorir.auto.stages.nest import Axis, Nest, Operand, ceildiv


class Footprint(NamedTuple):
    pieces: int
    run: int  # the contiguous bytes of each piece
    pitch: int = 0  # the bytes from one piece to the next, where that is a known constant

    @property
    def moved(self) -> int:
        """The bytes of the cache lines that hold it."""
        return self.pieces * max(self.run, LINE)

    @property
    def occupied(self) -> int:
        """The share of a cache that it takes. Pieces at a round pitch can use only a few sets."""
        crowding = math.gcd(self.pitch, PAGE) if self.pitch and self.pieces > 8 else LINE
        return self.pieces * max(self.run, crowding, LINE)


class Layout:
    """An operand's axes in the order of their strides."""

    def __init__(self, operand: Operand, nest: Nest) -> None:
        self.bytes = operand.buffer.dtype.bytes
        used = [axis for axis in (*nest.shared, *nest.axes) if operand.uses(axis)]
        strides = {axis: operand.stride(axis) for axis in used}
        self.exact = {axis for axis in used if (step := operand.step(axis)) and not step.terms}
        if operand.buffer in nest.made_inside and operand.buffer in nest.temporaries:
            strides, self.exact = _in_tile(operand, nest.axes), set()
        ordered = [
            (abs(s) if s else _rough_stride(operand, axis), axis) for axis, s in strides.items()
        ]
        self.strides = sorted(ordered, key=lambda pair: pair[0])
        self.size = self.footprint({axis: axis.size for axis in used}).moved

    def footprint(self, extents: Mapping[Axis, int]) -> Footprint:
        """An axis that is not in `extents` has one iteration. Windows that overlap count once."""
        run, pieces, pitch, spacing, count = 1, 1, 0, 0, 1
        for stride, axis in self.strides:
            extent = extents.get(axis, 1)
            if extent == 1:
                continue
            if not spacing and (stride <= run or stride * self.bytes <= LINE):
                run += stride * (extent - 1)
            elif stride <= spacing * count:
                count += min(stride // spacing, count) * (extent - 1)
            else:
                pitch = pitch if spacing else stride * self.bytes * (axis in self.exact)
                pieces, spacing, count = pieces * count, stride, extent
        return Footprint(pieces * count, run * self.bytes, pitch)


def _in_tile(operand: Operand, axes: Sequence[Axis]) -> dict[Axis, int | None]:
    """The strides of a temporary once lowering has shrunk it to what these axes cover."""
    strides: dict[Axis, int | None] = {}
    size = 1
    for index in reversed(operand.indices):
        weights = {x: abs(index.weight(x.var)) or 1 for x in axes if index.varies({x.var})}
        strides |= {axis: weight * size for axis, weight in weights.items()}
        size *= 1 + sum(weight * (axis.size - 1) for axis, weight in weights.items())
    return strides


def _rough_stride(operand: Operand, axis: Axis) -> int:
    """For an axis that is divided or loaded: 1 in the last index, and otherwise very large."""
    return 1 if operand.indices[-1].varies({axis.var}) and axis.var not in operand.keys else 1 << 40


def spread(axes: Sequence[Axis], count: int) -> dict[Axis, int]:
    """The extents of fused axes that `count` consecutive iterations cover."""
    extents = {}
    for axis in reversed(axes):
        extents[axis], count = min(count, axis.size), ceildiv(count, axis.size)
    return extents
