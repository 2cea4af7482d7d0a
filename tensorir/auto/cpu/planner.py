"""Choose a reduction's register tile, and then the blocking around it. No step is taken here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorir.auto.choices import Choices, near_best
from tensorir.auto.cost.footprints import Layout
from tensorir.auto.cost.machine import Machine
from tensorir.auto.cpu.costs import Costs
from tensorir.auto.cpu.plans import Blocking, Packing, Tile, TiledNest
from tensorir.auto.cpu.tile_costs import Operands, TileCosts
from tensorir.auto.cpu.tiles import intrinsic_kernels, vector_kernels
from tensorir.auto.stages.matching import A, B, Role
from tensorir.auto.stages.nest import Nest, ceildiv, volume
from tensorir.auto.stages.terms import Update
from tensorir.intrin import TensorIntrin
from tensorir.ir import Buffer

_SHORTLIST = 10  # the tiles for which blockings are searched
_WORTH_A_SEARCH = 1.03  # Some misses are certain, so a tile must promise this much.
# Every tile is assumed to lose this share of the fewest cycles that any has lost to the caches.
_UNAVOIDABLE = 0.65
_OFFERED = 24  # the tiles that a search may try
_SHAPES = 5  # of vector code, for one choice of axes
_RIVAL = 2  # A slower tile may still win where memory is the limit.


class Plan(NamedTuple):
    kernel: TiledNest
    blocking: Blocking
    cycles: float


class Constraints(NamedTuple):
    intrinsics: tuple[tuple[str, TensorIntrin], ...] = ()
    are_named: bool = False  # The user listed them, so one that matches must be used.
    may_copy: bool = True
    constants: frozenset[Buffer] = frozenset()  # These can be packed ahead of time, at no cost.
    is_in_parts: bool = False  # Each iteration of the outermost loop belongs to one thread.
    may_divide: bool = True  # by a symbolic size, as a loop that is fused over one does


def plan_reduction(
    nest: Nest, machine: Machine, options: Constraints, choices: Choices, name: str
) -> Plan | None:
    """None if it has no axis that can be vectorized."""
    models, tiles = _ranked(nest, machine, options)
    if not tiles:
        return None
    model = models[choices.choose_plan(name, tiles)]
    blocking = _best_blocking(model)
    for position, (field, values) in enumerate(_options(model).items()):
        # Each value stands for the best blocking that has it: this one changed, or a local
        # optimum from another starting point.
        rivals = [x for x in model.local_best if x[:position] == blocking[:position]]
        best: dict[object, Blocking] = {}
        for other in blocking, *(_with(blocking, field, value) for value in values), *rivals:
            best[other[position]] = min(best.get(other[position], other), other, key=model.total)
        costs = near_best({value: model.total(other) for value, other in best.items()})
        distinct = {model.program(best[x]): x for x in sorted(costs, key=costs.__getitem__)[::-1]}
        offered = {value: cost for value, cost in costs.items() if value in distinct.values()}
        blocking = best[choices.choose(f"{name}.blocking.{field}", offered)]
    return Plan(model.kernel, blocking, model.total(blocking))


@lru_cache(maxsize=32)
def _ranked(
    nest: Nest, machine: Machine, options: Constraints
) -> tuple[Mapping[Tile, Costs], Mapping[Tile, float]]:
    """The promising tiles. The best few are costed with their best blocking, and the others are
    assumed to lose as much to the caches as the worst of those."""
    ordered = _candidates(Update(nest, options.may_copy), machine, options)
    # The caches decide between different axes, so keep the best tile for each choice of axes.
    leaders = {tile.kernel.tile[:3]: tile for tile in reversed(ordered)}.values()
    leading = [tile for tile in ordered if tile in leaders][: _SHORTLIST // 2]
    chosen = list(dict.fromkeys([*ordered[: _SHORTLIST // 3], *leading, *ordered]))[:_OFFERED]
    layouts = {operand: Layout(operand, nest) for operand in nest.operands}
    models = [Costs(tile, layouts) for tile in chosen]
    costs: dict[Tile, float] = {}
    losses: list[float] = []
    for position, model in enumerate(models):
        best, least = min(costs.values(), default=math.inf), model.tile.least * _bias(model.kernel)
        promise = least * _WORTH_A_SEARCH + _UNAVOIDABLE * min(losses, default=0)
        if position < _SHORTLIST and promise < best:
            costs[model.kernel.tile] = model.total(_best_blocking(model)) * _bias(model.kernel)
            losses.append(costs[model.kernel.tile] - least)
        else:
            costs[model.kernel.tile] = max(least + max(losses), best * 1.001)
    return {model.kernel.tile: model for model in models}, near_best(costs)


def _candidates(update: Update, machine: Machine, options: Constraints) -> list[TileCosts]:
    """The tiles that are not clearly beaten, the fastest first."""

    operands = Operands(options.constants, set() if options.are_named else _in_panels(update.nest))

    def costed(kernels: Iterator[TiledNest]) -> list[TileCosts]:
        allowed = (x for x in kernels if options.may_divide or not x.divides_by_size)
        return [TileCosts(kernel, machine, operands) for kernel in allowed]

    free = [axis for axis in update.nest.spatial[options.is_in_parts :] if not axis.is_scan]
    tiles = costed(intrinsic_kernels(update, free, dict(options.intrinsics)))
    insisting = (
        x for x in tiles if x.kernel.micro and (options.are_named or not x.kernel.micro.speed)
    )
    if not any(tile.least < math.inf for tile in insisting):
        tiles += costed(vector_kernels(update, free, machine))
    kept, best, counts = [], math.inf, Counter[object]()
    for tile in sorted(tiles, key=lambda tile: tile.floor):
        kind = tile.kernel.tile[:3], bool(tile.kernel.micro)
        if tile.floor < _RIVAL * best and (counts[kind] < _SHAPES or tile.kernel.micro):
            counts[kind] += 1
            kept += [tile] if tile.least < math.inf else []
            best = min(best, tile.least)
    return sorted(kept, key=lambda tile: tile.least * _bias(tile.kernel))


def _in_panels(nest: Nest) -> set[Buffer]:
    """The inputs that are stored as `W[j // 16, k, j % 16]` is, for any width and any axes of k."""
    found = set()
    for operand in nest.inputs:
        own = [x for x in nest.spatial if [y for y in nest.inputs if y.uses(x)] == [operand]]
        across, deep = ([operand.stride(x) or 0 for x in axes] for axes in (own, nest.reducing))
        if 1 in across and min(deep) >= 8 and max(across) > max(deep):
            found.add(operand.buffer)
    return found


def _bias(kernel: TiledNest) -> float:
    """An intrinsic wins a close call, above all in the matrix products that it was tuned for."""
    is_plain = kernel.tile.lanes == "columns" and len(kernel.nest.reducing) == 1
    is_large = min(kernel.sizes[Role.ROW], kernel.sizes[Role.COLUMN]) > 16
    return 1 if kernel.micro else 1.15 if is_plain and is_large and kernel.nest.is_whole else 1.01


def _with(blocking: Blocking, field: str, value: Any) -> Blocking:
    return blocking._replace(**{field: value})


def _best_blocking(model: Costs) -> Blocking:
    """Improve one field at a time, from the best two of a few usual blockings."""
    if not model.local_best:
        options = _options(model)
        starts = sorted(dict.fromkeys(_starts(model, options)), key=model.total)
        for blocking in starts[:2]:
            for field in ("panels", "tiles", "depth", "a", "b", "order") * 2:
                changed = (_with(blocking, field, value) for value in options[field])
                blocking = min(blocking, *changed, key=model.total)
            model.local_best.append(blocking)
        model.local_best += starts[2:]
    return min(model.local_best, key=model.total)


def _starts(model: Costs, options: Mapping[str, Sequence[Any]]) -> Iterator[Blocking]:
    kernel, machine = model.kernel, model.machine
    panel = volume(kernel.nest.reducing) * kernel.tile.width * kernel.nest.dtype.bytes

    def nearest(field: str, wanted: float, whole: int) -> int:
        size: int = min(options[field], key=lambda n: abs(math.log((n or whole) / max(wanted, 1))))
        return size

    rows, columns = kernel.count(Role.ROW), kernel.count(Role.COLUMN)
    shares = ceildiv(columns, machine.cores)
    for a in options["a"][:2]:
        for b in options["b"]:
            panels = nearest("panels", min(machine.l2 / 2 / panel, shares), columns)
            yield Blocking(b, a, "columns", 0, panels, 0)
            if panel > machine.l2 // 4:
                yield Blocking(
                    b,
                    a,
                    "columns",
                    nearest("depth", 256, panel),
                    nearest("panels", min(4, shares), columns),
                    0,
                )
            yield Blocking(
                b, a, "output", 0, 0, nearest("tiles", rows / machine.enough_tasks, rows)
            )
        # A large input that is read once streams best in a few long rows.
        depth = nearest("depth", 8, volume(kernel.nest.reducing))
        yield Blocking(options["b"][0], a, "columns", depth, nearest("panels", shares, columns), 0)


def _options(model: Costs) -> dict[str, Sequence[Any]]:
    kernel, cores = model.kernel, model.machine.cores

    def packings(side: int) -> list[Packing]:
        found: list[Packing] = ["in place"] if model.tile.allows(side, False) else []
        if model.tile.allows(side, True):
            found += ["in loop", "once", "whole"] if kernel.nest.shared else ["in loop", "whole"]
        return found

    def blocks(role: Role, sizes: Sequence[int]) -> list[int]:
        count = kernel.count(role)
        if kernel.is_symbolic(role):
            return [0, *(size for size in sizes if size.bit_count() == 1)]
        parts = [cores, 2 * cores, 8 * cores, *(ceildiv(count, size) for size in sizes)]
        return [0, *(size for size in _even_parts(count, parts) if size < count)]

    return {
        "b": packings(B),
        "a": packings(A),
        "order": ["columns", "output"] if kernel.inputs[B] else ["output"],
        "depth": _depths(kernel),
        "panels": blocks(Role.COLUMN, (1, 2, 4, 8, 3, 6, 16)),
        "tiles": blocks(Role.ROW, (1, 4, 16)),
    }


def _depths(kernel: TiledNest) -> list[int]:
    """Sizes for a block of depth: a few rows of a stream, or what a cache holds of a panel."""
    micro, sizes = kernel.micro, {0}
    if kernel.tile.lanes == "depth" or not kernel.terms.can_cache or (micro and micro.has_init):
        return [0]
    for terms in 4, 8, 16, 128, 256, 512, 1024:
        group, size = kernel.cut(steps := max(terms // kernel.tile.step, 1))
        count, position = kernel.step_counts[group], kernel.steps.index(group)
        inner = math.prod(kernel.step_counts[x] for x in kernel.steps[position + 1 :])
        if any(axis.is_symbolic for axis in group):
            sizes |= {size * inner} if steps <= 16 and not micro else set()
            continue
        (size,) = _even_parts(count, [ceildiv(count, size)])
        is_exact = count % size == 0 or group == kernel.groups[Role.DEPTH] or not micro
        sizes |= {size * inner} if is_exact and size < count else set()
    return sorted(sizes)


def _even_parts(total: int, counts: Sequence[int]) -> list[int]:
    """For each count, the size of that many parts of `total`, or a slightly smaller divisor."""
    sizes = set()
    for size in {ceildiv(total, count) for count in counts}:
        sizes.add(next((n for n in range(size, size * 2 // 3, -1)[:256] if total % n == 0), size))
    return sorted(sizes)
