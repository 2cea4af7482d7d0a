"""The loops of one statement: which is innermost, and whether it is vectorized or interleaved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorir.analysis.polyhedra.graph import Carries, DependenceGraph, Dimension
from tensorir.auto.affine.levels import Action, Level, tiles_of
from tensorir.auto.affine.slices import Slice
from tensorir.auto.cost.machine import LINE, Machine
from tensorir.ir import Binary, Call, Store, Var
from tensorir.ir.traverse import body_exprs

_FAR_ACCESS = 3  # cycles for an element on a cache line of its own
_LOOP_START, _FINAL_SUM = 8, 12  # cycles to enter a vector loop, and to add up its lanes
_RECURRENCE = 8  # cycles from a store to the next iteration's load of it, and on to a result
_MOST_SKEW = 3
_PLANNED_INSTANCES = 64  # vectors along two axes: a smaller reduction is not worth a register tile


class Order(NamedTuple):
    axes: tuple[Var, ...]  # outermost first
    carries: Carries  # what the innermost loop does
    cycles: float  # for each instance


def access_cycles(part: Slice, var: Var, lanes: int) -> float:
    """For the loads and stores of an instance, if `var` is innermost."""

    def cycles(stride: float, size: int) -> float:
        if stride <= 1:
            return bool(stride) / lanes
        return min(stride / lanes, 1) if stride * size < LINE else _FAR_ACCESS

    return sum(cycles(x[var], a.buffer.dtype.bytes) for a, x in part.strides.items()) / 2


def contiguous_axis(part: Slice, machine: Machine) -> Var | None:
    """The best innermost axis, if the dependences allow it."""
    lanes = machine.lanes(part.dtype)

    def cycles(var: Var) -> float:
        start = _LOOP_START + _FINAL_SUM * (var in part.reducing)
        is_repeated = var not in part.reducing and var not in part.spatial
        return (
            access_cycles(part, var, lanes)
            + start / part.axes[var].trips
            + _RECURRENCE * is_repeated
        )

    return min(reversed([*part.axes]), key=cycles, default=None)


def best_order(level: Level) -> Order:
    """For a level with one piece. The order of the program is always legal."""
    part, machine = level.heaviest, level.plan.machine
    orders = (_costed(level, axes, machine) for axes in _orders(part))
    return min(filter(None, orders), key=lambda order: order.cycles)


def _orders(part: Slice) -> Iterator[tuple[Var, ...]]:
    def spacing(var: Var) -> float:
        return sum(min(x[var], LINE) for x in part.strides.values())

    for inner in reversed([*part.axes]):
        outer = [var for var in part.axes if var is not inner]
        yield from {(*x, inner): 0 for x in (sorted(outer, key=spacing, reverse=True), outer)}


def _costed(level: Level, axes: tuple[Var, ...], machine: Machine) -> Order | None:
    part, inner = level.heaviest, axes[-1]
    carries = _innermost_carries(level.graph, [part.dimension(var) for var in axes])
    if carries is Carries.REVERSES:
        return None
    if carries is Carries.REDUCTIONS and not part.sums_along(inner):
        carries = Carries.DEPENDENCES
    if carries is Carries.DEPENDENCES or part.has_loops:
        start, lanes = 2, 1
    else:
        start, lanes = _LOOP_START + _FINAL_SUM * bool(carries), machine.lanes(part.dtype)
    cycles = access_cycles(part, inner, lanes) + part.arithmetic / lanes / machine.fma_ports
    if carries is Carries.DEPENDENCES:
        cycles += _RECURRENCE / (_interleaved_rows(part) if len(axes) > 1 else 1)
    return Order(axes, carries, cycles + start / part.axes[inner].trips)


def _innermost_carries(graph: DependenceGraph, dimensions: Sequence[Dimension]) -> Carries:
    for dimension in dimensions[:-1]:
        if graph.carries(dimension) is Carries.REVERSES:
            return Carries.REVERSES
        graph = graph.inside(dimension)
    return graph.carries(dimensions[-1])


def _interleaved_rows(part: Slice) -> int:
    """Enough to hide the latency of a recurrence. More would compete for the sets of the cache.
    Integer additions and comparisons have none to hide."""
    nodes = body_exprs(part.piece.statement.block.body)
    data = [x for x in nodes if isinstance(x, Binary | Call) and not x.is_index]
    if not any(x.dtype.is_float or x.op in ("*", "//", "%") for x in data):
        return 1
    return 8 if len(part.footprint(part.axes)) <= 2 else 4


def rows_together(level: Level, order: Order) -> int:
    """How many iterations of the second innermost loop run interleaved."""
    is_recurrence = order.carries is Carries.DEPENDENCES and not level.heaviest.has_loops
    return _interleaved_rows(level.heaviest) if is_recurrence and len(order.axes) > 1 else 1


def is_for_planner(level: Level) -> bool:
    """Whether the one piece is a reduction into independent results, large enough to plan."""
    part, graph = level.heaviest, level.graph
    spatial = part.spatial
    least = _PLANNED_INSTANCES * level.plan.machine.l1 / LINE / 4
    is_update = [type(stmt) for stmt in part.piece.statement.block.body] == [Store]
    if (
        not is_update
        or level.keeps_sums
        or not (part.reducing and spatial)
        or part.instances < least
    ):
        return False
    if any(graph.carries(part.dimension(var)) > Carries.REDUCTIONS for var in part.reducing):
        return False
    return not any(graph.carries(part.dimension(var)) for var in spatial)


def schedule_statement(level: Level, order: Order, is_planned: bool) -> None:
    """Complete the time of a level's one piece."""
    part, (*outer, inner) = level.heaviest, order.axes
    rows, first = rows_together(level, order), list[Action](["plan"] * is_planned)
    for var in outer[: -1 if rows > 1 else None]:
        level = level.in_loop(part.dimension(var), level.new_name(var.name, *first))
        first = []
    if rows > 1 and not is_planned and _interleave(level, outer[-1], inner, rows):
        return
    if rows > 1:
        level = level.in_loop(part.dimension(outer[-1]), level.new_name(outer[-1].name, *first))
    actions: list[Action] = []
    lanes, trips = level.plan.machine.lanes(part.dtype), part.axes[inner].trips
    if order.carries is Carries.NOTHING and not part.has_loops:
        actions = ["vectorize"]
    elif order.carries is Carries.REDUCTIONS and trips >= 2 * lanes:
        actions = ["vectorize_reduction"]
    level.plan.slices.append(
        level.heaviest.at(level.new_name(inner.name, *actions), part.axes[inner].value)
    )


def _interleave(level: Level, outer: Var, inner: Var, rows: int) -> bool:
    """Unroll and jam: the recurrences of several rows overlap. Each row lags as far as it must."""
    part = level.heaviest
    row = part.dimension(outer)
    tiles = tiles_of(row, rows)
    graph = level.graph.inside(tiles)
    for skew in range(_MOST_SKEW + 1):
        column = part.axes[inner].value + part.axes[outer].value * skew
        if _innermost_carries(graph, [{part.piece: column}, row]) <= Carries.REDUCTIONS:
            part = part.at(level.new_name(f"{outer.name}_rows"), tiles[part.piece])
            part = part.at(level.new_name(inner.name), column)
            level.plan.slices.append(
                part.at(level.new_name(outer.name, "unroll"), part.axes[outer].value)
            )
            lag = f", each {skew} behind the last" * bool(skew)
            name = part.piece.statement.block.name_hint
            level.plan.remarks.append(
                f"{inner.name} carries a recurrence in {name}, so {rows} iterations of "
                f"{outer.name} are interleaved{lag}"
            )
            return True
    return False
