"""Decide which blocks are fused into one loop nest, so that intermediates stay in the cache.

A stage absorbs the elementwise blocks that only it reads, and the one that is its only reader.
Consecutive stages form a group if, along some axes, each needs only its own slice of the others.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorir.auto.cost.model import ceildiv
from tensorir.auto.sketch import AnchorStage, Shared, Sketch
from tensorir.auto.stages.matching import Contraction, Role, is_product
from tensorir.auto.stages.nest import Axis, Nest, volume
from tensorir.ir import Buffer, structural_equal
from tensorir.schedule.handles import BlockRV

_MOST_FEEDERS = 4
_MOST_STAGES = 8


def stages(
    sketch: Sketch, nests: Mapping[BlockRV, Nest], names: Mapping[BlockRV, str]
) -> list[AnchorStage]:
    blocks = list(nests)
    readers = {block: _sole_reader(sketch, nests, block) for block in blocks}
    found = {block: AnchorStage(block, names[block]) for block in blocks}
    for block, reader in readers.items():
        if block in found and reader in found and _is_epilogue(nests[block], nests[reader]):
            between = blocks[blocks.index(block) + 1 : blocks.index(reader)]
            written = {x.buffer for other in between for x in nests[other].outputs}
            if written.isdisjoint(x.buffer for x in nests[reader].inputs):
                found[block] = found[block]._replace(epilogue=found.pop(reader).block)
    for block, reader in reversed(readers.items()):
        owner = next((s for s in found.values() if reader in (s.block, *s.feeders)), None)
        if owner is None or block not in found or not nests[block].is_map:
            continue
        # A product computes only its own inputs as it packs them.
        has_room = reader is owner.block or not is_product(nests[owner.block])
        if has_room and len(owner.feeders) < _MOST_FEEDERS:
            found[owner.block] = owner._replace(feeders=(*owner.feeders, found.pop(block).block))
    return list(found.values())


def _sole_reader(sketch: Sketch, nests: Mapping[BlockRV, Nest], block: BlockRV) -> BlockRV | None:
    """The only other block that accesses a block's temporary, if it is a later reader."""
    nest = nests[block]
    if len(nest.outputs) != 1 or not nest.is_whole:
        return None
    accesses = sketch.program.accesses_to(nest.outputs[0].buffer)
    others = [a for a in accesses if a.block is None or a.block.id != block.id]
    if not others or any(a.is_write or a.block is not others[0].block for a in others):
        return None
    if not accesses[0].memory.is_temporary or accesses[0] is others[0]:
        return None
    found = (other for other in nests if others[0].block and other.id == others[0].block.id)
    return next((other for other in found if nests[other].is_whole), None)


def _is_epilogue(nest: Nest, reader: Nest) -> bool:
    """Whether a reduction's reader is elementwise, with one iteration for each result."""
    reads = [x for x in reader.inputs if x.buffer is nest.outputs[0].buffer]
    if not (nest.reducing and nest.block.init and reader.is_map and len(reads) == 1):
        return False
    is_plain = all(reads[0].position(axis) is not None for axis in reader.axes)
    return is_plain and volume(reader.axes) == volume(nest.spatial)


class _Slice(NamedTuple):
    """An axis that a group shares: each stage's axis, and its position in each result's index."""

    axes: tuple[Axis, ...]
    positions: Mapping[Buffer, int]


@dataclass(frozen=True)
class Group:
    stages: tuple[AnchorStage, ...]
    nests: tuple[Nest, ...]
    slices: tuple[_Slice, ...]

    def shared(self, member: int, tile: int) -> Shared:
        axes = self.nests[member].axes
        return Shared(tuple(axes.index(found.axes[member]) for found in self.slices), tile)

    def slice_bytes(self) -> int:
        """The size of the results of one iteration of all the shared axes."""
        total = 0
        for member, nest in enumerate(self.nests):
            own = [x for x in nest.axes if all(x is not s.axes[member] for s in self.slices)]
            total += sum(nest.footprint(operand, own) for operand in nest.outputs)
        return total


def groups(sketch: Sketch, all_stages: Sequence[AnchorStage]) -> Iterator[Group]:
    group = None
    for stage in all_stages:
        nest = sketch.nest(stage.block)
        larger = group and _joined(sketch, group, stage, nest)
        if larger and _is_worth_fusing(sketch, larger):
            group = larger
            continue
        if group:
            yield group
        slices = (_followed(sketch, _Slice((), {}), stage, nest, axis) for axis in nest.spatial)
        group = Group((stage,), (nest,), tuple(filter(None, slices)) if nest.is_whole else ())
    if group:
        yield group


