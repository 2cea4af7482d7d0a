"""Divide a graph into stages: a block that gets its own loops, with the elementwise blocks that
only it reads, and the one that is its only reader."""

from __future__ import annotations

from tensorir.auto.sketch import AnchorStage
from tensorir.auto.stages.graph import Graph
from tensorir.auto.stages.matching import is_product
from tensorir.auto.stages.nest import Nest, volume
from tensorir.schedule.handles import BlockRV

_MOST_FEEDERS = 4


def stages(graph: Graph) -> list[AnchorStage]:
    nests = graph.nests
    readers = {block: graph.sole_reader(block) for block in nests}
    found = {block: AnchorStage(block, graph.names[block]) for block in nests}
    for block, reader in readers.items():
        is_free = block in found and reader in found and _is_epilogue(nests[block], nests[reader])
        if is_free and reader and not graph.is_written_between(block, reader):
            found[block] = found[block]._replace(epilogue=found.pop(reader).block)
    owners: dict[BlockRV | None, BlockRV] = {block: block for block in found}
    for block, reader in reversed(readers.items()):
        if reader not in owners or block not in found or not nests[block].is_map:
            continue
        owner = found[owners[reader]]
        # A product computes only its own inputs as it packs them.
        has_room = reader is owner.block or not is_product(nests[owner.block])
        if has_room and nests[block].is_whole and len(owner.feeders) < _MOST_FEEDERS:
            found[owner.block] = owner._replace(feeders=(*owner.feeders, found.pop(block).block))
            owners[block] = owner.block
    return list(found.values())


def _is_epilogue(nest: Nest, reader: Nest) -> bool:
    """Whether a reduction's reader is elementwise, with one iteration for each result."""
    reads = [x for x in reader.inputs if x.buffer is nest.outputs[0].buffer]
    if not (nest.reducing and nest.block.init and reader.is_map and len(reads) == 1):
        return False
    is_plain = all(reads[0].position(axis) is not None for axis in reader.axes)
    return is_plain and volume(reader.axes) == volume(nest.spatial)
