"""Bounding boxes of accesses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.accesses import Access
from tensorir.arith import Facts, Guard, Poly
from tensorir.ir import Expr, Var


class Span(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: Poly
    high: Poly

    @property
    def extent(self) -> Poly:
        return self.high - self.low + 1

    def contains(self, other: Span, facts: Facts) -> bool:
        return facts.at_most(self.low, other.low) and facts.at_most(other.high, self.high)

    def narrowed(self, limit: Span, facts: Facts) -> Span:
        """Clamp to `limit` on each side that always exceeds it, so that tiles keep their size."""
        low = limit.low if facts.at_most(self.low + 1, limit.low) else self.low
        high = limit.high if facts.at_most(limit.high + 1, self.high) else self.high
        return limit if self.contains(limit, facts) and self.extent != 1 else Span(low, high)


def spans_of(shape: Iterable[Expr], facts: Facts) -> list[Span]:
    return [Span(Poly.of(0), arith.index_poly(size, facts) - 1) for size in shape]


def enclosing(ends: Sequence[tuple[Poly | None, Poly | None]], limit: Span, facts: Facts) -> Span:
    """A span that contains some ranges, narrowed to `limit`. It is `limit` if an end is unknown."""
    low, high = arith.hull(ends, facts)
    if low is None or high is None:
        wider = [(_unclamped(a, "max", facts), _unclamped(b, "min", facts)) for a, b in ends]
        low, high = arith.hull(wider, facts)
    return limit if low is None or high is None else Span(low, high).narrowed(limit, facts)


def _unclamped(end: Poly | None, kind: str, facts: Facts) -> Poly | None:
    """`i + 1` for `min(i + 1, n - 1)`. Unlike the minimum, it can be compared with `i`."""
    if end is None or end.atom is None or end.atom.kind != kind:
        return end
    moving = [arg for arg in end.atom.args if arg.varies(facts.ranges.keys())]
    return moving[0] if len(moving) == 1 else end


def in_spans(spans: Iterable[tuple[Var, Span]]) -> Guard:
    pairs = [(arith.variable(var), span) for var, span in spans]
    return tuple(side for value, span in pairs for side in (value - span.low, span.high - value))


def touched(
    accesses: Sequence[Access], depth: int, facts: Facts, across: Set[Var] = frozenset()
) -> list[Span]:
    """The bounding box of accesses to one buffer while `depth` entries of the time are fixed,
    except for the loops in `across`.

    `facts` are those at that depth. The box of a final, partial tile may extend past the buffer.
    """
    first = accesses[0]
    whole = spans_of(first.buffer.shape, facts)
    if any(access.indices is None or access.buffer is not first.buffer for access in accesses):
        return whole
    box = []
    for axis, limit in enumerate(whole):
        uses = {(a.indices[axis], a.site.facts): a for a in accesses if a.indices is not None}
        spans = [
            arith.bounds(index, {*a.free(depth), *across}, known)
            for (index, known), a in uses.items()
        ]
        box.append(enclosing(spans, limit, facts))
    return box
