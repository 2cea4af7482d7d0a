"""The layout of a packed input, as a map of its source's indices."""

from __future__ import annotations

from tensorir import arith
from tensorir.arith import Facts, Poly
from tensorir.auto.cost.machine import Machine
from tensorir.auto.cpu.plans import UNBLOCKED, TiledNest
from tensorir.auto.stages.terms import Input
from tensorir.ir import DType, Var
from tensorir.schedule import IndexMap


def panel_width(machine: Machine, dtype: DType) -> int:
    """The width of weights' panels that suits any number of rows. Two vectors leave registers for a
    tall tile, and a product with one row reads several such panels at once."""
    return 2 * machine.lanes(dtype)


def packed_layout(kernel: TiledNest, found: Input) -> IndexMap | None:
    """None if an element would be stored more than once, as a window's are."""
    (load,), levels = found.loads, kernel.levels(UNBLOCKED)
    cell = [Var(f"i{n}") for n in range(len(load.indices))]
    facts = kernel.nest.facts
    equations = [(index, arith.variable(x)) for index, x in zip(load.indices, cell, strict=True)]
    solved = arith.solve(equations, {axis.var for axis in found.axes}, facts)
    if any(axis.var not in solved or axis.is_symbolic for axis in found.axes):
        return None
    facts = Facts()
    for var, size in zip(cell, load.buffer.shape, strict=True):
        facts = facts.with_range(var, Poly.of(0), arith.index_poly(size, Facts()) - 1)

    def digit(position: int) -> Poly:
        group, fused = levels[position].group, Poly.of(0)
        for axis in group:
            fused = fused * axis.size + solved.get(axis.var, Poly.of(0))
        for inner in (level for level in levels[position + 1 :] if level.group == group):
            fused = arith.floordiv(fused, Poly.of(inner.extent), facts)
        return arith.floormod(
            arith.recombine(fused, facts), Poly.of(levels[position].extent), facts
        )

    indices = []
    for positions in kernel.layout(found, levels, 0):
        index = Poly.of(0)
        for position in positions:
            index = index * levels[position].extent + digit(position)
        indices.append(arith.to_expr(arith.recombine(index, facts)))
    return IndexMap(tuple(cell), tuple(indices))
