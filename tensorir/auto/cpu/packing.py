"""Prepare a contraction's operands for a micro-kernel: reindex, fuse, pad and pack them.

Each operand ends up with at most one copy block, which does all of those steps together and may
then be placed in any loop.
"""

from __future__ import annotations

from tensorir.auto.cost.model import Problem, Tiling
from tensorir.auto.sketch import AnchorStage, Sketch
from tensorir.auto.stages.matching import A, B, C, Role
from tensorir.auto.stages.nest import Axis
from tensorir.auto.stages.reindexing import Reindexer
from tensorir.ir import Expr, Var
from tensorir.schedule.handles import BlockRV, LoopRV


def prepare(
    sketch: Sketch, stage: AnchorStage, problem: Problem, tiling: Tiling
) -> tuple[list[BlockRV | None], dict[Axis, LoopRV]]:
    """The copy blocks of C, A and B; and the loop of each axis."""
    operands = _Operands(sketch, stage, problem, tiling)
    operands.fuse(layouts={})
    units = {role: problem.units(tiling)[role] for role in operands.roles}
    padded = operands.pad({r: unit for r, unit in units.items() if problem.is_padded(r, unit)})
    copies = [operands.single_copy(operand, operand in padded) for operand in (C, A, B)]
    for operand, copy in enumerate(copies):
        if copy is not None:
            operands.lay_out(operand)
    return copies, operands.axis_loops()


class _Operands(Reindexer):
    def __init__(
        self, sketch: Sketch, stage: AnchorStage, problem: Problem, tiling: Tiling
    ) -> None:
        super().__init__(sketch, stage, problem.block, problem.fused, problem.others)
        self.tiling, self.kernel = tiling, problem.kernel
        for operand, nest in problem.feeders.items():
            self.chains[operand] += [block for block in stage.feeders if block.id == nest.block.id]

    def single_copy(self, operand: int, is_padded: bool) -> BlockRV | None:
        """The one copy block between an operand and the kernel; None if it is used in place."""
        scope = self.kernel.scopes[operand]
        if is_padded and self.element(operand).buffer.scope == scope:
            return self.merged_copy(operand)
        is_in_place = self.tiling.packing(operand) == "in place"
        if is_in_place or (operand == C and not self.sch.get(self.block).init):
            return None
        return self.cached(operand, scope)

    def lay_out(self, operand: int) -> None:
        """Store a copy tile by tile, each in the kernel's layout."""
        kernel, indices = self.kernel, self.element(operand).indices
        iterators = [it.var for it in self.sch.get(self.block).iter_vars]
        axis_of = {
            role: indices.index(var)
            for role in self.roles
            if (var := iterators[self.position(role)]) in indices
        }
        is_tiled = self.needs_tiles(operand) or len(kernel.layout(operand)) > len(axis_of)
        cut = [r for r in axis_of if is_tiled and not (r is Role.DEPTH and kernel.takes_any_depth)]

        def layout(*cell: Expr) -> list[Expr]:
            offsets = {role: cell[axis] for role, axis in axis_of.items()}
            tiles = [offsets[role] // kernel.tile(role) for role in cut]
            offsets |= {role: offsets[role] % kernel.tile(role) for role in cut}
            others = [index for axis, index in enumerate(cell) if axis not in axis_of.values()]
            return [*others, *tiles, *kernel.indices(operand, offsets)]

        cell = [Var("axis") for _ in indices]
        if layout(*cell) != cell:
            key = "write" if operand == C else "read", self.index(operand)
            self.sch.transform_layout(self.block, key, layout)

    def needs_tiles(self, operand: int) -> bool:
        """False if the kernel takes any row stride, or the copy holds one tile at a time."""
        kernel, tiling = self.kernel, self.tiling
        if kernel.takes_any_strides and kernel.layout(operand)[:1] == (Role.ROW,):
            return False
        if operand == C:
            return tiling.depth_blocks > 1
        is_one_panel = tiling.packing(operand) == "in loop" and (operand == A or tiling.panels == 1)
        return not (is_one_panel and kernel.takes_any_depth)
