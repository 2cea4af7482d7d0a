"""Checking that code may run more or fewer times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from tensorir.analysis import bounds, races
from tensorir.analysis.accesses import Access, by_memory
from tensorir.analysis.coverage import carried_over, is_certain, reads_unwritten, uncovered
from tensorir.analysis.dependences import common_depth, conflicting_pairs, may_meet, may_precede
from tensorir.arith import variable
from tensorir.arith.poly import variables_in
from tensorir.ir import Block, Buffer, Call, Expr, For, Load, Var, calls
from tensorir.ir.traverse import own_exprs, subexprs
from tensorir.schedule.instances import Instances
from tensorir.schedule.program import Change, Program, name_of
from tensorir.schedule.verify.conflicts import (
    describe_gap,
    refuse_reversal,
    require_no_calls,
    require_no_effects,
)
from tensorir.schedule.verify.reordered import require_order_kept
from tensorir.schedule.verify.stability import read_settled_values


class Recomputed(Change):
    """Code runs more or fewer times. It must have no effects, and give the same values."""


class Rewritten(Recomputed):
    """Any edit. Each call with effects must appear in the text as many times as it did."""

    def check(self, before: Program, after: Program) -> None:
        if old := before.outline.effectful_calls:
            was, now = (
                Counter(map(calls.name_of, x)) for x in (old, after.outline.effectful_calls)
            )
            changed = (was - now) + (now - was)
            require_no_calls(before, (call for call in old if calls.name_of(call) in changed))


def reevaluated(program: Program, *heads: For | Block) -> list[Change]:
    """The change for nested loops and blocks, outermost first. Index arithmetic needs no proof."""
    nodes = subexprs(*(expr for head in heads for expr in own_exprs(head)))
    is_data = any(isinstance(node, Load | Call) for node in nodes)
    return [Reevaluated(program, heads)] if is_data else []


class Speculated(Recomputed):
    """New blocks run where the block that they replace did not, as when its loops are empty."""

    program: Program
    blocks: Sequence[Block]
    when: str = "when a loop is empty"
    hint: str = "Specialize the sizes first."

    def check(self, before: Program, after: Program) -> None:
        for access in bounds.doubtful(self.program.accesses_in(*self.blocks)):
            cause = f"{access.buffer.name} might be read out of bounds {self.when}"
            self.program.refuse(cause, access.node, hint=self.hint)


class Hoisted(Recomputed):
    """A block before a loop computes what the loop did. The loop must not change its inputs."""

    program: Program
    block: Block
    loop: For

    def check(self, before: Program, after: Program) -> None:
        program = self.program
        reads = [access for access in program.accesses_in(self.block) if not access.is_write]
        writes = [access for access in program.accesses_in(self.loop) if access.is_write]
        depth = len(program.site(self.loop).time) - 1
        for read, write in conflicting_pairs(reads, writes):
            if may_meet(read, write, depth):
                cause = f"{races.actor(write)} may write {read.buffer.name} in {name_of(self.loop)}"
                program.refuse(cause, write.node, hint="Choose an inner loop.")


class Reevaluated(Recomputed):
    """The bounds of loops, or the predicates of blocks, are evaluated at different times during the
    execution of the first of `heads`."""

    program: Program
    heads: Sequence[For | Block]

    def check(self, before: Program, after: Program) -> None:
        program = self.program
        heads = {program.now(head) for head in self.heads}
        inside, depth = program.accesses_in(self.heads[0]), len(program.site(self.heads[0]).time)
        own = [access for access in inside if access.stmt in heads]
        for access, other in conflicting_pairs(own, inside):
            what = "bounds" if access.block is not access.stmt else "predicate and bindings"
            cause = f"the {what} of {name_of(access.stmt)} would be evaluated again, and they "
            if access.is_write:
                program.refuse(cause + "have effects", access.node, hint="Put the call in a let.")
            if other.is_write and may_meet(access, other, depth):
                cause += f"read {access.buffer.name}, which changes"
                program.refuse(cause, access.node, other.node)


class BoundsHoisted(Recomputed):
    """A loop has moved out of another, so its bounds are loaded even if that one is empty."""

    loop: For

    def check(self, before: Program, after: Program) -> None:
        loop = after.now(self.loop)
        own = [access for access in after.accesses_in(loop) if access.stmt is loop]
        for access in (*bounds.doubtful(own), *(a for a in own if a.memory.is_temporary)):
            cause = f"the bounds of {name_of(loop)} are read from memory, and {access.buffer.name} "
            before.refuse(cause + "might not be readable when the outer loop is empty", self.loop)


class OnDemand(Recomputed):
    """A producer computes elements just before its consumers read them. `new` is either a copy of
    the block, whose original instances are `instances`, or the loads of its inlined expression."""

    program: Program
    both: Program
    producer: Block
    new: Collection[Block | Expr]
    instances: Instances | None = None

    def check(self, before: Program, after: Program) -> None:
        """The producer must be an element's only writer, and always give it the same value."""
        both, instances = self.both, self.instances
        old = both.accesses_in(self.producer)
        new = [a for a in both.accesses_in(*self.new) if not a.under(both.now(self.producer))]
        others = both.conflicting_with(old, new)
        require_no_effects(both, old)
        depth = len(both.site(self.producer).time)
        outputs = {a.memory for a in old if a.is_write and a.memory.born <= depth}
        if instances is not None:
            readers = [a for a in others if a.memory in outputs and not a.is_write]
            _require_final_values(instances, readers)
        mine, theirs = ([a for a in group if a.is_write] for group in (old + new, others))
        for a, b in conflicting_pairs(mine, theirs):
            if conflict := may_meet(a, b, 0):
                cell = conflict.cell
                verb = f"writes {cell}" if cell else f"might write {a.buffer.name}"
                both.refuse(f"{races.actor(b)} {verb} too", b.node)
        for memory in outputs:
            uses = self.program.accesses_to(memory.owner)
            loads = [a.node for a in uses if isinstance(a.node, Load) and not instances]
            require_no_calls(self.program, loads)  # Inlining substitutes their indices.
            shared = min(common_depth(old + new if instances else uses), depth - 1)
            is_reused = any(isinstance(x, Var) for x in old[0].site.time[memory.born : shared])
            if is_reused and (gap := carried_over(uses, shared)):
                verb = "is" if gap.cell else "might be"
                cause = f"{describe_gap(gap)} {verb} carried from one iteration to the next"
                self.program.refuse(cause, gap.at.access.node)
        if not (instances and instances.is_exact) and any(bounds.doubtful(new)):
            _require_no_new_instances(self, old, new)
        old, new = ([a for a in group if a.memory not in outputs] for group in (old, new))
        require_order_kept(both, old, new, others)


