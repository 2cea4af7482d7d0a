"""Fuse an image pipeline after tiling its last stage, so that its intermediates stay in the cache.

Each earlier stage is computed on the footprint of the tile. Neighbouring footprints overlap, so a
halo is computed twice, and the tiles stay independent.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir.arith.poly import variables_in
from tensorir.auto.cost.machine import LINE, Machine
from tensorir.auto.cpu import maps
from tensorir.auto.cpu.stages import schedule_stage
from tensorir.auto.sketch import AnchorStage, Sketch
from tensorir.auto.stages import grouping, inlining
from tensorir.auto.stages.graph import Graph, describe
from tensorir.auto.stages.nest import Axis, Nest, ceildiv, volume
from tensorir.errors import ScheduleError
from tensorir.ir import Block, build
from tensorir.schedule.handles import BlockRV, LoopRV

_MOST_TAPS = 128
_MOST_CHANNELS = 4
_MOST_HALO = 12  # rows. A longer pipeline is cut, since it would recompute too much.
_MOST_STAGES = 24
_ROWS_PER_HALO = 6  # in a tile
_FEWEST_COLUMNS = 6  # of tiles. Short rows cost more in prefetching than a few spills from L2 do.


class Pipeline(NamedTuple):
    blocks: list[BlockRV]  # the last stage first
    halo: int  # the most rows that a stage computes beyond the tile's


def plan_pipelines(graph: Graph, machine: Machine) -> Iterator[Pipeline]:
    """The stages that only later members read, if one reads a neighbourhood of a large image."""
    left = [block for block, nest in graph.nests.items() if _is_image(nest)][::-1]
    while left:
        halos = {left[0]: 0}
        for block in left[1:]:
            if len(halos) < _MOST_STAGES and (halo := _halo(graph, block, halos)) is not None:
                halos[block] = halo
        left = [block for block in left if block not in halos]
        made = [graph.nests[block] for block in [*halos][1:]]
        size = sum(nest.footprint(nest.outputs[0], nest.axes) for nest in made)
        is_symbolic = any(axis.is_symbolic for nest in made for axis in nest.axes)
        if max(halos.values()) and (is_symbolic or size > machine.l2 * machine.cores):
            yield Pipeline([*halos], max(halos.values()))


def _plane(nest: Nest) -> list[Axis]:
    """The rows and the columns."""
    return [x for x in nest.spatial if x.is_symbolic or x.size > _MOST_CHANNELS][-2:]


def _is_image(nest: Nest) -> bool:
    has_taps = bool(nest.block.init) and volume(nest.reducing) <= _MOST_TAPS
    is_local = nest.is_scalar and len(nest.outputs) == 1 and (nest.is_map or has_taps)
    return is_local and len(_plane(nest)) == 2


def _halo(graph: Graph, block: BlockRV, halos: Mapping[BlockRV, int]) -> int | None:
    """The extra rows of a stage, if it can join the stages that have `halos`."""
    nest, readers = graph.nests[block], set(graph.readers(block))
    if not readers or not graph.is_only_writer(block) or not graph.is_only_used_by(block, halos):
        return None
    output, found = nest.outputs[0], 0
    places = [
        [n for n, i in enumerate(output.indices) if x.var in i.variables] for x in _plane(nest)
    ]
    if block in readers or any(len(place) != 1 for place in places):
        return None
    for reader in readers:
        other = graph.nests[reader]
        reads = [x for x in other.inputs if x.buffer is output.buffer]
        for (place,), axis in zip(places, _plane(other), strict=True):
            for index in (read.indices[place] for read in reads):
                if index.is_data or [x for x in other.spatial if x.var in index.variables] != [
                    axis
                ]:
                    return None
        middle = {axis.var: _MOST_TAPS for axis in other.spatial}
        rows = [read.indices[places[0][0]] for read in reads]
        middle |= dict.fromkeys(variables_in(rows) - {x.var for x in other.axes}, 4 * _MOST_TAPS)
        starts = [row.evaluate(middle) for row in rows]
        taps = sum(
            x.size - 1 for x in other.reducing if any(x.var in row.variables for row in rows)
        )
        found = max(found, halos[reader] + max(starts) - min(starts) + taps)
    return found if found <= _MOST_HALO else None


def fuse_pipelines(
    sketch: Sketch, names: Mapping[BlockRV, str]
) -> Iterator[tuple[list[BlockRV], str]]:
    """Returns the blocks of each pipeline that it has scheduled, and what it did in words."""
    for pipeline in list(plan_pipelines(describe(sketch, names), sketch.machine)):
        own = {
            block: f"{name}/pipeline" for block, name in names.items() if block in pipeline.blocks
        }
        if said := sketch.attempt(_fuse, sketch, own, pipeline.halo):
            yield list(own), said


def _fuse(sketch: Sketch, names: Mapping[BlockRV, str], halo: int) -> str:
    sch, graph = sketch.sch, inlining.inline_maps(sketch, names)
    stages = [x for stage in grouping.stages(graph) for x in _without_feeders(graph, stage)]
    *stages, last = sorted(stages, key=lambda x: graph.positions[x.epilogue or x.block])
    nest = graph.nests[last.block]
    height, width = _tile(sketch, [*graph.nests.values()], halo if stages else 0, last.name)
    loops, (row, column) = sketch.loops(last.block, nest), _plane(nest)
    outer = [loops[axis] for axis in nest.spatial[: nest.spatial.index(row)]]
    rows = sch.split(loops[row], [None, height])
    columns = sch.split(loops[column], [None, width]) if width else [loops[column]]
    outer += rows[0], *columns[:-1]
    inner = [x for x in sch.get_loops(last.block) if x not in outer]
    sketch.reorder(*outer, *inner)
    if last.epilogue is not None:
        sch.reverse_compute_at(last.epilogue, outer[-1])
    for stage in reversed(stages):
        for block in filter(None, (stage.epilogue, stage.block)):
            sch.compute_at(block, outer[-1])
        _require_footprint(sketch, stage.block, outer[outer.index(rows[0]) :])
        maps.stagger_rows(sketch, stage.epilogue or stage.block)
    for stage in *stages, last:
        schedule_stage(replace(sketch, heaviest=0), stage)
    sketch.parallelize(outer, sum(map(sketch.work, graph.nests.values())))
    if not stages:
        return "inlined into one nest"
    shape = f"{height} x {width}" if width else f"{height} rows"
    return f"fused in tiles of {shape}, which overlap by up to {halo} rows"


def _require_footprint(sketch: Sketch, block: BlockRV, tiles: Sequence[LoopRV]) -> None:
    """`compute_at` computes all of an axis on which it cannot bound the readers' indices."""
    node: Block = sketch.sch.get(block)
    used = variables_in(sketch.program.site(node).polys(it.binding for it in node.iter_vars))
    loops = (sketch.sch.get(tile) for tile in tiles)
    if any(x.loop_var not in used and not build.equals(x.extent, 1) for x in loops):
        raise ScheduleError(f"each tile would compute all of {block.name}")


