"""Checking that the nests of an online reduction may run as one, at one position."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorir.analysis import races
from tensorir.analysis.accesses import Access
from tensorir.analysis.memory import WORLD, Memory
from tensorir.analysis.online_chains import OnlineChain
from tensorir.analysis.sites import leaves
from tensorir.ir import Block, For
from tensorir.schedule.program import Change, Program
from tensorir.schedule.verify.conflicts import require_distinct_elements


class _Use(NamedTuple):
    """An access, with its statement's position before the step and after it."""

    access: Access
    old: int
    new: int
    is_merged: bool = True


class Rescaled(Change):
    """The nests of `chain` are interleaved, and its sums are rescaled as the maximum grows.

    The recogniser has matched the values that the nests pass to each other. This checks that those
    are the values in memory, and that every other dependence keeps its order. Accesses to one
    memory are assumed to conflict, whatever their indices.
    """

    chain: OnlineChain

    def check(self, before: Program, after: Program) -> None:
        chain = self.chain
        position = {stmt: at for at, stmt in enumerate(chain.body)}
        merged = [position[nest.top] for nest in (*chain.producers, *chain.elementwise)]
        merged += [position[nest.top] for nest in (*chain.results, *chain.epilogue)]
        for stmt in chain.body[min(merged) : max(merged)]:
            if leaves(stmt):
                before.refuse("a jump may leave between the blocks that would be merged", stmt)

        top = chain.maximum.top
        assert isinstance(top, For | Block)
        prefix = before.site(top).time[:-1]
        for memory, accesses in before.memories.items():
            inside = [a for a in accesses if a.site.time[: len(prefix)] == prefix]
            placed = [(a, a.site.time[len(prefix)]) for a in inside]
            own = [(access, at) for access, at in placed if isinstance(at, int)]
            require_distinct_elements(before, (a for a, at in own if at in merged))
            if any(a.named in chain.private for a in accesses):
                _require_one_name(before, memory, accesses)
            if any(access.is_write for access in inside):
                _require_order(before, [*self._uses(own, merged)])

    def _uses(self, accesses: Sequence[tuple[Access, int]], merged: list[int]) -> Iterator[_Use]:
        """The accesses to one memory that remain. A nest that is both inlined and kept reads its
        operands in two places."""
        chain, middle = self.chain, len(self.chain.before)
        kept = {stmt: at for at, stmt in enumerate(chain.before)}
        kept |= {stmt: middle + 1 + at for at, stmt in enumerate(chain.after)}
        writes = [(access, at) for access, at in accesses if access.is_write]
        for access, at in accesses:
            stmt = chain.body[at]
            if stmt in kept:
                yield _Use(access, at, kept[stmt], is_merged=False)
            if at not in merged:
                continue
            if access.is_write:
                if stmt not in kept:
                    yield _Use(access, at, middle)
                continue
            last = max((x for _, x in writes if x <= at), default=-1)
            is_passed = last in merged and kept.get(chain.body[last], middle) >= middle
            if not (is_passed and all(a.named is access.named for a, x in writes if x == last)):
                yield _Use(access, at, middle)


def _require_one_name(program: Program, memory: Memory, accesses: Sequence[Access]) -> None:
    for access in (access for access in accesses if access.named is not memory.owner):
        program.refuse(
            f"{memory.owner.name} is also reached through a view or a pointer", access.node
        )


def _require_order(program: Program, uses: Sequence[_Use]) -> None:
    for write in (use for use in uses if use.access.is_write):
        for other in uses:
            if write.old == other.old:
                is_broken = other.is_merged and other.access.named is not write.access.named
            else:
                is_broken = (write.new - other.new) * (write.old - other.old) <= 0
            if is_broken:
                _refuse(program, write.access, other.access)


def _refuse(program: Program, write: Access, other: Access) -> None:
    first, second = races.actor(write), races.actor(other)
    if write.memory is WORLD:
        cause = f"{first} {races.describe_effects(write)}, and would change places with {second}"
        program.refuse(cause, write.node, other.node)
    names = [access.named.name if access.named else access.buffer.name for access in (write, other)]
    what = "which" if names[0] == names[1] else f"which may share memory with the {names[1]} that"
    verb = "writes" if other.is_write else "reads"
    cause = f"{first} writes {names[0]}, {what} {second} {verb}, and their order would change"
    program.refuse(cause, write.node, other.node)
