"""Matrix products and other contractions: tiles around a micro-kernel, on packed operands.

`cost/model.py` shows the loops. Copies are placed and scheduled after the computation.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorir.auto.choices import log
from tensorir.auto.cost.model import Problem, Tiling, ceildiv
from tensorir.auto.cpu import maps, packing, plans
from tensorir.auto.sketch import AnchorStage, Shared, Sketch
from tensorir.auto.stages.matching import C, Contraction, Role
from tensorir.auto.stages.nest import Axis, Nest, volume
from tensorir.errors import ScheduleError
from tensorir.ir import Expr
from tensorir.lowering.cpu.prefetch import PREFETCH
from tensorir.schedule.handles import BlockRV, LoopRV

Levels = tuple[list[LoopRV], list[LoopRV]]


class _Loops(NamedTuple):
    order: list[LoopRV]  # all of them, the micro-kernel's last
    outer: list[LoopRV]  # those that may be parallelized
    depths: list[int]  # for C, A and B, the loop depth of the copy if it is made in a loop


def schedule(sketch: Sketch, stage: AnchorStage, shared: Shared | None) -> list[LoopRV] | None:
    """Returns the outer loops, for the caller to parallelize; None if the rule does not apply."""
    while is_plain(sketch.nest(stage.block)):
        refused = len(sketch.refused)
        outer = sketch.attempt(_schedule, sketch, stage, shared)
        if len(sketch.refused) == refused:
            return outer
    log.info("%s is not a contraction of two inputs in loops of its own", stage.name)
    return None


def _schedule(sketch: Sketch, stage: AnchorStage, shared: Shared | None) -> list[LoopRV] | None:
    if shared is None:
        split_groups(sketch, stage.block)
    if (block := Contraction.of(sketch.nest(stage.block))) is None:
        return None
    feeders = {handle: sketch.nest(handle) for handle in stage.feeders}
    packable = [nest for nest in feeders.values() if _is_packable(nest, block)]
    if (chosen := plans.choose(sketch, stage.name, block, packable, shared)) is None:
        return None
    problem, tiling = chosen

    copies, loop_of = packing.prepare(sketch, stage, problem, tiling)
    loops = _tile(sketch, stage.block, problem, tiling, loop_of, shared)
    placed = []
    for operand, copy in enumerate(copies):
        if copy is not None and tiling.packing(operand) == "in loop" and loops.depths[operand]:
            move = sketch.sch.reverse_compute_at if operand == C else sketch.sch.compute_at
            move(copy, loops.order[loops.depths[operand] - 1])
            placed.append(copy)
    _insert_kernel(sketch, stage.block, problem, loops)

    for handle, nest in feeders.items():
        if not sketch.has(handle):
            continue
        if shared and nest.outputs[0].buffer is not problem.block.b.buffer:
            sketch.sch.compute_at(handle, loops.outer[-1])
            placed.append(handle)
        copies.append(handle)
    for copy in filter(None, copies):
        if copy in placed:
            maps.schedule(sketch, copy, unroll=copy is copies[C])
        else:
            maps.schedule_alone(sketch, copy)
    if (result := copies[C]) in placed and result is not None and tiling.depth_blocks == 1:
        _prefetch(sketch, stage, result, block)
    return loops.outer


def is_plain(nest: Nest) -> bool:
    """Whether it is a contraction in which each axis is an iterator."""
    is_bound = all(nest.bindings.count(axis.var) == 1 for axis in nest.axes)
    return is_bound and nest.is_whole and Contraction.of(nest) is not None


def _is_packable(feeder: Nest, block: Contraction) -> bool:
    """Whether the packing copy can compute a feeder and still read contiguously."""
    reads = sum(operand.buffer is feeder.outputs[0].buffer for operand in block.operands)
    steps = [x.stride(axis) for axis in feeder.axes[-1:] for x in feeder.inputs]
    return reads == 1 and all(step in (0, 1) for step in steps)


def split_groups(sketch: Sketch, handle: BlockRV) -> None:
    """A grouped convolution indexes by `o // 8`. Split `o` into a batch and a column iterator."""
    nest = sketch.nest(handle)
    divisors = {
        atom.args[0].atom.var: atom.args[1].value or 1
        for operand in nest.inputs
        for atom in (atom for index in operand.indices for atom in index.atoms)
        if atom.kind == "//" and atom.args[0].atom
    }
    radices = [1] * len(nest.bindings)
    for axis in nest.spatial:
        size = divisors.get(axis.var, 1)
        if not axis.is_symbolic and 4 <= size < axis.size and axis.size % size == 0:
            radices[nest.bindings.index(axis.var)] = size

    def digits(*iterators: Expr) -> list[Expr]:
        pairs = zip(iterators, radices, strict=True)
        return [part for v, size in pairs for part in ((v // size, v % size) if size > 1 else (v,))]

    if max(radices) > 1:
        sketch.sch.transform_block_layout(handle, digits)


def _tile(
    sketch: Sketch,
    block: BlockRV,
    problem: Problem,
    tiling: Tiling,
    loop_of: Mapping[Axis, LoopRV],
    shared: Shared | None,
) -> _Loops:
    sch, kernel = sketch.sch, problem.kernel
    others = {axis: loop_of[axis] for axis in problem.others}
    units = sketch.unit_loops(block)
    digits: dict[Role, list[LoopRV]] = {}

    def split(role: Role, blocks: Sequence[int | None], within: Sequence[int | None]) -> Levels:
        """The loop over blocks, and the loop over tiles within one; either may be left out."""
        if not problem.fused[role]:
            return [], []
        loop = loop_of[problem.fused[role][-1]]
        factors = [*blocks, *within, *(d.size for d in kernel.digits if d.role is role)]
        made = sch.split(loop, factors) if len(factors) > 1 else [loop]
        levels = len(blocks) + len(within)
        digits[role] = made[levels:]
        return made[: len(blocks)], made[len(blocks) : levels]

    def in_blocks(role: Role, tiles: int, always: bool = False) -> Levels:
        count = ceildiv(volume(problem.fused[role]), kernel.tile(role))
        is_one = tiles == 0 or (tiles >= count and not problem.is_symbolic(role))
        return split(role, [], [None]) if is_one and not always else split(role, [None], [tiles])

    i0, i1 = in_blocks(Role.ROW, tiling.tiles, always=shared is not None)
    j0, j1 = in_blocks(Role.COLUMN, tiling.panels)
    depth_blocks = [tiling.depth_blocks] if tiling.depth_blocks > 1 else []
    k0, k1 = split(Role.DEPTH, depth_blocks, [] if kernel.takes_any_depth else [None])
    micro = [digits[digit.role].pop(0) for digit in kernel.digits]

    if shared is None:
        with_b = [loop for axis, loop in others.items() if problem.block.b.uses(axis)]
        outer = with_b + j0 + [loop for loop in others.values() if loop not in with_b] + i0
        around = units + outer
        around_b = around + k0
    else:
        around_b = [others.pop(problem.block.nest.axes[n]) for n in shared.axes[:-1]]
        outer = around_b + i0
        around = [*outer, *units, *others.values(), *j0]
    order = [*around, *k0, *i1, *j1, *k1, *micro]
    sketch.reorder(*order)
    around_c = around if k0 else around + i1 + j1
    return _Loops(order, outer, [len(around_c), len(around + k0 + i1), len(around_b)])


def _insert_kernel(sketch: Sketch, block: BlockRV, problem: Problem, loops: _Loops) -> None:
    kernel = problem.kernel
    if sketch.sch.get(block).init and not kernel.has_init:
        init = sketch.sch.decompose_reduction(block, loops.order[loops.depths[C]])
        maps.schedule(sketch, init, unroll=True)
    if kernel.name:
        try:
            sketch.sch.tensorize(loops.order[-len(kernel.digits)], kernel.name)
        except ScheduleError as error:  # The intrinsic may be faulty, so tell its author.
            cause = f'block "{block.name}" cannot use "{kernel.name}": {error.cause}'
            warnings.warn(cause, stacklevel=1)
            sketch.refused.add(kernel.name)
            raise
    else:
        sketch.sch.unroll(loops.order[-2])
        sketch.sch.vectorize(loops.order[-1])


def _prefetch(sketch: Sketch, stage: AnchorStage, copy: BlockRV, block: Contraction) -> None:
    """If the output does not fit in the cache, prefetch a tile's lines while computing it."""
    nest = sketch.nest(copy)
    is_far = block.nest.footprint(block.c, block.nest.axes) > sketch.machine.l2
    costs = {is_far: 1.0, not is_far: 1.05}
    if nest.axes and sketch.choices.choose(f"{stage.name}.prefetch", costs):
        sketch.sch.annotate(sketch.loops(copy, nest)[nest.axes[0]], PREFETCH, True)
