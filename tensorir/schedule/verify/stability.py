"""Recognising a buffer whose elements are recomputed, but always to the same value."""

from __future__ import annotations

from collections.abc import Sequence

from tensorir.analysis.accesses import Access, by_memory
from tensorir.analysis.coverage import uncovered
from tensorir.arith.poly import variables_in
from tensorir.errors import ScheduleError
from tensorir.schedule import nests
from tensorir.schedule.instances import Instances
from tensorir.schedule.program import Program

_MAX_CHAIN = 16


def read_settled_values(
    program: Program, reads: Sequence[Access], depth: int, chain: int = 0
) -> bool:
    """Whether some reads of one memory always see the same value of an element, while the first
    `depth` entries of the time are fixed.

    They do if nothing writes it meanwhile, or if they follow its only writer, which computes each
    element from scratch, without interruption, from values that have the same property.
    """
    prefix = reads[0].site.time[:depth]
    writes = [a for a in program.writes_to({reads[0].memory}) if a.site.time[:depth] == prefix]
    if not writes:
        return True
    block = writes[0].block
    if block is None or chain > _MAX_CHAIN or any(write.block is not block for write in writes):
        return False
    try:
        scope = program.scope(block)
        if len(program.inside(scope).time) > depth or any(read.under(block) for read in reads):
            return False
        instances = Instances(program, block, scope)
        instances.require_replayable()
    except ScheduleError:
        return False
    own = {loop.loop_var for loop in nests.own_loops(program.loops(block))}
    steps = variables_in(instances.bindings[var] for var in instances.carried)
    has_other_steps = not own >= steps & set(instances.loops)
    if instances.leftover() or has_other_steps or uncovered(reads, writes, depth):
        return False
    mine = program.accesses_in(block)
    outputs = {access.memory for access in mine if access.is_write}
    inputs = by_memory(access for access in mine if access.memory not in outputs)
    return all(read_settled_values(program, group, depth, chain + 1) for group in inputs.values())
