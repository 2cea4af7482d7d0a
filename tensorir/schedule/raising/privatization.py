"""Move each temporary of plain loops into the loops whose iterations write whatever they read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensorir.analysis import bounds
from tensorir.analysis.accesses import Access, by_memory
from tensorir.analysis.allocation import is_movable
from tensorir.analysis.coverage import uncovered
from tensorir.analysis.sites import Site
from tensorir.ir import (
    Allocate,
    Body,
    Buffer,
    For,
    Stmt,
    Store,
    build,
)
from tensorir.ir.rewrite import Rewriter, map_stmts
from tensorir.ir.traverse import (
    own_exprs,
    used_buffers,
    variables,
)
from tensorir.schedule.primitives import queries
from tensorir.schedule.program import Change, Program
from tensorir.schedule.raising.nests import (
    is_in_plain_nest,
)
from tensorir.schedule.verify.redirected import Privatized


def temporaries(program: Program) -> Iterator[Sequence[Access]]:
    """The accesses to each temporary that only plain nests use, and only by its own name."""
    sizes = set(queries.sizes(program))
    for memory, accesses in by_memory(program.accesses).items():
        owner = memory.owner
        if not is_movable(accesses[0]) or not sizes.issuperset(variables(*owner.layout)):
            continue
        is_own = all(a.named is owner and not a.lanes for a in accesses) and not owner.strides
        is_usual = owner.scope in ("global", "local") and build.equals(owner.elem_offset, 0)
        # An expanded scalar loses its index, and with that its bounds check.
        if all(build.equals(size, 1) for size in owner.shape) and any(bounds.doubtful(accesses)):
            continue
        if is_own and is_usual and all(is_in_plain_nest(a.site, a.stmt) for a in accesses):
            yield accesses


def privatized(program: Program) -> tuple[Program, list[Change]]:
    homes: dict[int, list[Buffer]] = {}
    changes: list[Change] = []
    for accesses in temporaries(program):
        for loop in _privatizable_loops(accesses):
            homes.setdefault(loop.id, []).append(accesses[0].memory.owner)
            changes.append(Privatized([a for a in accesses if a.under(loop)], loop))
    privatizer = _Privatizer(homes)
    body = privatizer.body(program.func.body)
    dead = privatizer.moved.difference(used_buffers(body))
    body = map_stmts(body, lambda x: () if isinstance(x, Allocate) and x.buffer in dead else (x,))
    return program.with_body(body), changes


def _privatizable_loops(accesses: Sequence[Access]) -> list[For]:
    """Loops that contain all the reads, and whose iterations write whatever they read."""
    writes, loops = [access for access in accesses if access.is_write], dict[For, Site]()
    for read in (access for access in accesses if not access.is_write):
        time = read.site.time
        around = (x for x in reversed(read.site.path) if isinstance(x, For))
        for loop in (x for x in around if x.loop_var in time[read.memory.born :]):
            own = [write for write in writes if loop in write.site.path]
            if own and uncovered([read], own, time.index(loop.loop_var) + 1) is None:
                loops[loop] = read.site
                break
        else:
            return []
    return [
        x for x, site in loops.items() if loops.keys().isdisjoint(site.path[: site.path.index(x)])
    ]


class _Privatizer(Rewriter):
    def __init__(self, homes: Mapping[int, Sequence[Buffer]]) -> None:
        super().__init__()
        self.homes = homes
        self.moved = {buffer for buffers in homes.values() for buffer in buffers}

    def stmt(self, stmt: Stmt) -> Body:
        if (
            isinstance(stmt, Store)
            and stmt.buffer in self.moved
            and stmt.buffer not in self.buffers
        ):
            is_constant = all(x.is_index or not x.children for x in own_exprs(stmt))
            return () if is_constant else super().stmt(stmt)  # Nothing reads it.
        if not isinstance(stmt, For) or stmt.id not in self.homes:
            return super().stmt(stmt)
        own = {old: replace(old, data=replace(old.data)) for old in self.homes[stmt.id]}
        self.buffers |= own
        body = *map(Allocate, own.values()), *self.body(stmt.body)
        self.buffers = {old: new for old, new in self.buffers.items() if old not in own}
        return (replace(stmt, body=body),)

    def declared(self, buffer: Buffer) -> Buffer:
        return buffer
