"""The position and the region of the copies between a buffer and its cache."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accesses import Access
from tensorir.analysis.bounds import as_written
from tensorir.analysis.regions import Span, enclosing
from tensorir.analysis.sites import Site
from tensorir.arith import Guard
from tensorir.arith.poly import variables_in
from tensorir.ir import Allocate, Bind, Block, Buffer, Call, DeclBuffer, For
from tensorir.schedule import preconditions
from tensorir.schedule.program import Program, name_of
from tensorir.schedule.redirect import is_plain


class Gathering(NamedTuple):
    """The innermost loop or block whose body contains some accesses in different statements, or
    else their scope, and the positions of the first and the last access in that body."""

    parent: For | Block
    first: int
    last: int


def gather(
    program: Program, scope: For | Block, accesses: Sequence[Access], inmost: bool
) -> Gathering:
    """Find the `Gathering` of some accesses. Unless `inmost`, its parent is the scope itself."""
    parent = scope
    while True:
        children = {_child(access, parent) for access in accesses}
        if not children <= set(parent.body):
            program.refuse(f"{accesses[0].buffer.name} is used in the init of {name_of(parent)}")
        positions = sorted(map(parent.body.index, children))
        only = parent.body[positions[0]]
        is_inside = all(only in access.site.path for access in accesses)
        if not inmost or len(children) > 1 or not isinstance(only, For) or not is_inside:
            return Gathering(parent, positions[0], positions[-1])
        parent = only


def meeting_place(
    program: Program, scope: Block, group: Sequence[Access], others: Iterable[Access]
) -> For | Block:
    """The innermost loop around a group of accesses and any one of `others`, or else the scope. A
    cache placed further out would be live across that other access."""
    stmts = {access.block for access in group}
    outside = [other for other in others if other.block not in stmts]
    parents = [gather(program, scope, [*group, other], inmost=True).parent for other in outside]
    return max(parents, key=lambda parent: len(program.ancestors(parent)), default=scope)


def _child(access: Access, parent: For | Block) -> object:
    path = (*access.site.path, access.stmt)
    return path[path.index(parent) + 1]


def first_free_position(parent: For | Block, before: int) -> int:
    """The earliest place after every definition that precedes a position."""
    defining = (Bind, Allocate, DeclBuffer)
    return max((i + 1 for i in range(before) if isinstance(parent.body[i], defining)), default=0)


def accesses_in_scope(program: Program, scope: Block, buffer: Buffer) -> list[Access]:
    """Every access within a scope to the memory of a buffer. If the buffer is a view or an alias,
    the loads and stores that name it are given in its own coordinates, once each."""
    found = [a for a in program.accesses_to(buffer) if scope in a.site.path and a.stmt is not scope]
    if not found or found[0].memory.owner is not buffer:
        inside = [a for a in program.accesses if scope in a.site.path and a.stmt is not scope]
        memories = {access.memory for access in inside if access.named is buffer}
        own = {a.node: a for a in inside[::-1] if a.named is buffer and type(a.node) is not Call}
        found = [
            replace(as_written(a), buffer=buffer, relative=None) if a.node in own else a
            for a in inside
            if a.memory in memories and own.get(a.node, a) is a
        ]
        if not own:
            program.refuse(f"{buffer.name} is not loaded or stored here")
    if found[0].memory.born > len(program.inside(scope).time):
        program.refuse(f"{buffer.name} is allocated in an inner scope")
    preconditions.require_known_shape(program, buffer)
    return found


def redirectable(program: Program, accesses: Sequence[Access], buffer: Buffer) -> list[Access]:
    """Those that name the buffer or a view of it. The others, through aliases and pointers, stay as
    they are. Every use of those views must be among the accesses."""
    chosen = [
        a for a in accesses if is_plain(a, buffer) or (a.buffer is buffer and a.is_through_view)
    ]
    if not chosen or any(a.is_write for a in accesses) != any(a.is_write for a in chosen):
        preconditions.require_plain(program, accesses, buffer)
    viewers = {
        stmt
        for access in chosen
        for stmt in access.site.path
        if not is_plain(access, buffer) and isinstance(stmt, Block)
        if any(view.source.buffer is buffer for view in stmt.match_buffers)
    }
    memories, uses = {a.memory for a in chosen}, {(a.stmt, a.node, a.is_write) for a in chosen}
    for access in (a for a in program.accesses_in(*viewers) if a.memory in memories):
        is_chosen = (access.stmt, access.node, access.is_write) in uses
        if not is_chosen and not viewers.isdisjoint(access.site.path):
            cause = f"a block that views {buffer.name} both reads and writes it"
            program.refuse(cause, access.node)
    return chosen


def starts(access: Access, outside: Site) -> Guard:
    """The guard that the symbolic loops which repeat or reduce into an element are non-empty."""
    free = set(access.free(len(outside.time)))
    indexing = variables_in(access.indices or ())
    ranges = access.site.facts.ranges
    steps = (ranges[var][1] - ranges[var][0] for var in access.free(0) if var in free - indexing)
    return tuple(count for count in steps if not count.varies(free))


def extremes(accesses: Sequence[Access], limits: Sequence[Span], facts: arith.Facts) -> list[Span]:
    """The bounding box of the accesses over all iterations, within `limits`. It excludes tails."""
    box = []
    for axis, limit in enumerate(limits):
        indices = [(a.indices[axis], a) for a in accesses if a.indices is not None]
        spans = [arith.bounds(index, set(a.free(0)), a.site.facts) for index, a in indices]
        box.append(enclosing(spans, limit, facts))
    return box
