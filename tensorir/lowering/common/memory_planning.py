"""Liveness and placement of temporaries, so that those not live at the same time share memory.

The CPU's temporaries, a GPU's shared memory and an accelerator's scratchpads are all planned here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.escapes import Escape, escapes_in
from tensorir.arith import Facts, Poly
from tensorir.ir import HANDLE, Address, Block, Body, Buffer, Load, Stmt, Store, Var
from tensorir.ir.traverse import data_nodes, own_exprs, substmts


class Placement(NamedTuple):
    """A buffer's range of addresses."""

    buffer: Buffer
    start: Poly
    size: Poly

    @property
    def end(self) -> Poly:
        return self.start + self.size


def pointers_used(stmts: Iterable[Stmt]) -> set[Var]:
    """The `data` of the buffers that statements use, and their other pointers. Nested statements
    count only if they are listed too."""
    found: set[Var] = set()
    for stmt in stmts:
        for node in (stmt, *data_nodes(*own_exprs(stmt))):
            if isinstance(node, Load | Store | Address):
                found.add(node.buffer.data)
            elif isinstance(node, Var) and node.dtype is HANDLE:
                found.add(node)
            elif isinstance(node, Block):
                found.update(view.source.buffer.data for view in node.match_buffers)
    return found


def live_ranges(
    body: Body, buffers: Sequence[Buffer], pinned: Escape = Escape.BOUND
) -> dict[Buffer, range]:
    """The positions in `body` from each buffer's first use to its last, or all positions if its
    escape level is at least `pinned`."""
    if not buffers:
        return {}
    uses: dict[Var, list[int]] = {}
    for position, stmt in enumerate(body):
        for data in pointers_used(substmts((stmt,))):
            uses.setdefault(data, []).append(position)
    escapes, always = escapes_in(body), [0, len(body)]
    spans = {b: always if escapes[b.data] >= pinned else uses.get(b.data, always) for b in buffers}
    return {buffer: range(span[0], span[-1] + 1) for buffer, span in spans.items()}


def linear_scan(
    lives: Mapping[Buffer, range], place: Callable[[Buffer, list[Placement]], Placement]
) -> list[Placement]:
    """Call `place(buffer, those still live)` for each buffer, in the order of their first uses."""
    placed: list[Placement] = []
    live: list[Placement] = []
    for buffer in sorted(lives, key=lambda buffer: lives[buffer].start):
        live = [other for other in live if lives[buffer].start in lives[other.buffer]]
        placed.append(place(buffer, live))
        live = [*live, placed[-1]]
    return placed


def first_fit(buffer: Buffer, size: Poly, live: Iterable[Placement]) -> Placement:
    """The lowest range of `size` that provably overlaps none of `live`."""
    start, facts = Poly.of(0), Facts()
    live = sorted(live, key=lambda other: other.start.const)
    for position in range(len(live)):
        if all(facts.at_most(start + size, other.start) for other in live[position:]):
            break
        start = arith.maximum(start, live[position].end, facts)
    return Placement(buffer, start, size)


def aligned_bytes(buffer: Buffer, alignment: int) -> Poly:
    """The size of a flat buffer, rounded up to a positive multiple of `alignment`."""
    facts = Facts()
    elements = arith.maximum(arith.index_poly(buffer.shape[0], facts), Poly.of(1), facts)
    return arith.ceildiv(elements * buffer.dtype.bytes, Poly.of(alignment), facts) * alignment
