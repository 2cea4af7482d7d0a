"""Choose a reduction's register tile, and then the blocking around it. No step is taken here."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensorir.auto.choices import Choices, near_best
from tensorir.auto.cost.footprints import Layout
from tensorir.auto.cost.machine import Machine
from tensorir.auto.cpu.costs import Costs
from tensorir.auto.cpu.plans import Blocking, Kernel, Packing, Tile
from tensorir.auto.cpu.tiles import intrinsic_kernels, vector_kernels
from tensorir.auto.stages.matching import A, B, Role
from tensorir.auto.stages.nest import Nest, ceildiv, volume
from tensorir.auto.stages.terms import Update
from tensorir.intrin import TensorIntrin
from tensorir.ir import Buffer

_SHORTLIST = 6  # the tiles for which blockings are searched
_OFFERED = 24  # the tiles that a search may try
_VECTOR_CODE = 1.01  # An intrinsic wins a close call, since its author has tuned it.


class Plan(NamedTuple):
    kernel: Kernel
    blocking: Blocking
    cycles: float


class Options(NamedTuple):
    intrinsics: tuple[tuple[str, TensorIntrin], ...] = ()
    are_named: bool = False  # The user listed them, so one that matches must be used.
    may_copy: bool = True
    constants: frozenset[Buffer] = frozenset()  # These can be packed ahead of time, at no cost.


def plan_reduction(
    nest: Nest, machine: Machine, options: Options, choices: Choices, name: str
) -> Plan | None:
    """None if it has no axis that can be vectorized."""
    models, costs = _ranked(nest, machine, options)
    if not costs:
        return None
    model = models[choices.choose_plan(name, costs)]
    blocking = _best_blocking(model)
    for field, values in _options(model).items():
        changed = {value: model.total(_with(blocking, field, value)) for value in values}
        # The present value goes first, so that it wins a tie.
        offered = {getattr(blocking, field): model.total(blocking)} | changed
        blocking = _with(
            blocking, field, choices.choose(f"{name}.blocking.{field}", near_best(offered))
        )
    return Plan(model.kernel, blocking, model.total(blocking))


@lru_cache(maxsize=32)
def _ranked(
    nest: Nest, machine: Machine, options: Options
) -> tuple[Mapping[Tile, Costs], Mapping[Tile, float]]:
    """The promising tiles. The best few are costed with their best blocking, and the others are
    assumed to lose as much to the caches as the worst of those."""
    update = Update(nest, options.may_copy)
    layouts = {x: Layout(x, nest) for x in nest.operands}
    matched = [
        Costs(x, machine, layouts, options.constants)
        for x in intrinsic_kernels(update, dict(options.intrinsics))
    ]
    matched = [model for model in matched if model.least < math.inf]
    unrated = [x for x in matched if x.kernel.micro and x.kernel.micro.speed is None]
    if not (unrated or (matched and options.are_named)):
        matched += [
            Costs(kernel, machine, layouts, options.constants)
            for kernel in vector_kernels(update, machine)
        ]

    def bias(model: Costs) -> float:
        return 1 if model.kernel.micro else _VECTOR_CODE

    ordered = sorted(matched, key=lambda model: model.least * bias(model))
    # The caches decide between different axes, so each choice of those gets its turn.
    leaders = {model.kernel.tile[:3]: model for model in reversed(ordered)}.values()
    leading = [model for model in ordered if model in leaders][: _SHORTLIST // 2 + 1]
    models = list(dict.fromkeys([*ordered[:1], *leading, *ordered]))[:_OFFERED]
    costs: dict[Tile, float] = {}
    loss = 0.0
    for position, model in enumerate(models):
        best = min(costs.values(), default=math.inf)
        if position < _SHORTLIST and model.least * bias(model) < best:
            costs[model.kernel.tile] = model.total(_best_blocking(model)) * bias(model)
            loss = max(loss, costs[model.kernel.tile] - model.least * bias(model))
        else:
            costs[model.kernel.tile] = max(model.least * bias(model) + loss, best * 1.001)
    return {model.kernel.tile: model for model in models}, near_best(costs)


def _with(blocking: Blocking, field: str, value: Any) -> Blocking:
    return blocking._replace(**{field: value})


def _best_blocking(model: Costs) -> Blocking:
    """Improve one field at a time, from the best two of a few usual blockings."""
    options, results = _options(model), []
    for blocking in sorted(dict.fromkeys(_starts(model, options)), key=model.total)[:2]:
        for _ in range(2):
            for field in ("panels", "tiles", "depth", "a", "b", "order"):
                changed = (_with(blocking, field, value) for value in options[field])
                blocking = min(blocking, *changed, key=model.total)
        results.append(blocking)
    return min(results, key=model.total)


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
            yield Blocking(
                b, a, "output", 0, 0, nearest("tiles", rows / machine.enough_tasks, rows)
            )
        # A large input that is read once streams best in a few long rows.
        depth = nearest("depth", 8, volume(kernel.steps[0]))
        yield Blocking(options["b"][0], a, "columns", depth, nearest("panels", shares, columns), 0)


def _options(model: Costs) -> dict[str, Sequence[Any]]:
    kernel, cores = model.kernel, model.machine.cores

    def packings(side: int) -> list[Packing]:
        found: list[Packing] = ["in place"] if model.allows(side, False) else []
        if model.allows(side, True):
            found += ["in loop", "once", "whole"] if kernel.nest.shared else ["in loop", "whole"]
        return found

    def blocks(role: Role, sizes: Sequence[int]) -> list[int]:
        count = kernel.count(role)
        if kernel.is_symbolic(role):
            return [0, *sizes[:4]]
        parts = [cores, 2 * cores, 8 * cores, *(ceildiv(count, size) for size in sizes)]
        return [0, *(size for size in _even_parts(count, parts) if size < count)]

    return {
        "b": packings(B),
        "a": packings(A),
        "order": ["columns", "output"] if kernel.inputs(B) else ["output"],
        "depth": _depths(kernel, model.machine),
        "panels": blocks(Role.COLUMN, (1, 2, 4, 8, 3, 6, 16)),
        "tiles": blocks(Role.ROW, (1, 4, 16)),
    }


def _depths(kernel: Kernel, machine: Machine) -> list[int]:
    """Sizes for a block of the outermost loop of the reduction."""
    group, micro = kernel.steps[0], kernel.micro
    is_depth = group == kernel.groups[Role.DEPTH]
    count = kernel.count(Role.DEPTH) if is_depth else volume(group)
    is_symbolic = any(axis.is_symbolic for axis in group)
    if (
        kernel.tile.lanes == "depth"
        or not kernel.terms.can_cache
        or (micro and (micro.has_init or is_symbolic))
    ):
        return [0]
    each = volume(kernel.nest.reducing) / count
    wanted = [round(terms / each) for terms in (4, 8, 16, 256, 512, 1024)]
    if is_symbolic:
        return [0, *(size for size in wanted[:3] if size)]
    sizes = _even_parts(count, [ceildiv(count, size) for size in wanted if size])
    exact = (size for size in sizes if count % size == 0 or is_depth or not micro)
    return [0, *(size for size in exact if size < count)]


def _even_parts(total: int, counts: Sequence[int]) -> list[int]:
    """For each count, the size of that many parts of `total`, or a divisor that is not much less."""
    sizes = set()
    for size in {ceildiv(total, count) for count in counts}:
        sizes.add(next((n for n in range(size, size * 2 // 3, -1) if total % n == 0), size))
    return sorted(sizes)
