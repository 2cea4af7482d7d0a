"""Plan which stages run in one loop over tiles, so that what they pass on stays in the cache.

Consecutive stages form a group if, along some axes, each needs only its own slice of the others. A
single stage is tiled for the sake of its feeders. No step is taken here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorir.auto.choices import Choices
from tensorir.auto.cost.machine import Machine
from tensorir.auto.cpu.spreading import short_terms
from tensorir.auto.sketch import AnchorStage
from tensorir.auto.stages.graph import Graph
from tensorir.auto.stages.nest import Axis, Nest, ceildiv, volume
from tensorir.auto.stages.terms import has_reuse
from tensorir.ir import Buffer

_MOST_STAGES = 8
_PRODUCT_ROWS = 24  # a height that most register tiles divide
_MOST_USES = 128  # A feeder whose elements are each used more often takes little of the time.


class Group(NamedTuple):
    stages: tuple[AnchorStage, ...]
    shared: tuple[tuple[int, ...], ...] = ()  # for each stage, the positions of the shared axes
    tile: int = 1  # of the last of those


def plan_groups(
    graph: Graph, stages: Sequence[AnchorStage], machine: Machine, choices: Choices
) -> Iterator[Group]:
    for chain in _chains(graph, stages, machine):
        name = chain.stages[0].name
        if len(chain.stages) > 1 and choices.choose(f"{name}.fuse", {True: 1.0, False: 1.4}):
            tile = choices.choose(f"{name}.shared_rows", _tiles(chain, machine))
            members = enumerate(chain.nests)
            shared = (tuple(x.axes.index(s.axes[n]) for s in chain.slices) for n, x in members)
            yield Group(chain.stages, tuple(shared), tile)
        else:
            yield from (alone(graph, stage, machine, choices) for stage in chain.stages)


def alone(graph: Graph, stage: AnchorStage, machine: Machine, choices: Choices) -> Group:
    """A stage whose outer loops are shared with its feeders, down to where those fit the cache."""
    nest, feeders = graph.nests[stage.block], [graph.nests[block] for block in stage.feeders]
    if not feeders or volume(nest.axes) > _MOST_USES * sum(volume(x.axes) for x in feeders):
        return Group((stage,))
    held = sum(feeder.footprint(feeder.outputs[0], feeder.axes) for feeder in feeders)
    fed = [x for x in nest.inputs if any(x.buffer is f.outputs[0].buffer for f in feeders)]
    shared, tasks, tile = 0, 1, 1
    for axis in nest.axes[:-1]:
        is_enough = held <= machine.l2 // 4 and tasks >= machine.enough_tasks
        if is_enough or axis.reduces or axis.is_scan or not all(x.uses(axis) for x in fed):
            break
        shared += 1
        if len(feeders) > 1 or any(x.position(axis) is None for x in fed):
            costs = _overlapping_tiles(machine, axis.size, tasks, held)
            tile = choices.choose(f"{stage.name}.fed_rows", costs)
            break
        held, tasks = held // axis.size, tasks * axis.size
    return Group((stage,), (tuple(range(shared)),) if shared else (), tile)


def _overlapping_tiles(machine: Machine, size: int, tasks: int, held: int) -> dict[int, float]:
    """A short tile recomputes more rows; a tall one fills the cache, or leaves a core idle."""
    costs: dict[int, float] = {}
    even = [rows for rows in range(5, 16) if size % rows == 0]
    for rows in sorted({4, 8, 16, 32, 64, *even}):
        count = tasks * ceildiv(size, rows)
        if not costs or count >= machine.enough_tasks // 2:
            unevenness = ceildiv(count, machine.cores) * machine.cores * rows / (tasks * size)
            costs[rows] = (1 + 1 / rows) * (1 + held * rows / size / machine.l2 / 2) * unevenness
    return costs


class _Slice(NamedTuple):
    """An axis that stages share: each stage's axis, and its position in each result's index."""

    axes: tuple[Axis, ...]
    positions: Mapping[Buffer, int]


@dataclass(frozen=True)
class _Chain:
    stages: tuple[AnchorStage, ...]
    nests: tuple[Nest, ...]
    slices: tuple[_Slice, ...]

    def slice_bytes(self) -> int:
        """The size of the results of one iteration of all the shared axes."""
        total = 0
        for member, nest in enumerate(self.nests):
            own = [x for x in nest.axes if all(x is not s.axes[member] for s in self.slices)]
            total += sum(nest.footprint(operand, own) for operand in nest.outputs)
        return total


def _chains(graph: Graph, stages: Sequence[AnchorStage], machine: Machine) -> Iterator[_Chain]:
    chain = None
    for stage in stages:
        nest = graph.nests[stage.block]
        longer = chain and _joined(graph, chain, stage, machine)
        if longer and _is_worth_fusing(longer, machine):
            chain = longer
            continue
        if chain:
            yield chain
        free = (axis for axis in nest.spatial if not axis.is_scan)
        slices = (_followed(graph, _Slice((), {}), stage, nest, axis) for axis in free)
        chain = _Chain((stage,), (nest,), tuple(filter(None, slices)) if nest.is_whole else ())
    if chain:
        yield chain


def _joined(graph: Graph, chain: _Chain, stage: AnchorStage, machine: Machine) -> _Chain | None:
    nest = graph.nests[stage.block]
    members = [nest, *(graph.nests[block] for block in stage.helpers)]
    touched = {x.buffer for other in chain.nests for x in other.operands}
    touched.update(*(found.positions for found in chain.slices))
    passed = sum(n.footprint(x, n.axes) for n in members for x in n.inputs if x.buffer in touched)
    # Each stage of its own would start the threads again.
    if not nest.is_whole or passed <= machine.l1 // 8:
        return None
    slices: list[_Slice] = []
    for old in chain.slices:
        alike = [x for x in nest.spatial if x.extent == old.axes[0].extent and not x.is_scan]
        options = (_followed(graph, old, stage, nest, axis) for axis in alike)
        taken = {found.axes[-1] for found in slices}
        slices += [new for new in options if new and new.axes[-1] not in taken][:1]
    return _Chain((*chain.stages, stage), (*chain.nests, nest), tuple(slices))


def _followed(
    graph: Graph, old: _Slice, stage: AnchorStage, nest: Nest, axis: Axis
) -> _Slice | None:
    """Extend a shared axis to a stage's `axis`, if all its blocks stay within their slice."""
    positions = dict(old.positions)

    def stays_in_slice(block: Nest, own: Axis | None) -> bool:
        for operand in block.operands:
            position = None if own is None else operand.position(own)
            is_new = operand in block.outputs and operand.buffer not in positions
            if is_new and position is not None:
                positions[operand.buffer] = position
            elif is_new or positions.get(operand.buffer, position) != position:
                return False
        return True

    def axis_at(block: Nest, buffer: Buffer, position: int | None) -> Axis | None:
        operand = next(x for x in block.operands if x.buffer is buffer)
        found = (x for x in block.axes if position is not None and operand.position(x) == position)
        return next(found, None)

    if not stays_in_slice(nest, axis):
        return None
    for feeder in (graph.nests[block] for block in stage.feeders):
        buffer = feeder.outputs[0].buffer
        reads = {x.position(axis) for x in nest.inputs if x.buffer is buffer}
        own = axis_at(feeder, buffer, reads.pop()) if len(reads) == 1 else None
        for operand in (x for x in feeder.inputs if x.buffer in positions):
            if own is None or operand.position(own) != positions[operand.buffer]:
                return None
    if stage.epilogue is not None:
        epilogue, buffer = graph.nests[stage.epilogue], nest.outputs[0].buffer
        if not stays_in_slice(epilogue, axis_at(epilogue, buffer, positions[buffer])):
            return None
    return _Slice((*old.axes, axis), positions)


