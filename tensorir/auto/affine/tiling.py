"""Tiling a band of permutable loops: around a product, or across the time steps of a stencil."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tensorir.analysis.polyhedra.graph import Carries, Dimension
from tensorir.auto.affine import splitting
from tensorir.auto.affine.innermost import best_order, contiguous_axis
from tensorir.auto.affine.levels import Action, Level, tiles_of
from tensorir.auto.affine.slices import Slice
from tensorir.auto.cost.machine import LINE, PAGE
from tensorir.auto.stages.nest import ceildiv
from tensorir.ir import Var

_REGISTER_TILES = 24  # a size that most register tiles divide
_PLANE_ASPECT = 16  # of a 2-D tile. With longer rows, a wavefront has too few tiles to balance.
_TIME_STEPS = {1: 64, 2: 24, 3: 6}  # in a tile, by its other dimensions; each step adds a halo


def tiled(level: Level) -> Level | None:
    """The level inside one tile, if tiling pays."""
    if level.is_tiled or len(level.heaviest.axes) < 2:
        return None
    return _around_product(level) or _across_time(level)


def _in_tiles(level: Level, band: Sequence[Dimension], sizes: Sequence[int]) -> Level:
    """The threads get a loop over tiles that carries nothing, or else the tiles of a wavefront."""
    part, remarks = level.heaviest, level.plan.remarks
    tiles = [tiles_of(x, size) for x, size in zip(band, sizes, strict=True)]
    counts = [ceildiv(part.span(x), size) for x, size in zip(band, sizes, strict=True)]
    labels, order = [*map(level.label, band)], list(range(len(band)))
    longest = sorted((n for n in order if counts[n] > 1), key=lambda n: -counts[n])
    free = [n for n in longest if not level.graph.carries(tiles[n])]
    loops: list[tuple[Dimension, str, list[Action]]]
    loops = [(tiles[n], f"{labels[n]}_tile", []) for n in order]
    if level.wants_threads and free:
        loops.insert(0, (*loops.pop(free[0])[:2], ["parallel"]))
    elif level.wants_threads and len(longest) > 1:
        first, second = longest[:2]
        wave = {piece: value + tiles[second][piece] for piece, value in tiles[first].items()}
        loops = [loop for n, loop in enumerate(loops) if n not in longest[:2]]
        has_sums = level.graph.inside(wave).carries(tiles[second]) is Carries.REDUCTIONS
        action: Action = "parallel_reduction" if has_sums else "parallel"
        loops += (wave, "wave", []), (tiles[second], f"{labels[second]}_tile", [action])
        level = replace(level, keeps_sums=level.keeps_sums or has_sums)
        remarks.append(f"the tiles run as a wavefront over {labels[first]} and {labels[second]}")
    is_threaded = level.is_threaded or any(actions for *_, actions in loops)
    for dimension, name, actions in loops:
        level = level.in_tiles(dimension, level.new_name(name, *actions))
    for dimension, size in zip(band, sizes, strict=True):
        level = level.cut(dimension, size)
    return replace(level, is_tiled=True, is_threaded=is_threaded)


def _describe(level: Level, band: Sequence[Dimension], sizes: Sequence[int]) -> str:
    part = level.heaviest
    skewed = [x for x in band if sum(bool(part.slope(x[part.piece], v)) for v in part.axes) > 1]
    text = f"tiled {' x '.join(map(str, sizes))} along {', '.join(map(level.label, band))}"
    return f"skewed {', '.join(map(level.label, skewed))}, and {text}" if skewed else text


def _scaled(level: Level, name: str, size: int) -> int:
    """The model's size, or one that a search prefers."""
    costs = {size * 2: 1.2, max(size // 2, 1): 1.2, size: 1.0}
    return level.plan.choices.choose(f"{level.plan.name}/{len(level.plan.names)}.{name}", costs)


# Products


def _around_product(level: Level) -> Level | None:
    """Tile the results. Most terms of a tile's results are then a rectangular product."""
    part, machine = level.heaviest, level.plan.machine
    side = max(math.isqrt(machine.l1 // 14), 2)  # Its results and a panel of each input fit in L1.
    side -= side % _REGISTER_TILES if side > _REGISTER_TILES else 0
    if all(part.axes[var].trips < side for var in part.reducing):
        return None
    if len(level.slices) == 1 and not splitting.has_coupled_axes(level.graph, part):
        return None
    spatial = [
        x for x in level.band if not any(part.slope(x[part.piece], k) for k in part.reducing)
    ]
    if len(spatial) == 2:  # A table that is filled by diagonals has these as its rows and columns.
        level = level.rebased(*spatial)
        part = level.heaviest
    by_axis = {_sole_axis(part, dimension): dimension for dimension in spatial}
    band = [by_axis[var] for var in _result_axes(part) if var in by_axis]
    if not band or len(band) < len(_result_axes(part)):
        return None
    least = min(part.span(dimension) for dimension in band)
    if least < 2 * side:
        return None
    sizes = [_scaled(level, "tile", side * (2 if least >= 48 * side else 1))] * len(band)
    level.plan.remarks.append(_describe(level, band, sizes))
    inside = _in_tiles(level, band, sizes)
    return splitting.separate_far_terms(inside, band, sizes[0])


def _result_axes(part: Slice) -> list[Var]:
    """Two axes along which different inputs are reused, or the only axis of the results."""
    spatial = part.spatial
    deep = [x for x in part.strides.values() if any(x[var] for var in part.reducing)]
    for a, b in reversed([*itertools.combinations(spatial, 2)]):
        if any(x[a] and not x[b] for x in deep) and any(x[b] and not x[a] for x in deep):
            return [a, b]
    return spatial if len(spatial) == 1 else []


def _sole_axis(part: Slice, dimension: Dimension) -> Var | None:
    slopes = {var: abs(part.slope(dimension[part.piece], var)) for var in part.axes}
    return part.axis(dimension) if sum(slopes.values()) == 1 else None


# Stencils and recurrences


def _across_time(level: Level) -> Level | None:
    """If the outer loop carries dependences, a tile takes several of its steps while its data is in
    the cache. Tiles also give the threads work where no loop is parallel."""
    part, machine = level.heaviest, level.plan.machine
    band = [x for x in level.band if part.axis(x) is not None]
    if band and part.span(band[0]) < 4 and level.graph.carries(band[0]) is Carries.DEPENDENCES:
        return None  # Inside a few phases, such as the colours of a grid, loops may be parallel.
    band = [x for x in band if part.span(x) >= 4]
    if len(band) < 2 or any(level.graph.carries(x) < Carries.DEPENDENCES for x in band[:2]):
        return None
    time, *space = band
    step = level.cut(time, 1)
    is_reused = level.footprint < step.footprint * part.span(time) / 2
    is_large = is_reused and step.footprint > machine.l2 * machine.cores
    if not is_large and not (level.wants_threads and _is_serial(level.in_loop(time, ""))):
        return None
    steps = min(_TIME_STEPS.get(len(space), 2), part.span(time))
    sizes = _space_tile(step, space)
    if len(space) == 1 and level.wants_threads:  # A wavefront needs several tiles of each.
        steps = min(steps, max(part.span(time) // (2 * machine.cores), 4))
        most = max(part.span(space[0]) // (2 * machine.cores), machine.l1 // 256, 2)
        sizes = [min(sizes[0], 1 << most.bit_length() - 1)]
    sizes = [_scaled(level, "steps", _even(part.span(time), steps)), *sizes]
    level.plan.remarks.append(_describe(level, band, sizes))
    return _in_tiles(level, band, sizes)


def _is_serial(step: Level) -> bool:
    """Whether one time step has no work for the threads."""
    if not step.wants_threads:
        return True
    graph = next(x for x in step.graph.components() if step.heaviest.piece in x.pieces)
    own = step.among(graph)
    return len(graph.pieces) > 1 or best_order(own).carries is Carries.DEPENDENCES


def _space_tile(step: Level, space: Sequence[Dimension]) -> list[int]:
    """Sizes with which one time step of a tile fits in the cache. Its rows stay long."""
    part, machine = step.heaviest, step.plan.machine
    inner = contiguous_axis(part, machine)
    is_row = [part.axis(x) is inner for x in space]
    spans = [part.span(x) for x in space]
    sizes = [1 << (span - 1).bit_length() for span in spans]
    line = max(min(LINE, machine.l1 // 16) // part.dtype.bytes, 1)
    aspect = _PLANE_ASPECT if len(space) == 2 else PAGE // part.dtype.bytes // 16
    weights = [aspect if row else 1 for row in is_row]
    budget = machine.l2 // (4 if len(space) == 1 else 2)

    def held() -> int:
        level = step
        for dimension, size in zip(space, sizes, strict=True):
            level = level.cut(dimension, size)
        return level.footprint

    while held() > budget:
        shrinkable = [n for n, size in enumerate(sizes) if size > (2 * line if is_row[n] else 2)]
        if not shrinkable:
            break
        sizes[max(shrinkable, key=lambda n: sizes[n] / weights[n])] //= 2
    return [2 * size if size >= span else size for size, span in zip(sizes, spans, strict=True)]


def _even(span: int, most: int) -> int:
    return ceildiv(span, ceildiv(span, most))
