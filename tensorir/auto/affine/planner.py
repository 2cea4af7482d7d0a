"""Plan the loops of affine nests, from the outside in. No step is taken here.

At each level the statements are distributed into the components of their dependence graph, and
neighbours that share data along a parallel loop are fused in strips of it. A component is tiled if
that pays, or else gets one more outer loop. A single statement orders the loops that it has left.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorir.analysis import races
from tensorir.analysis.polyhedra.graph import Carries, DependenceGraph, Dimension
from tensorir.analysis.polyhedra.model import Model
from tensorir.arith import Poly, variable
from tensorir.auto.affine import innermost, splitting, tiling
from tensorir.auto.affine.levels import Action, Level, Plan, tiles_of
from tensorir.auto.affine.slices import Slice
from tensorir.auto.cost.machine import LINE
from tensorir.auto.stages.nest import ceildiv
from tensorir.ir import Var

Group = tuple[DependenceGraph, Dimension | None]  # with the dimension that fuses its components

_STRIP_ROWS = 8  # at least as many as a statement interleaves


def plan_loops(plan: Plan, model: Model, sizes: Mapping[Var, int]) -> None:
    """Fill in a plan. `sizes` has estimates for the model's parameters."""
    graph = DependenceGraph.of(model)
    _schedule(Level(plan, graph, {x: Slice.of(graph, x, sizes) for x in graph.pieces}))


def _schedule(level: Level, may_fuse: bool = True) -> None:
    components = [*map(level.among, level.graph.components())]
    groups = [*_fused(level, components)] if may_fuse else [(x.graph, None) for x in components]
    for position, (graph, shared) in enumerate(groups):
        own = level.among(graph, position if len(groups) > 1 else None)
        if shared is None:
            _component(own)
        else:
            _schedule(_in_shared_strips(own, shared), may_fuse=False)


def _component(level: Level) -> None:
    if not any(part.axes for part in level.slices.values()):
        _in_original_order(level)
    elif (outer := _independent_problems(level)) is not None:
        _schedule(_in_parallel(level, outer, 1))
    elif (tile := tiling.tiled(level)) is not None:
        _schedule(tile)
    elif len(level.slices) == 1 and not _has_serial_outer_loop(level):
        _statement(level)
    else:
        _peel_outer_loop(level)


def _in_original_order(level: Level) -> None:
    """The last resort, which keeps every dependence."""
    for part in level.slices.values():
        time = part.piece.statement.site.time[len(level.graph.model.outside.time) - 1 :]
        for entry in time if len(level.slices) > 1 else ():
            part = part.at("", variable(entry) if isinstance(entry, Var) else Poly.of(entry))
        level.plan.slices.append(part)


# Outer loops


def _independent_problems(level: Level) -> Dimension | None:
    """An outermost loop that carries nothing, around work that is planned as one problem."""
    part = level.heaviest
    if level.is_tiled or len(part.axes) < 3 or not level.wants_threads or part.reducing:
        return None
    if not level.band or (var := part.axis_of(level.band[0][part.piece])) is not next(
        iter(part.axes)
    ):
        return None
    is_outer = var is not innermost.contiguous_axis(part, level.plan.machine)
    is_long = var is not None and part.axes[var].trips >= level.plan.machine.enough_tasks // 2
    return (
        level.band[0] if is_outer and is_long and not level.graph.carries(level.band[0]) else None
    )


def _has_serial_outer_loop(level: Level) -> bool:
    """Whether the one statement's outer loop must stay outermost, whatever is done inside it."""
    part = level.heaviest
    if len(part.axes) < 2 or level.is_tiled:
        return False
    first, *others = (part.dimension(var) for var in part.axes)
    is_carried = level.graph.carries(first) is Carries.DEPENDENCES
    return is_carried and all(level.graph.carries(x) is Carries.REVERSES for x in others)


def _peel_outer_loop(level: Level) -> None:
    """Take one dimension of the band, and leave the contiguous one for last."""
    part, machine = level.heaviest, level.plan.machine
    inner = innermost.contiguous_axis(part, machine)
    band = sorted(level.band or _common_loop(level), key=lambda x: part.axis(x) is inner)
    if not band:
        _in_original_order(level)
        return
    free = [x for x in band if part.varies_along(x) and not level.graph.carries(x)]
    if free and level.wants_threads:
        _schedule(_in_parallel(level, free[0], _strip_size(level, free[0])))
        return
    if not level.is_tiled:
        _remark_on_dependence(level, band[0])
    inside = level.in_loop(band[0], level.new_name(level.label(band[0])))
    _schedule(inside if level.is_tiled else splitting.around_pivots(inside))


