"""Index-set splitting: dividing a statement's instances into pieces with simpler dependences."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorir.analysis.affine_nests import is_affine
from tensorir.analysis.polyhedra.graph import DependenceGraph, Dimension
from tensorir.arith import Guard, Poly
from tensorir.auto.affine.levels import Level, tiles_of
from tensorir.auto.affine.slices import Slice
from tensorir.ir import Var

_MOST_PIVOTS = 2


def has_coupled_axes(graph: DependenceGraph, part: Slice) -> bool:
    """Whether the range of one axis depends on another."""
    limits = graph.limits(part.piece)
    return any(sum(bool(part.slope(x, var)) for var in part.axes) > 1 for x in limits)


def separate_far_terms(level: Level, band: Sequence[Dimension], size: int) -> Level:
    """In a tile of results, split off from each reduction the terms that all its results have.
    Those form a rectangle, and read nothing that the tile itself computes."""
    for part in [x for x in level.slices.values() if x.reducing]:
        far: list[Poly] = []
        for limit in level.graph.limits(part.piece):
            strict = limit
            for dimension in band:
                value = dimension[part.piece]
                var = part.axis_of(value)
                if var is None or var in part.reducing or abs(part.slope(value, var)) != 1:
                    continue
                weight = part.slope(limit, var) * part.slope(value, var)
                corner = tiles_of(dimension, size)[part.piece] * size + (size - 1) * (weight < 0)
                strict += (corner - value) * weight
            if strict != limit and any(part.slope(limit, var) for var in part.reducing):
                far.append(strict)
        # The pieces are listed in the order of their terms, which then need not change.
        far.sort(key=lambda limit: -part.slope(limit, part.reducing[0]))
        near: list[Guard] = [(*far[:n], -limit - 1) for n, limit in enumerate(far)]
        below = sum(part.slope(limit, part.reducing[0]) > 0 for limit in far)
        if far:
            level, pieces = level.split(part.piece, [*near[:below], tuple(far), *near[below:]])
            level = level.shortened([pieces[x] for x in near if x in pieces], part.reducing, size)
    return level


def around_pivots(level: Level) -> Level:
    """Split an update in place before, at and after the row or column that it also reads, as in
    `D[i, j] = f(D[i, k], D[k, j])`. Only the instances at a pivot then order the others."""
    part, model = level.heaviest, level.graph.model
    writes = [access for access in part.accesses if access.is_write]
    gaps: dict[Poly, Var] = {}
    for write, read in itertools.product(writes, part.accesses):
        pairs = zip(model.indices(write), model.indices(read), strict=False)
        for gap in (a - b for a, b in pairs if read.memory == write.memory):
            moves = [var for var in part.axes if part.slope(gap, var)]
            is_linear = is_affine(gap, set(part.piece.loops)) and not any(x.args for x in gap.atoms)
            if is_linear and len(moves) == 1 and abs(part.slope(gap, moves[0])) == 1:
                gap *= part.slope(gap, moves[0])
                if all(level.graph.has_points(part.piece, (side - 1,)) for side in (gap, -gap)):
                    gaps[gap] = moves[0]
    if not 0 < len(gaps) <= _MOST_PIVOTS:
        return level
    ordered = sorted(gaps, key=lambda gap: [*part.axes].index(gaps[gap]))
    sides = [[(-gap - 1,), (gap, -gap), (gap - 1,)] for gap in ordered]
    guards: list[Guard] = [sum(choice, ()) for choice in itertools.product(*sides)]
    names = " and ".join(gaps[gap].name for gap in ordered)
    level.plan.remarks.append(f"split {names} around the elements that other iterations read")
    return level.split(part.piece, guards)[0]
