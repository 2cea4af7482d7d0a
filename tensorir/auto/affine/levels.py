"""A level of a plan under construction: some statements, inside the loops chosen so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

from tensorir import arith
from tensorir.analysis.affine_nests import identifier
from tensorir.analysis.polyhedra.graph import DependenceGraph, Dimension, Piece
from tensorir.arith import Facts, Guard, Poly, variable
from tensorir.auto.affine.slices import Slice, footprint
from tensorir.auto.choices import Choices
from tensorir.auto.cost.machine import Machine
from tensorir.ir import Var

# What to do with a generated loop. "unroll" is for its full tiles, and "plan" gives the full tiles
# of the nest that starts there to the planner of reductions.
Action: TypeAlias = Literal[
    "parallel", "parallel_reduction", "vectorize", "vectorize_reduction", "unroll", "plan"
]

_WORTH_THREADS = 4  # launches


@dataclass
class Plan:
    """The result, to which every level adds. Each loop has a name of its own."""

    machine: Machine
    choices: Choices
    name: str  # prefixes the names of its choices
    slices: list[Slice] = field(default_factory=list)  # each with its complete time
    actions: list[tuple[str, Action]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


@dataclass(frozen=True, eq=False)
class Level:
    plan: Plan
    graph: DependenceGraph
    slices: Mapping[Piece, Slice]
    is_threaded: bool = False  # An outer loop is parallel.
    is_tiled: bool = False
    keeps_sums: bool = False  # Reductions must stay as they are written.

    @cached_property
    def heaviest(self) -> Slice:
        return max(self.slices.values(), key=lambda part: part.work)

    @cached_property
    def footprint(self) -> int:
        return footprint(self.slices.values())

    @property
    def wants_threads(self) -> bool:
        machine = self.plan.machine
        work = sum(part.work / machine.lanes(part.dtype) for part in self.slices.values())
        return (
            machine.cores > 1 and not self.is_threaded and work >= _WORTH_THREADS * machine.launch
        )

    @cached_property
    def band(self) -> list[Dimension]:
        """Permutable dimensions that some slice still varies along, in the heaviest one's order."""
        moving = [
            x for x in self.graph.band() if any(s.varies_along(x) for s in self.slices.values())
        ]
        order = [None, *self.heaviest.axes]
        return sorted(moving, key=lambda x: order.index(self.heaviest.axis(x)))

    def label(self, dimension: Dimension) -> str:
        """The name of the loop that a dimension stands for in the heaviest statement."""
        parts = sorted(self.slices.values(), key=lambda part: -part.work)
        found = (part.axis(dimension) for part in parts)
        return next((var.name for var in found if var is not None), "c")

    def new_name(self, stem: str, *actions: Action) -> str:
        name = identifier(stem, {*self.plan.names, *self.graph.model.notation.values})
        self.plan.names.add(name)
        self.plan.actions += [(name, action) for action in actions]
        return name

    def _mapped(self, change: Callable[[Slice], Slice]) -> Level:
        return replace(self, slices={piece: change(x) for piece, x in self.slices.items()})

    def among(self, graph: DependenceGraph, position: int | None = None) -> Level:
        """Some of its pieces, which run at a position among the others."""
        level = replace(self, graph=graph, slices={x: self.slices[x] for x in graph.pieces})
        return level if position is None else level._mapped(lambda x: x.at("", Poly.of(position)))

    def in_loop(self, dimension: Dimension, name: str) -> Level:
        level = self._mapped(lambda x: x.in_loop(name, dimension[x.piece]))
        return replace(level, graph=self.graph.inside(dimension))

    def cut(self, dimension: Dimension, size: int) -> Level:
        """With the estimates for one tile, and no new loop."""
        return self._mapped(lambda x: x.cut(dimension[x.piece], size))

    def rebased(self, first: Dimension, second: Dimension) -> Level:
        return self._mapped(lambda x: x.rebased(first, second))

    def shortened(self, pieces: Sequence[Piece], axes: Sequence[Var], size: int) -> Level:
        """With the estimate that some axes of some pieces take at most `size` values."""
        level = self
        for var in axes:
            level = level.cut({x: variable(var) * (x in pieces) for x in self.slices}, size)
        return level

    def in_tiles(self, tiles: Dimension, name: str) -> Level:
        """Inside a loop over a dimension that numbers tiles, and so fixes no axis."""
        level = self._mapped(lambda x: x.at(name, tiles[x.piece]))
        return replace(level, graph=self.graph.inside(tiles))

    def split(self, piece: Piece, guards: Sequence[Guard]) -> tuple[Level, dict[Guard, Piece]]:
        graph, parts = self.graph.split(piece, guards)
        old = self.slices[piece]
        slices = {x: self.slices.get(x) or old.as_part(graph, x) for x in graph.pieces}
        return replace(self, graph=graph, slices=slices), parts


def tiles_of(dimension: Dimension, size: int) -> Dimension:
    return {piece: arith.floordiv(x, Poly.of(size), Facts()) for piece, x in dimension.items()}