def _common_loop(level: Level) -> list[Dimension]:
    """The outermost loop of the program that all the pieces still have, if it is legal."""
    for loops in zip(*(piece.loops for piece in level.slices), strict=False):
        dimension = dict.fromkeys(level.slices, variable(loops[0]))
        if len(set(loops)) == 1 and any(x.varies_along(dimension) for x in level.slices.values()):
            return [dimension] * (level.graph.carries(dimension) is not Carries.REVERSES)
    return []


def _remark_on_dependence(level: Level, dimension: Dimension) -> None:
    if level.wants_threads and (conflict := level.graph.example(dimension)) is not None:
        remark = f"{level.label(dimension)} stays serial: {races.describe(conflict)}"
        level.plan.remarks.append(remark.removesuffix("."))


def _strip_size(level: Level, dimension: Dimension) -> int:
    """The iterations of a parallel loop that run together."""
    part, machine = level.heaviest, level.plan.machine
    if part.axis(dimension) is not innermost.contiguous_axis(part, machine):
        return 1
    # Each thread takes a piece of every row. Long pieces suit the prefetcher.
    line = max(LINE // part.dtype.bytes, 1)
    span = part.span(dimension)
    count = machine.enough_tasks if len(part.axes) == 1 else 2 * machine.cores
    return ceildiv(span, count * line) * line


def _in_parallel(
    level: Level, dimension: Dimension, size: int, action: Action = "parallel"
) -> Level:
    return replace(_in_strips(level, dimension, size, action), is_threaded=True)


def _in_strips(level: Level, dimension: Dimension, size: int, *actions: Action) -> Level:
    label = level.label(dimension)
    if size == 1:
        return level.in_loop(dimension, level.new_name(label, *actions))
    name = level.new_name(f"{label}_strip", *actions)
    return level.in_tiles(tiles_of(dimension, size), name).cut(dimension, size)


# One statement


def _statement(level: Level) -> None:
    part, order = level.heaviest, innermost.best_order(level)
    is_box = level.is_tiled or not splitting.has_coupled_axes(level.graph, part)
    if is_box and innermost.is_for_planner(level):
        innermost.schedule_statement(level, order, is_planned=True)
        return
    if level.wants_threads:
        level = _with_threads(level, order)
    if level.heaviest.axes:
        innermost.schedule_statement(level, innermost.best_order(level), is_planned=False)
    else:
        level.plan.slices.append(level.heaviest)


def _with_threads(level: Level, order: innermost.Order) -> Level:
    """Give the threads the outermost loop that carries nothing, if that has enough work."""
    part, cores = level.heaviest, level.plan.machine.cores
    dimensions = {var: part.dimension(var) for var in order.axes}
    for var, dimension in dimensions.items():
        if part.axes[var].trips >= 2 * cores and not level.graph.carries(dimension):
            size = _strip_size(level, dimension) if var is order.axes[-1] else 1
            is_row = len(order.axes) > 1 and var is order.axes[-2]
            size = innermost.rows_together(level, order) if is_row else size
            return _in_parallel(level, dimension, size)
    first = dimensions[order.axes[0]]
    if level.graph.carries(first) is Carries.REDUCTIONS and part.sums_along(order.axes[0]):
        size = _strip_size(level, first) if len(order.axes) == 1 else 1
        return replace(_in_parallel(level, first, size, "parallel_reduction"), keeps_sums=True)
    _remark_on_dependence(level, first)
    if len(order.axes) > 2 or (len(order.axes) == 2 and order.carries is Carries.NOTHING):
        inside = level.in_loop(first, level.new_name(order.axes[0].name))
        return (
            _with_threads(inside, innermost.best_order(inside)) if inside.wants_threads else inside
        )
    return level


# Fusion


def _fused(level: Level, components: Sequence[Level]) -> Iterator[Group]:
    pending = list(components)
    while pending:
        first = pending.pop(0)
        options = (_grown(level, x, pending) for x in _outer_candidates(level, first))
        good = (
            x for x in options if len(x[0]) > len(first.slices) and _is_worth_fusing(level, x[0])
        )
        if (best := max(good, key=lambda option: len(option[0]), default=None)) is None:
            yield first.graph, None
            continue
        dimension, ahead = best
        yield from ((component.graph, None) for component in ahead)
        yield level.graph.among([*dimension]), dimension
        pending = [x for x in pending if x not in ahead and x.heaviest.piece not in dimension]


def _grown(
    level: Level, dimension: Dimension, others: Sequence[Level]
) -> tuple[Dimension, list[Level]]:
    """A dimension that is extended to the next components, and those among them that can run
    before the group instead of ending it."""
    ahead, passed = list[Level](), list[Level]()
    for other in others:
        if (longer := _joined(level, dimension, other)) is not None:
            dimension, ahead, passed = longer, ahead + passed, []
        elif any((a, b) in level.graph.edges for a in dimension for b in other.slices):
            break
        else:
            passed.append(other)
    return dimension, ahead


def _outer_candidates(level: Level, component: Level) -> list[Dimension]:
    """The dimensions of a component that carry no dependence."""
    if level.is_tiled or not all(part.axes for part in component.slices.values()):
        return []
    if len(component.slices) > 1:
        found = component.band
    else:
        found = [*map(component.heaviest.dimension, component.heaviest.axes)]
    return [x for x in found if component.graph.carries(x) <= Carries.REDUCTIONS]


def _joined(level: Level, dimension: Dimension, other: Level) -> Dimension | None:
    """Extend a dimension to a component that uses the same data in the same iteration."""
    for candidate in _outer_candidates(level, other):
        longer = {**dimension, **candidate}
        is_shared = not _rows(level, dimension).isdisjoint(_rows(level, candidate))
        if is_shared and level.graph.among([*longer]).carries(longer) <= Carries.REDUCTIONS:
            return longer
    return None


def _rows(level: Level, dimension: Dimension) -> set[tuple[object, float]]:
    """The memories that a dimension moves through, each with its stride."""
    axes = [(level.slices[x], level.slices[x].axis_of(value)) for x, value in dimension.items()]
    strides = (
        (a.memory, x[var]) for part, var in axes if var is not None for a, x in part.strides.items()
    )
    return {row for row in strides if row[1]}


def _is_worth_fusing(level: Level, dimension: Dimension) -> bool:
    """Whether a strip is much smaller than the whole, which does not stay in the nearest caches.
    A product is better off with the planner."""
    own, machine = level.among(level.graph.among([*dimension])), level.plan.machine
    part = own.heaviest
    if own.footprint <= machine.l1 or (part.reducing and len(part.axes) > 2):
        return False
    if not part.varies_along(dimension) or own.cut(dimension, 1).footprint * 4 > own.footprint:
        return False
    inner = innermost.contiguous_axis(part, machine)
    if part.axis(dimension) is not inner or len(part.axes) == 1:
        return True
    # Strips of columns are for a statement whose rows are not independent.
    alone = own.graph.among([part.piece])
    rows = (alone.carries(part.dimension(var)) for var in part.axes if var is not inner)
    return all(rows) and not own.graph.carries(dimension)


def _in_shared_strips(level: Level, dimension: Dimension) -> Level:
    machine, row = level.plan.machine, level.cut(dimension, 1).footprint
    size = _strip_size(level, dimension)
    if len(level.heaviest.axes) == 1:
        size = min(size, max(machine.l1 // 2 // row // LINE, 1) * LINE)
    elif size == 1:
        is_recurrent = any(
            innermost.rows_together(own, innermost.best_order(own)) > 1
            for own in map(level.among, level.graph.components())
            if len(own.slices) == 1
        )
        size = _STRIP_ROWS if is_recurrent else 1
    names = ", ".join(dict.fromkeys(x.statement.block.name_hint for x in level.slices))
    if ", " in names:
        level.plan.remarks.append(f"fused {names} along {level.label(dimension)}")
    if not level.wants_threads:
        return _in_strips(level, dimension, size)
    if not level.graph.carries(dimension):
        return _in_parallel(level, dimension, size)
    return replace(_in_parallel(level, dimension, size, "parallel_reduction"), keeps_sums=True)