def _require_no_new_instances(
    change: OnDemand, old: Sequence[Access], new: Sequence[Access]
) -> None:
    """A consumer may read an element that was never computed, and computing it may be unsafe."""
    was, now = ([access for access in group if access.is_write] for group in (old, new))
    if change.instances is None:
        gap = reads_unwritten(change.program.accesses_to(was[0].memory.owner), 0)
        if gap and gap.cell:
            cause = f"{gap.cell} is read but never written, and computing it might overrun an input"
            change.program.refuse(cause, gap.at.access.node, hint="Inline the reader first.")
    elif _may_write_more(now, was, len(change.instances.outside.time)):
        cause = f"{name_of(change.producer)} might run for new values, perhaps out of bounds"
        change.program.refuse(cause, change.instances.block)


def _may_write_more(new: Sequence[Access], old: Sequence[Access], depth: int) -> bool:
    return any(bounds.doubtful(new)) or uncovered(new, old, depth, ordered=False) is not None


def _require_final_values(instances: Instances, readers: Sequence[Access]) -> None:
    """Require that the producer ignores its old output, and no consumer reads a partial result."""
    program, name = instances.program, name_of(instances.block)
    instances.require_replayable()
    if gap := instances.leftover():
        hint = "Move a reduction before decompose_reduction, while it has its init."
        cause = f"{name} {'reads' if gap.cell else 'might read'} the previous value"
        program.refuse(f"{cause} of {describe_gap(gap)}", gap.at.access.node, hint=hint)
    for read in readers:
        if any(var in read.site.time for var in instances.carrying_loops):
            cause = f"{races.actor(read)} reads {read.buffer.name} between the instances of "
            program.refuse(f"{cause}{name} that write the same element", read.node)


class Regenerated(Recomputed):
    """A block runs in new loops, which must produce the same instances, possibly repeated."""

    both: Program
    original: Block
    instances: Instances
    outer: For | Block  # encloses both positions

    def check(self, before: Program, after: Program) -> None:
        both, instances = self.both, self.instances
        instances.require_replayable()
        moved = Instances(both, instances.block, self.outer)
        old, new = both.accesses_in(self.original), both.accesses_in(instances.block)
        others = both.conflicting_with(old, new)
        _require_same_instances(instances, moved, old, new)
        outputs = {access.memory for access in old if access.is_write}
        writes = [access for access in others if access.is_write]
        inputs = [access for access in new if access.memory not in outputs]
        # Early runs on partial results are harmless if those are initialized and index nothing,
        # and the last run overwrites all that they stored.
        temporaries = [access for access in inputs if access.memory.is_temporary]
        repeats = not moved.run_once and all(is_certain(x) for x in new if x.is_write)
        if repeats and not (any(bounds.doubtful(new)) or uncovered(temporaries, writes, 0)):
            new = [a if a.memory in outputs else _last_repeat(a, moved) for a in new]
        is_partial = any(a.reduction and a.memory == b.memory for a in writes for b in inputs)
        hint = "Choose a loop outside the producer's reduction, where its values are final."
        require_order_kept(both, old, new, others, hint if is_partial else "")


