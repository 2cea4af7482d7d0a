"""What is left of a statement inside some outer loops: its free axes, strides and footprint."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tensorir.analysis.accesses import Access
from tensorir.analysis.layouts import flat_index
from tensorir.analysis.polyhedra.graph import DependenceGraph, Dimension, Piece
from tensorir.arith import Poly, variable
from tensorir.auto.stages.nest import data_keys, work_of
from tensorir.ir import DType, For, Var, While
from tensorir.ir.traverse import body_exprs, substmts

_PROBE = 16  # Strides are measured over this many iterations, which sees through `i // 2`.
_LOOP_WORK = 32  # the assumed iterations of a loop inside a block
GATHER = 2**20  # the stride of an access whose index is loaded


class Axis(NamedTuple):
    """A loop variable that the outer loops do not determine."""

    value: Poly  # of a loop over it: the variable, unless the axes have been changed
    trips: int
    step: Mapping[Var, int]  # how the variables change when it advances, and no other axis does


@dataclass(frozen=True, eq=False)
class Slice:
    """The instances of a piece in one iteration of the loops of `time`. Sizes are estimates."""

    piece: Piece
    time: tuple[tuple[str, Poly], ...]  # each entry with the name of its loop, or ""
    axes: Mapping[Var, Axis]
    centre: Mapping[Var, int]  # typical values of the sizes and of the loop variables

    @staticmethod
    def of(graph: DependenceGraph, piece: Piece, sizes: Mapping[Var, int]) -> Slice:
        box = dict(zip(piece.loops, graph.box(piece, sizes), strict=True))
        axes = {var: Axis(variable(var), len(span), {var: 1}) for var, span in box.items()}
        centre = {**sizes, **{var: span[len(span) // 2] for var, span in box.items()}}
        return Slice(piece, (), axes, centre).as_part(graph, piece)

    def as_part(self, graph: DependenceGraph, piece: Piece) -> Slice:
        """For some of its instances, whose equalities may determine more variables."""
        found, limits = replace(self, piece=piece), graph.limits(piece)
        for equality in (limit for limit in limits if -limit in limits):
            found = found._fixing(equality)
        return found

    # Loops

    def slope(self, value: Poly, var: Var) -> int:
        return sum(value.weight(x) * step for x, step in self.axes[var].step.items())

    def axis_of(self, value: Poly) -> Var | None:
        """The innermost axis that changes a linear value. A loop over the value replaces it."""
        return next((var for var in reversed([*self.axes]) if self.slope(value, var)), None)

    def axis(self, dimension: Dimension) -> Var | None:
        return self.axis_of(dimension[self.piece])

    def varies_along(self, dimension: Dimension) -> bool:
        return self.axis(dimension) is not None

    def _fixing(self, value: Poly) -> Slice:
        if (gone := self.axis_of(value)) is None:
            return self
        pivot, axes = self.slope(value, gone), {}
        for var, axis in self.axes.items():
            if var is not gone:
                back = self.slope(value, var) * (1 if pivot > 0 else -1)
                scale, other = abs(pivot) if back else 1, self.axes[gone].step
                step = {
                    x: axis.step.get(x, 0) * scale - other.get(x, 0) * back
                    for x in self.piece.loops
                }
                axes[var] = axis._replace(step=step)
        return replace(self, axes=axes)

    def dimension(self, var: Var) -> Dimension:
        return {self.piece: self.axes[var].value}

    def rebased(self, first: Dimension, second: Dimension) -> Slice:
        """With two axes replaced by two dimensions, if those are another basis for them."""
        values = first[self.piece], second[self.piece]
        old = [var for var in self.axes if any(self.slope(value, var) for value in values)]
        if len(old) != 2:
            return self
        (a, b), (c, d) = ([self.slope(value, var) for var in old] for value in values)
        if abs(sign := a * d - b * c) != 1 or sum(map(bool, (a, b, c, d))) == 2:
            return self
        x, y = (self.axes[var] for var in old)
        axes = dict(self.axes)
        for var, value, (p, q) in zip(old, values, ((d, -c), (-b, a)), strict=True):
            step = {
                v: (x.step.get(v, 0) * p + y.step.get(v, 0) * q) * sign for v in self.piece.loops
            }
            axes[var] = Axis(value, max(x.trips, y.trips), step)
        return replace(self, axes=axes)

    def at(self, name: str, value: Poly) -> Slice:
        """With one more entry in its time, which leaves the axes as they are."""
        return replace(self, time=(*self.time, (name, value)))

    def in_loop(self, name: str, value: Poly) -> Slice:
        return self.at(name, value)._fixing(value)

    def cut(self, value: Poly, size: int) -> Slice:
        """In one tile of a value."""
        if (var := self.axis_of(value)) is None:
            return self
        trips = min(self.axes[var].trips, max(size // abs(self.slope(value, var)), 1))
        return replace(self, axes={**self.axes, var: self.axes[var]._replace(trips=trips)})

    def span(self, dimension: Dimension) -> int:
        """How many values a dimension takes."""
        value = dimension[self.piece]
        return 1 + sum(abs(self.slope(value, var)) * (x.trips - 1) for var, x in self.axes.items())

    # Accesses

    @cached_property
    def accesses(self) -> list[Access]:
        """One for each element that an instance uses, the writes first."""
        found: dict[object, Access] = {}
        for access in sorted(self.piece.statement.accesses, key=lambda a: not a.is_write):
            if access.indices is not None:
                found.setdefault((access.buffer, access.indices), access)
        return list(found.values())

    @cached_property
    def strides(self) -> dict[Access, dict[Var, float]]:
        """In elements, for each step of each axis."""
        found = {}
        for access in self.accesses:
            offset = flat_index(access.buffer, access.indices or (), access.site.facts)
            start, keys = offset.evaluate(self.centre), data_keys(access)
            found[access] = strides = dict[Var, float]()
            for var, (*_, step) in self.axes.items():
                moved = {x: self.centre[x] + count * _PROBE for x, count in step.items() if count}
                stride = (offset.evaluate({**self.centre, **moved}) - start) / _PROBE
                strides[var] = abs(stride) if keys.isdisjoint(moved) else GATHER
        return found

    def footprint(self, axes: Collection[Var]) -> dict[object, int]:
        """The bytes that some axes cover. Accesses that differ by constants count as one."""
        found: dict[object, int] = {}
        for access, strides in self.strides.items():
            count = math.prod(self.axes[var].trips for var in axes if strides[var])
            whole = math.prod(
                access.site.poly(x).evaluate(self.centre) for x in access.buffer.shape
            )
            key = access.memory, tuple(sorted(x for x in strides.values() if x))
            found[key] = min(count, max(whole, 1)) * access.buffer.dtype.bytes
        return found

    @cached_property
    def dtype(self) -> DType:
        types = (access.buffer.dtype for access in self.accesses)
        return max(types, key=lambda dtype: dtype.bytes, default=DType("float32"))

    @cached_property
    def spatial(self) -> list[Var]:
        """The axes that move a result."""
        writes = [strides for access, strides in self.strides.items() if access.is_write]
        return [var for var in self.axes if any(strides[var] for strides in writes)]

    @cached_property
    def reducing(self) -> list[Var]:
        """The other axes, if the block only accumulates."""
        block, accesses = self.piece.statement.block, self.piece.statement.accesses
        writes = [a for a in accesses if a.is_write and a.stmt not in block.init]
        is_sum = bool(writes) and all(a.reduction and a.reduction.op for a in writes)
        return [var for var in self.axes if is_sum and var not in self.spatial]

    def sums_along(self, var: Var) -> bool:
        """Whether some accumulation keeps its cell along an axis, whatever else is written."""
        writes = [x for x in self.piece.statement.accesses if x.is_write and x.reduction]
        cells = {(x.buffer, x.indices) for x in writes}
        return any((a.buffer, a.indices) in cells and not x[var] for a, x in self.strides.items())

    # Work

    @cached_property
    def has_loops(self) -> bool:
        return any(isinstance(x, For | While) for x in substmts(self.piece.statement.block.body))

    @cached_property
    def arithmetic(self) -> int:
        work = sum(map(work_of, body_exprs(self.piece.statement.block.body)))
        return work * (_LOOP_WORK if self.has_loops else 1)

    @property
    def instances(self) -> int:
        return math.prod(axis.trips for axis in self.axes.values())

    @property
    def work(self) -> int:
        """Roughly its scalar instructions."""
        return self.instances * (len(self.accesses) + self.arithmetic)


def footprint(parts: Iterable[Slice]) -> int:
    """The bytes that some slices cover. What several use alike counts once."""
    found: dict[object, int] = {}
    for part in parts:
        for key, size in part.footprint(part.axes).items():
            found[key] = max(size, found.get(key, 0))
    return sum(found.values())
