"""Liveness and placement of temporaries, so that those not live at the same time share memory.

The CPU's temporaries, a GPU's shared memory and an accelerator's scratchpads are all planned here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.escapes import Escape, escapes_in
from tensorir.arith import Facts, Poly
from tensorir.ir import Body, Buffer, Var
from tensorir.ir.traverse import body_exprs, used_buffers


class Placement(NamedTuple):
    """A buffer's range of addresses."""

    buffer: Buffer
    start: Poly
    size: Poly

    @property
    def end(self) -> Poly:
        return self.start + self.size


def live_ranges(
    body: Body, buffers: Sequence[Buffer], pinned: Escape = Escape.BOUND
) -> dict[Buffer, range]:
    """The positions in `body` from each buffer's first use to its last, or all positions if its
    escape level is at least `pinned`."""
    if not buffers:
        return {}
    uses: dict[Var, list[int]] = {}
    for position, stmt in enumerate(body):
        pointers = [node for node in body_exprs((stmt,)) if isinstance(node, Var)]
        for data in {*pointers, *(buffer.data for buffer in used_buffers((stmt,)))}:
            uses.setdefault(data, []).append(position)
    escapes, always = escapes_in(body), [0, len(body)]
    spans = {b: always if escapes[b.data] >= pinned else uses.get(b.data, always) for b in buffers}
    return {buffer: range(span[0], span[-1] + 1) for buffer, span in spans.items()}


def linear_scan(
    lives: Mapping[Buffer, range], place: Callable[[Buffer, list[Placement]], Placement]
) -> list[Placement]:
    """Call `place(buffer, those still live)` for each buffer, in the order of their first uses."""
    placed: list[Placement] = []
    for buffer in sorted(lives, key=lambda buffer: lives[buffer].start):
        placed.append(place(buffer, [x for x in placed if lives[buffer].start in lives[x.buffer]]))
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
