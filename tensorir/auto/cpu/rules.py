"""The order in which the CPU rules are tried. Each falls back on a simpler one, or on none."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from tensorir.auto.cpu import contraction, fusion, maps, reductions
from tensorir.auto.sketch import AnchorStage, Sketch
from tensorir.auto.stages import grouping, inlining
from tensorir.auto.stages.grouping import Group
from tensorir.auto.stages.matching import is_product
from tensorir.auto.stages.nest import estimate
from tensorir.errors import ScheduleError
from tensorir.ir import For, Stmt
from tensorir.schedule.handles import BlockRV, LoopRV


def schedule_groups(sketch: Sketch, names: Mapping[BlockRV, str]) -> None:
    nests = inlining.inline_maps(sketch, names)
    for group in list(grouping.groups(sketch, grouping.stages(sketch, nests, names))):
        _group(sketch, group)
    _parallelize_shared_loops(sketch, [block for block, nest in nests.items() if not nest.is_whole])


def _group(sketch: Sketch, group: Group) -> None:
    if len(group.stages) > 1:
        name = group.stages[0].name
        if sketch.choices.choose(f"{name}.fuse", {True: 1.0, False: 1.4}):
            tile = sketch.choices.choose(f"{name}.shared_rows", grouping.tiles(sketch, group))
            if sketch.succeeds(_fused, sketch, group, tile):
                return
    for stage in group.stages:
        _alone(sketch, stage)


def _fused(sketch: Sketch, group: Group, tile: int) -> None:
    nests, unfinished = [], []
    for member, stage in enumerate(group.stages):
        shared = group.shared(member, tile)
        outer = contraction.schedule(sketch, stage, shared)
        if outer is None:
            outer = fusion.share_loops(sketch, stage, shared)
            _gather(sketch, stage, outer[-1])
            unfinished.append(stage)
        nests.append(outer)
    sch = sketch.sch
    for depth, level in enumerate(zip(*nests, strict=True)):
        # Merging also merges outer loops, but a loop that holds a packing copy needs its own step.
        if depth == len(nests[0]) - 1 or any(len(sch.get(loop).body) > 1 for loop in level):
            merged = sch.merge(*level)
    outer = sch.get_loops(sch.get_child_blocks(merged)[0])
    for stage in unfinished:
        _innermost(sketch, stage, is_root=False)
    sketch.parallelize(outer[: outer.index(merged) + 1], sum(map(sketch.work, group.nests)))


def _outer_loops(sketch: Sketch, stage: AnchorStage) -> list[LoopRV]:
    """Schedule a stage except for its threads, and return the loops that may be parallelized."""
    if (outer := contraction.schedule(sketch, stage, None)) is not None:
        return outer
    if not stage.feeders:
        return _innermost(sketch, stage, is_root=True)
    if not (outer := fusion.feeding_loops(sketch, stage)):
        raise ScheduleError("there is no loop for the feeders")
    _gather(sketch, stage, outer[-1])
    _innermost(sketch, stage, is_root=False)
    return outer


def _gather(sketch: Sketch, stage: AnchorStage, loop: LoopRV) -> None:
    for feeder in stage.feeders:
        sketch.sch.compute_at(feeder, loop)
    if stage.epilogue is not None:
        sketch.sch.reverse_compute_at(stage.epilogue, loop)


def _innermost(sketch: Sketch, stage: AnchorStage, is_root: bool) -> list[LoopRV]:
    for feeder in stage.feeders:
        maps.stagger_rows(sketch, feeder)
        maps.schedule(sketch, feeder)
    if sketch.nest(stage.block).reducing:
        return reductions.schedule(sketch, stage, is_root)
    return maps.schedule(sketch, stage.block, is_root=is_root)


def _alone(sketch: Sketch, stage: AnchorStage) -> None:
    nest = sketch.nest(stage.block)

    def whole(stage: AnchorStage) -> None:
        outer = _outer_loops(sketch, stage)
        sketch.parallelize(outer if nest.is_whole else (), sketch.work(nest))

    def in_parts() -> bool:
        if part := reductions.spread(sketch, stage):
            whole(AnchorStage(part, stage.name, stage.feeders))
        return part is not None

    is_flat = nest.is_scalar and not any(stmt.bodies for stmt in nest.block.body)
    has_rule = is_flat and bool(nest.axes and nest.outputs)
    may_spread = has_rule and bool(nest.reducing) and nest.is_whole and not is_product(nest)
    if may_spread and sketch.attempt(in_parts):
        _separately(sketch, stage.name, [stage.epilogue])
    elif has_rule and sketch.succeeds(whole, stage):
        pass
    elif stage.feeders or stage.epilogue:
        _separately(sketch, stage.name, [*stage.feeders, stage.block, stage.epilogue])
    else:
        parallelize_leading_loops(sketch, stage.block)


def parallelize_leading_loops(sketch: Sketch, block: BlockRV) -> None:
    """The last resort, which keeps the order of each result's terms."""
    nest = sketch.nest(block)
    if nest.is_whole and (leading := [*itertools.takewhile(lambda x: not x.reduces, nest.axes)]):
        loops = sketch.loops(block, nest)
        sketch.parallelize([loops[axis] for axis in leading], _scalar_work(nest.loops[0]))


def _separately(sketch: Sketch, name: str, blocks: Sequence[BlockRV | None]) -> None:
    for position, block in enumerate(blocks):
        if block is not None:
            _alone(sketch, AnchorStage(block, f"{name}/{position}"))


def _scalar_work(stmt: Stmt) -> int:
    """A few instructions for each statement that runs."""
    count = estimate(stmt.extent) if isinstance(stmt, For) else 1
    inner = [_scalar_work(child) for body in stmt.bodies for child in body]
    return max(count, 0) * sum(inner) if inner else 4


def _parallelize_shared_loops(sketch: Sketch, blocks: Sequence[BlockRV]) -> None:
    """Parallelize the loops that the program already has around several blocks."""
    outermost = set()
    for block in filter(sketch.has, blocks):
        nest = sketch.nest(block)
        if not nest.is_whole and nest.around[0].id not in outermost:
            outermost.add(nest.around[0].id)
            shared = sketch.sch.get_loops(block)[: len(nest.around) - len(nest.loops)]
            sketch.parallelize(shared, _scalar_work(nest.around[0]))
