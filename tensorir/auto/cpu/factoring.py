"""Plan which products are better without their zero points or their scale."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from tensorir import arith
from tensorir.analysis.reductions import reduction_of
from tensorir.arith.poly import variables_in
from tensorir.auto.choices import Choices
from tensorir.auto.stages.graph import Graph
from tensorir.auto.stages.matching import Intrinsics, Role, micro_kernel
from tensorir.auto.stages.nest import Nest, volume
from tensorir.auto.stages.terms import has_reuse
from tensorir.ir import Binary, Expr, Store
from tensorir.ir.traverse import variables
from tensorir.schedule.handles import BlockRV
from tensorir.schedule.primitives.factor_out import factored

_SHIFTS = 0, 128, -128  # between signed and unsigned bytes
_LEAST_USES = 8  # The sum of an input that is used less often costs as much as the product.
_OVERHEAD = 1.25


def plan_factoring(
    graph: Graph, intrinsics: Intrinsics, choices: Choices
) -> Iterator[tuple[BlockRV, tuple[int, int]]]:
    """The blocks for `factor_out`, each with its shifts."""
    for block, nest in graph.nests.items():
        if len(nest.block.body) == 1 and nest.is_whole and _is_large(nest):
            costs = _costs(nest, intrinsics)
            shifts = choices.choose(f"{graph.names[block]}.factor", costs) if costs else None
            if shifts is not None:
                yield block, shifts


def _is_large(nest: Nest) -> bool:
    is_known = not any(axis.is_symbolic for axis in nest.reducing)
    return is_known and volume(nest.reducing) >= 32 and volume(nest.spatial) >= _LEAST_USES


def _uses(nest: Nest, factor: Expr) -> int:
    """How many results use each value of a factor."""
    counters = variables_in(
        arith.index_poly(x, nest.facts) for x in variables(factor) if x.is_index
    )
    return volume(axis for axis in nest.spatial if axis.var not in counters)


def _costs(nest: Nest, intrinsics: Intrinsics) -> dict[tuple[int, int] | None, float]:
    store = nest.block.body[0]
    update = reduction_of(store)
    if not isinstance(store, Store) or update is None or update.op != "+" or not update.terms:
        return {}
    steps = {it.var for it in nest.block.iter_vars if it.kind == "reduce"}
    (term,), (cell,) = update.terms, update.cells
    if (plain := factored(term, steps)) is None:
        return {}
    if cell.dtype.is_float:  # The scale is a second instruction for each term.
        is_scaled = plain.scale is not None and bool(nest.block.init) and has_reuse(nest)
        return {(0, 0): _OVERHEAD, None: 2} if is_scaled else {}
    micros = [*filter(None, (micro_kernel(name, x) for name, x in intrinsics.items()))]
    micros = [micro for micro in micros if (micro.tile(Role.ROW) > 1) == has_reuse(nest)]

    last = [it.var for it in nest.block.iter_vars if it.var in variables(*cell.indices[-1:])]

    def speed(product: Expr) -> float:
        """That of the best intrinsic for a product, with its vectors along the output's rows."""
        new, parts = replace(store, value=Binary("+", cell, product)), product.children
        a, b = sorted(parts, key=lambda part: any(var in last for var in variables(part)))
        fitting = (micro for micro in micros if micro.matches(new, (a, b), nest.facts))
        return max((micro.speed or 0 for micro in fitting), default=0)

    costs: dict[tuple[int, int] | None, float] = {None: 1 / max(speed(term), 1)}
    for shifts in sorted(itertools.product(_SHIFTS, _SHIFTS), key=lambda x: -x.count(0)):
        found = factored(term, steps, shifts)
        if found and any(part is not None for part in found[2:]):
            summed = (found.a, found.b_offset), (found.b, found.a_offset)
            if any(offset is not None and _uses(nest, x) < _LEAST_USES for x, offset in summed):
                continue
            cost = _OVERHEAD / max(speed(Binary("*", found.a, found.b)), 1)
            costs |= {shifts: cost} if cost < min(costs.values()) else {}
    return costs if len(costs) > 1 else {}