def _without_feeders(graph: Graph, stage: AnchorStage) -> list[AnchorStage]:
    feeders = [AnchorStage(block, graph.names[block]) for block in reversed(stage.feeders)]
    return [*feeders, stage._replace(feeders=())]


def _tile(sketch: Sketch, nests: Sequence[Nest], halo: int, name: str) -> tuple[int, int]:
    """Its height, and its width or 0 for whole rows. The intermediates take half of L2."""
    machine, (row, column) = sketch.machine, _plane(nests[-1])
    inner = ([x for x in nest.spatial if x.size <= _MOST_CHANNELS] for nest in nests)
    pixel = sum(x.footprint(x.outputs[0], axes) for x, axes in zip(nests, inner, strict=True))
    usual = max(_ROWS_PER_HALO * halo, 8)
    usual = usual if row.is_symbolic else min(usual, ceildiv(row.size, 2 * machine.cores))
    costs = {usual * 2: 1.1, max(usual // 2, 1): 1.1, usual: 1.0}
    height = sketch.choices.choose(f"{name}.rows", costs)
    step = min(LINE, machine.l1 // 32)
    width = max(machine.l2 // 2 // (pixel * (height + halo)) // step, 2) * step
    count = 1 if column.is_symbolic else ceildiv(column.size, width)
    return height, 0 if count < _FEWEST_COLUMNS else ceildiv(column.size, count * step) * step
