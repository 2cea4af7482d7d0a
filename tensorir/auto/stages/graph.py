"""The description that every target plans on: the blocks of a scope, and what each passes on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorir.auto.sketch import Sketch
from tensorir.auto.stages.nest import Nest
from tensorir.ir import Buffer
from tensorir.schedule.handles import BlockRV
from tensorir.schedule.program import Program


@dataclass(frozen=True)
class Graph:
    """It takes time linear in the number of blocks to make, and no step changes it."""

    program: Program
    names: Mapping[BlockRV, str]  # Each is unique in the function, and prefixes a block's choices.
    nests: Mapping[BlockRV, Nest]  # in program order

    @cached_property
    def positions(self) -> dict[BlockRV, int]:
        return {block: position for position, block in enumerate(self.nests)}

    @cached_property
    def _readers(self) -> dict[Buffer, list[BlockRV]]:
        found: dict[Buffer, list[BlockRV]] = {}
        for block, nest in self.nests.items():
            for buffer in dict.fromkeys(x.buffer for x in nest.inputs):
                found.setdefault(buffer, []).append(block)
        return found

    def readers(self, block: BlockRV) -> list[BlockRV]:
        """The blocks that read a block's first output."""
        outputs = self.nests[block].outputs
        return self._readers.get(outputs[0].buffer, []) if outputs else []

    @cached_property
    def _users(self) -> dict[Buffer, list[tuple[int | None, bool]]]:
        """For each temporary, the id of the block of each access, and whether it writes."""
        return {
            memory.owner: [(a.block.id if a.block else None, a.is_write) for a in accesses]
            for memory, accesses in self.program.memories.items()
            if memory.is_temporary
        }

    def sole_reader(self, block: BlockRV) -> BlockRV | None:
        """The only other block that accesses a block's temporary, if it is a later reader that has
        the same loops around its own."""
        nest = self.nests[block]
        readers = [reader for reader in self.readers(block) if reader != block]
        if len(nest.outputs) != 1 or len(readers) != 1:
            return None
        (reader,), users = readers, self._users.get(nest.outputs[0].buffer, [])
        others = {user for user in users if user[0] != block.id}
        if others != {(reader.id, False)} or users[0][0] != block.id:
            return None
        return reader if self.nests[reader].outer_loops == nest.outer_loops else None

    def is_only_writer(self, block: BlockRV) -> bool:
        """Whether a block's first output is a temporary that nothing else writes."""
        users = self._users.get(self.nests[block].outputs[0].buffer, [])
        return {user for user, is_write in users if is_write} == {block.id}

    def is_only_used_by(self, block: BlockRV, others: Iterable[BlockRV]) -> bool:
        """Whether no other block, and no statement outside a block, uses a block's temporary."""
        users = self._users.get(self.nests[block].outputs[0].buffer, [])
        return {user for user, _ in users} <= {block.id, *(other.id for other in others)}

    def is_written_between(self, first: BlockRV, last: BlockRV) -> bool:
        """Whether a block between these two writes an input of the last."""
        span = range(self.positions[first] + 1, self.positions[last])
        return any(
            n in span for x in self.nests[last].inputs for n in self._writers.get(x.buffer, ())
        )

    @cached_property
    def _writers(self) -> dict[Buffer, list[int]]:
        found: dict[Buffer, list[int]] = {}
        for position, nest in enumerate(self.nests.values()):
            for output in nest.outputs:
                found.setdefault(output.buffer, []).append(position)
        return found


def describe(sketch: Sketch, names: Mapping[BlockRV, str]) -> Graph:
    """Blocks that a step has removed are left out."""
    nests = {block: sketch.nest(block) for block in names if sketch.has(block)}
    return Graph(sketch.program, names, nests)