def _is_worth_fusing(chain: _Chain, machine: Machine) -> bool:
    """Whether a slice fits in the cache, as must a product's inputs that all slices read."""
    if not chain.slices or len(chain.stages) > _MOST_STAGES or not _tiles(chain, machine):
        return False
    for member, nest in enumerate(chain.nests):
        shared = [found.axes[member] for found in chain.slices]
        own = [axis for axis in nest.axes if axis not in shared]
        whole = sum(nest.footprint(x, own) for x in nest.inputs if not x.uses(shared[-1]))
        if has_reuse(nest) and (whole > machine.l2 // 2 or nest.outputs[0].stride(shared[-1]) == 1):
            return False
    return True


def _tiles(chain: _Chain, machine: Machine) -> dict[int, float]:
    """Sizes for a tile of the last shared axis, with a rough cost for each."""
    axis, others = chain.slices[-1].axes[0], volume(x.axes[0] for x in chain.slices[:-1])
    work = sum(volume(nest.axes) / machine.lanes(nest.dtype) for nest in chain.nests)
    costs = {}
    for rank, size in enumerate(_usual_sizes(chain, machine)):
        count = ceildiv(axis.size, size)
        tasks, held = others * count, chain.slice_bytes() * min(size, axis.size)
        if held > machine.l2 or (tasks < machine.cores and work > machine.launch):
            continue
        idle = ceildiv(tasks, machine.cores) * machine.cores / tasks
        waste = count * size / axis.size if size <= axis.size else 2
        is_few = tasks < machine.enough_tasks
        costs[size] = idle * waste * (1 + 0.02 * rank + 0.05 * is_few + held / machine.l2 / 2)
    return costs


def _usual_sizes(chain: _Chain, machine: Machine) -> Sequence[int]:
    """The best first, if all else is equal."""
    pairs = [*zip(chain.nests, chain.slices[-1].axes, strict=True)]
    lanes, size = machine.lanes(chain.nests[0].dtype), pairs[0][1].size
    if any(has_reuse(nest) and not all(x.uses(axis) for x in nest.inputs) for nest, axis in pairs):
        return [min(_PRODUCT_ROWS * n, size) for n in (1, 2, 4)]
    operands = [(x, nest, axis) for nest, axis in pairs for x in nest.operands]
    if (period := math.lcm(*(x.period(axis) for x, nest, axis in operands if nest.reducing))) > 1:
        return [period]  # The rows of a tile share an input, as grouped queries do.
    wide = [
        (x, nest, axis)
        for x, nest, axis in operands
        if sum(map(x.uses, nest.axes)) > len(chain.slices)
    ]
    if any(short_terms(nest) is not None for nest in chain.nests):
        return []
    if any(x.stride(axis) == 1 for x, _, axis in wide):
        # The tiles cut the rows of an operand short, which pays only if much is passed on.
        is_large = chain.slice_bytes() * volume(x.axes[0] for x in chain.slices) > machine.l1
        return [4 * lanes, 8 * lanes] if is_large else []
    is_long = any(nest.footprint(x, nest.axes) > size * machine.l1 for x, nest, _ in wide)
    return [1, 4] if is_long else [4, 8, 1]
