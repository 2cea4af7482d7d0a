"""Checking that accesses may go to other storage."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from tensorir.analysis import races
from tensorir.analysis.accesses import Access, by_memory
from tensorir.analysis.coverage import Gap, reads_unwritten, uncovered
from tensorir.analysis.dependences import conflicting_pairs, may_meet
from tensorir.analysis.escapes import Escape, escapes_in
from tensorir.ir import Block, Buffer, Call, For, Var
from tensorir.schedule.instances import Instances
from tensorir.schedule.program import Change, Program
from tensorir.schedule.verify.conflicts import (
    both_possible,
    describe_gap,
    require_distinct_elements,
    require_no_calls,
)


class Redirected(Change):
    """Accesses go to other storage. Every read must still see the same write."""


class Cached(Redirected):
    """Some accesses go to `cache`, which is copied in and out in the body of `parent`.

    `both` has the copies and the original accesses. If `result` is given, the cache starts
    uninitialized, and `copy_out` must copy exactly the elements that `result` writes to it.
    """

    both: Program
    accesses: Sequence[Access]
    cache: Buffer
    parent: For | Block
    copy_in: Block | None = None
    copy_out: Block | None = None
    result: Program | None = None

    def check(self, before: Program, after: Program) -> None:
        """While an element is cached, nothing else may write it. Once the cache has a newer value,
        nothing else may read it."""
        both, depth = self.both, len(self.both.inside(self.parent).time)
        keys = {_key(access) for access in self.accesses}
        near = both.accesses_in(*(access.node for access in self.accesses))
        cached = [access for access in near if _key(access) in keys]
        require_distinct_elements(both, cached)
        if self.result is not None and self.copy_out is not None:
            _require_copied_exactly(self, self.result, self.copy_out, depth)
        ins, outs = (both.accesses_in(x) if x else [] for x in (self.copy_in, self.copy_out))
        for memory, moved in by_memory(cached).items():
            copied_in, copied_out = ([a for a in x if a.memory == memory] for x in (ins, outs))
            own = {*moved, *copied_in, *copied_out}
            others = [access for access in both.memories[memory] if access not in own]
            reads, writes = ([a for a in moved if a.is_write == side] for side in (False, True))
            overwrites = [access for access in others if access.is_write]
            _require_nothing_between(both, copied_in, overwrites, reads + copied_out, depth)
            _require_nothing_between(both, writes, others, copied_out, depth)


def _key(access: Access) -> object:
    """A key that identifies an access even after statements are inserted in the program."""
    stmt = access.stmt
    return stmt.id if isinstance(stmt, For | Block) else stmt, access.node, access.named


def _require_nothing_between(
    both: Program,
    firsts: Sequence[Access],
    others: Sequence[Access],
    lasts: Sequence[Access],
    depth: int,
) -> None:
    for other in others if firsts and lasts else ():
        if other.site.time[:depth] != firsts[0].site.time[:depth]:
            continue
        opens, closes = [(a, other) for a in firsts], [(other, a) for a in lasts]
        if conflict := both_possible(opens, closes, depth):
            what = conflict.cell or other.buffer.name
            verb = "write" if other.is_write else "read"
            verb = f"{verb}s" if conflict.cell else f"might {verb}"
            both.refuse(f"{races.actor(other)} {verb} {what} while it is in the cache", other.node)


def copy_mismatch(program: Program, copy: Block, cache: Buffer, depth: int) -> Gap | None:
    """An element of a write cache that is read but not written, or written but not copied back."""
    accesses = program.accesses_to(cache)
    copied = [access for access in accesses if access.under(program.now(copy))]
    writes = [access for access in accesses if access.is_write]
    return reads_unwritten(accesses, depth) or uncovered(writes, copied, depth, ordered=False)


def _require_copied_exactly(change: Cached, program: Program, copy: Block, depth: int) -> None:
    cache = change.cache
    if not (gap := copy_mismatch(program, copy, cache, depth)):
        return
    cell, access = describe_gap(gap), gap.at.access
    hint = "cache_inplace copies the old values in first."
    if access.is_write:
        cause = f"{cell} might not be copied back{gap.when}"
    elif access.under(program.now(copy)):
        cause = f"{cell} might be copied back without having been written{gap.when}"
    else:
        verb = "reads" if gap.cell else "might read"
        cell = cell.replace(cache.name, change.accesses[0].buffer.name)
        cause = f"it {verb} the previous value of {cell}, which is uninitialized in a new cache"
        if uncovered([access], [a for a in program.accesses_to(cache) if a.is_write], 0) is None:
            hint = "Choose a loop outside the reduction."
    program.refuse(cause, access.node, hint=hint)


class Reindexed(Redirected):
    """A block writes `buffer` at new indices, which must differ wherever the iterators do."""

    program: Program
    block: Block
    buffer: Buffer
    iterators: Sequence[Var]

    def check(self, before: Program, after: Program) -> None:
        program, block, buffer = self.program, self.block, self.buffer
        instances = Instances(program, block)
        writes = [a for a in instances.accesses if a.is_write and a.memory.owner is buffer]
        for var, (a, b) in itertools.product(self.iterators, conflicting_pairs(writes, writes)):
            if may_meet(a, b, instances.depth, var):
                cause = f"different values of {var.name} would share an element of {buffer.name}"
                program.refuse(cause, block)


class Packed(Redirected):
    """While a loop runs, a block's output is in a cache, which `copy_out` then stores. Each of its
    instances must store a different element, and nothing in the loop may access those."""

    program: Program
    loop: For
    copy_out: Block

    def check(self, before: Program, after: Program) -> None:
        """The copy may store elements that the block skips, so it is the one to compare."""
        program, depth = self.program, len(self.program.site(self.loop).time) - 1
        writes = [access for access in program.accesses_in(self.copy_out) if access.is_write]
        require_distinct_elements(program, writes)
        for write, other in conflicting_pairs(writes, program.accesses_in(self.loop)):
            if may_meet(write, other, depth):
                name = (write.named or write.buffer).name
                cause = f"{races.actor(other)} may use {name} while it is in the cache"
                program.refuse(cause, other.node, hint="Choose an inner loop.")
        axes = program.all_loops(self.copy_out)[len(program.all_loops(self.loop)) :]
        for write, loop in itertools.product(writes, axes):
            if not loop.is_unit and may_meet(write, write, depth, loop.loop_var):
                cause = f"different values of {loop.loop_var.name} may write one element of "
                program.refuse(cause + (write.named or write.buffer).name, write.node)


class Privatized(Redirected):
    """Each iteration of a loop gets its own copy of a temporary, so it must write what it reads."""

    inside: Sequence[Access]
    loop: For

    def check(self, before: Program, after: Program) -> None:
        depth = self.inside[0].site.time.index(self.loop.loop_var) + 1
        if gap := reads_unwritten(self.inside, depth):
            before.refuse(f"{describe_gap(gap)} might come from another iteration", self.loop)


class Realigned(Redirected):
    """The stride of one axis of a buffer is padded. No call may expect that axis to be dense."""

    buffer: Buffer
    axis: int

    def check(self, before: Program, after: Program) -> None:
        for access in before.accesses_to(self.buffer):
            view = access.named if access.is_through_view and type(access.node) is Call else None
            if view and not view.strides and len(view.shape) >= len(self.buffer.shape) - self.axis:
                cause = f"a call is passed the view {view.name}, which must stay contiguous"
                before.refuse(cause, access.node, hint="Declare the view with symbolic strides.")


class Redeclared(Redirected):
    """A buffer gets a new layout or type. Nothing may depend on the old one."""

    buffer: Buffer

    def check(self, before: Program, after: Program) -> None:
        program, func, buffer = before, before.func, self.buffer
        uses = program.accesses_to(buffer)
        require_no_calls(program, (index for a in uses for index in getattr(a.node, "indices", ())))
        if buffer in func.params and program.context.is_called:
            cause = (
                f"{buffer.name} is a parameter, and the callers of {func.name} pass the old layout"
            )
            program.refuse(cause, hint="Use cache_read or cache_write, and transform the copy.")
        outline = program.outline
        escapes = outline.escapes if outline.is_separable else escapes_in(func.body)
        if buffer.data in escapes.viewers or escapes[buffer.data] >= Escape.PASSED:
            program.refuse(f"{buffer.name} is also reached through a view or a pointer")