def _require_same_instances(
    before: Instances, after: Instances, old: Sequence[Access], new: Sequence[Access]
) -> None:
    program, block, carried = before.program, before.block, before.carried
    whole = after.in_declared_order and all(after.spans[v] == before.spans[v] for v in carried)
    if not whole and not (before.commute and before.starts_first() and after.starts_first()):
        cause = f"the result of {name_of(block)} depends on the order of its instances"
        program.refuse(cause, block, hint="Choose an outer loop.")
    if not (before.run_once and after.run_once):
        require_no_effects(program, old)
        after.require_replayable()
        if gap := before.leftover() or after.leftover():
            update = f"{'would' if gap.cell else 'might'} update {describe_gap(gap)}"
            cause = f"{name_of(block)} {update} a different number of times"
            program.refuse(cause, block, hint="Choose an outer loop.")
    if not before.same_as(after):
        depth = len(after.outside.time)
        was, now = ([a for a in x if a.is_write and a.memory.born <= depth] for x in (old, new))
        gap = uncovered(was, now, depth, ordered=False)
        has_all_steps = whole and before.conditions_on(carried) == after.conditions_on(carried)
        if gap or not has_all_steps or _may_write_more(now, was, depth):
            what = describe_gap(gap) if gap else "the same elements"
            would = "would" if gap and gap.cell else "might"
            cause = f"in its producer's loop, {name_of(block)} {would} not write {what}"
            program.refuse(cause, block, hint="compute_at moves the producer instead.")


def _last_repeat(read: Access, instances: Instances) -> Access:
    """Restrict a read to the last repetition of its instance, the only one that matters."""
    used = variables_in(instances.bindings.values())
    ranges = read.site.facts.ranges
    repeats = [var for var in instances.loops if var not in used and instances.is_free(var)]
    last = tuple(variable(var) - ranges[var][1] for var in repeats)
    return replace(read, site=read.site.assuming(last))


class Folded(Recomputed):
    """A consumer runs after each of `writes`, and not once for each element that `read` reads."""

    instances: Instances
    read: Access
    writes: Sequence[Access]

    def check(self, before: Program, after: Program) -> None:
        """Require that running the consumer after every store equals running it after the last."""
        instances, read, writes = self.instances, self.read, self.writes
        program, name = instances.program, name_of(instances.block)
        depth = len(instances.outside.time)
        require_no_effects(program, instances.accesses)
        if uncovered(writes, [read], depth, ordered=False):  # Some stores would be skipped.
            require_no_calls(program, (x for write in writes for x in own_exprs(write.stmt)))
        if instances.carried or not instances.is_exact:
            program.refuse(f"the instances of {name} are not independent", instances.block)
        site = read.site._replace(guard=instances.site.guard, facts=instances.site.facts)
        unconditional = replace(read, site=site)
        hint = "Use compute_inline on the producer instead."
        if bounds.doubtful_axes(unconditional):
            cause = f"{name} has instances outside the bounds of {read.buffer.name}"
            program.refuse(cause, read.node, hint=hint)
        if gap := uncovered([unconditional], writes, depth):
            cause = (
                f"{name} has an instance for {describe_gap(gap)}, which the producer does not write"
            )
            program.refuse(cause, read.node, hint=hint)
        for write in writes:
            if conflict := may_precede(read, write, depth):
                refuse_reversal(program, conflict, write.node)
        if instances.leftover() and (
            not instances.run_once or any(may_precede(a, b, depth) for a in writes for b in writes)
        ):
            program.refuse(f"{name} would update its output more than once", instances.block)


class Prefilled(Recomputed):
    """A block's stores also run beforehand, with a different value."""

    instances: Instances

    def check(self, before: Program, after: Program) -> None:
        instances = self.instances
        program, accesses = instances.program, instances.accesses
        require_no_calls(program, (access.node for access in accesses if access.is_write))
        reads = [access for access in accesses if not access.is_write]
        pairs = conflicting_pairs(reads, accesses)
        if instances.carried or any(may_meet(a, b, instances.depth) for a, b in pairs):
            write = next(access for access in accesses if access.is_write)
            cause = f"instances of {name_of(instances.block)} share elements of {write.buffer.name}"
            program.refuse(cause, write.node)


class Skipped(Recomputed):
    """In `result`, a block skips the elements of `buffer` that earlier iterations computed."""

    instances: Instances
    result: Program
    buffer: Buffer
    loop: For

    def check(self, before: Program, after: Program) -> None:
        instances, buffer = self.instances, self.buffer
        program, block = instances.program, instances.block
        if instances.leftover() or len({a.memory for a in instances.accesses if a.is_write}) > 1:
            program.refuse(f"{name_of(block)} reads its own output or has several outputs", block)
        instances.require_replayable()
        depth = len(program.inside(self.loop).time) - 1
        inputs = by_memory(a for a in program.accesses_in(block) if a.memory.owner is not buffer)
        for reads in inputs.values():
            if not read_settled_values(program, reads, depth):
                cause = f"{reads[0].buffer.name} changes from one tile to the next"
                program.refuse(cause, reads[0].node)
        if gap := carried_over(self.result.accesses_to(buffer), depth):
            program.refuse(f"the previous tile may not have computed {describe_gap(gap)}", block)