def _joined(sketch: Sketch, group: Group, stage: AnchorStage, nest: Nest) -> Group | None:
    members = [nest, *map(sketch.nest, stage.helpers)]
    touched = {x.buffer for other in group.nests for x in other.operands}
    touched.update(*(found.positions for found in group.slices))
    passed = sum(n.footprint(x, n.axes) for n in members for x in n.inputs if x.buffer in touched)
    if not nest.is_whole or passed <= sketch.machine.l1:
        return None
    slices: list[_Slice] = []
    for old in group.slices:
        extent = old.axes[0].loop.extent
        alike = [axis for axis in nest.spatial if structural_equal(axis.loop.extent, extent)]
        options = (_followed(sketch, old, stage, nest, axis) for axis in alike)
        taken = {found.axes[-1] for found in slices}
        slices += [new for new in options if new and new.axes[-1] not in taken][:1]
    return Group((*group.stages, stage), (*group.nests, nest), tuple(slices))


def _followed(
    sketch: Sketch, old: _Slice, stage: AnchorStage, nest: Nest, axis: Axis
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
    for feeder in map(sketch.nest, stage.feeders):
        buffer = feeder.outputs[0].buffer
        reads = {x.position(axis) for x in nest.inputs if x.buffer is buffer}
        own = axis_at(feeder, buffer, reads.pop()) if len(reads) == 1 else None
        for operand in (x for x in feeder.inputs if x.buffer in positions):
            if own is None or operand.position(own) != positions[operand.buffer]:
                return None
    if stage.epilogue is not None:
        epilogue, buffer = sketch.nest(stage.epilogue), nest.outputs[0].buffer
        if not stays_in_slice(epilogue, axis_at(epilogue, buffer, positions[buffer])):
            return None
    return _Slice((*old.axes, axis), positions)


def _is_worth_fusing(sketch: Sketch, group: Group) -> bool:
    """Whether a slice fits in the cache, as must a product's input that all slices read."""
    machine = sketch.machine
    if not group.slices or len(group.stages) > _MOST_STAGES or not tiles(sketch, group):
        return False
    for member, nest in enumerate(group.nests):
        product = Contraction.of(nest)
        if product is None or not product.is_product:
            continue
        shared = [found.axes[member] for found in group.slices]
        own = [axis for axis in nest.axes if axis not in shared]
        whole = [x for x in nest.inputs if not x.uses(shared[-1])]
        if product.role(shared[-1]) is Role.BATCH or product.c.stride(shared[-1]) == 1:
            return False
        if nest.footprint(whole[0], own) > machine.l2 // 2:
            return False
    return True


def tiles(sketch: Sketch, group: Group) -> dict[int, float]:
    """Sizes for a tile of the last shared axis, with a rough cost for each."""
    machine, last = sketch.machine, group.slices[-1]
    lanes = machine.lanes(group.nests[0].dtype)
    pairs = zip(group.nests, last.axes, strict=True)
    is_vector = any(
        x.stride(axis) == 1 and sum(map(x.uses, nest.axes)) > len(group.slices)
        for nest, axis in pairs
        for x in nest.operands
    )
    has_product = any(map(is_product, group.nests))
    sizes = (4 * lanes, 8 * lanes) if is_vector else (4, 8, 1)
    if has_product:
        sizes = (unit := _rows_for_kernels(sketch, group), 2 * unit, 4 * unit)
    axis, others = last.axes[0], volume(found.axes[0] for found in group.slices[:-1])
    costs = {}
    for rank, size in enumerate(sizes):
        count = ceildiv(axis.size, size)
        tasks, held = others * count, group.slice_bytes() * min(size, axis.size)
        if held > machine.l2 or (tasks < machine.cores and held > machine.l1):
            continue
        idle = ceildiv(tasks, machine.cores) * machine.cores / tasks
        waste = count * size / axis.size if has_product or size <= axis.size else 2
        is_few = tasks < machine.enough_tasks
        costs[size] = idle * waste * (1 + 0.02 * rank + 0.05 * is_few + held / machine.l2 / 2)
    return costs


def _rows_for_kernels(sketch: Sketch, group: Group) -> int:
    """A tile height of about 24 rows that as many micro-kernel heights as possible divide."""
    products = filter(None, map(Contraction.of, group.nests))
    allowed = sketch.allowed_intrinsics()
    heights = [k.tile(Role.ROW) for found in products for k, _ in found.kernels(allowed)] or [12]
    return max(range(16, 49), key=lambda rows: sum(rows % n == 0 for n in heights) / rows**0.5)
