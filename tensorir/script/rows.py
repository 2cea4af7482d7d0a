"""`vload` and `vstore` address consecutive elements of memory, which may span several rows."""

from __future__ import annotations

from collections.abc import Mapping

from tensorir import arith
from tensorir.arith.block_regions import with_span
from tensorir.ir import Buffer, Expr, IntImm, Load, MatchBuffer, Ramp, Range, Var
from tensorir.ir.traverse import variables
from tensorir.script.values import walked


def leaves_row(access: Load, ranges: Mapping[Expr, Range]) -> bool:
    """Whether a vector access reaches past a row of constant length, for some value in `ranges`."""
    index, length = access.indices[-1], access.buffer.shape[-1]
    if not (isinstance(index, Ramp) and isinstance(length, IntImm)):
        return False
    if index.lanes > length.value:
        return True
    if access.predicate is not None and not isinstance(index.base, IntImm):
        return False  # The usual mask keeps the last vector inside its row.
    facts = arith.Facts()
    known: list[Var] = [var for var in variables(walked(index.base)) if var in ranges]
    for var in known:
        facts = with_span(facts, var, ranges[var])
    last = arith.bounds(arith.index_poly(index.base, facts), set(known), facts)[1]
    return last is not None and last.value is not None and last.value + index.lanes > length.value


def is_contiguous(buffer: Buffer, views: Mapping[Buffer, MatchBuffer]) -> bool:
    """Whether the rows of a buffer are known to follow each other in memory."""
    if buffer in views:
        source = views[buffer].source
        inner = len(source.region) - len(buffer.shape) + 1
        axes = zip(source.region[inner:], source.buffer.shape[inner:], strict=True)
        is_whole = all(_are_equal(span.extent, size) for span, size in axes)
        return is_whole and is_contiguous(source.buffer, views)
    following = [*(s * n for s, n in zip(buffer.strides, buffer.shape, strict=False)), IntImm(1)]
    return all(map(_are_equal, buffer.strides, following[1:]))


def _are_equal(a: Expr, b: Expr) -> bool:
    facts = arith.Facts()
    return arith.index_poly(a, facts) == arith.index_poly(b, facts)
