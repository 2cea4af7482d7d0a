"""Turn a vector access with a small, fixed pattern of offsets into contiguous ones and a shuffle.

A load reads only between two elements that its lanes use, or where it is proved in bounds.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.arith import Poly
from tensorir.ir import (
    BOOL,
    Binary,
    Bind,
    Body,
    Broadcast,
    Buffer,
    Expr,
    IntImm,
    Load,
    PrimFunc,
    Ramp,
    Shuffle,
    Stmt,
    Store,
    Var,
    build,
    calls,
)
from tensorir.ir.dtype import MAX_LANES
from tensorir.ir.traverse import body_exprs, own_exprs, subexprs, substmts
from tensorir.lowering.cpu.lanes import Pattern, constant_lanes, pattern_of, zero_unless

_WIDEST_STRIDE = 4
_WIDEST_GAP = 8  # elements between two that one load reads
_MOST_LOADS = 64
_IN_REGISTERS = 512  # bytes; overlapping loads would force such a temporary into memory

_Span = tuple[Poly, int]  # the first offset and the width of a contiguous load


def shuffle_accesses(func: PrimFunc) -> PrimFunc:
    nodes = (*body_exprs(func.body), *substmts(func.body))
    return _Shuffler().function(func) if any(map(_is_irregular, nodes)) else func


def _is_irregular(node: object) -> bool:
    """Whether it is a vector access that the code generator would not emit as one instruction."""
    if not isinstance(node, Load | Store) or node.buffer.dtype.lanes > 1:
        return False
    index, mask = node.indices[0], node.predicate
    if index.dtype.lanes == 1 or isinstance(index, Broadcast):
        return False
    if mask is not None and mask.dtype.lanes != index.dtype.lanes:
        return False
    if not isinstance(index, Ramp):
        return True
    if isinstance(node, Store) or not isinstance(index.stride, IntImm):
        return False
    least = 1 if mask is not None and constant_lanes(mask) is not None else 2
    return least <= abs(index.stride.value) <= _WIDEST_STRIDE


class _Run(NamedTuple):
    """Nearby offsets: `row` plus each of the sorted `columns`."""

    row: Poly
    columns: list[int]

    @property
    def length(self) -> int:
        return self.columns[-1] - self.columns[0] + 1


def _runs(offsets: Sequence[Poly], gap: int) -> list[_Run]:
    rows: dict[Poly, set[int]] = {}
    for offset in offsets:
        rows.setdefault(Poly(offset.terms), set()).add(offset.const)
    runs = []
    for row, columns in rows.items():
        for position, column in enumerate(ordered := sorted(columns)):
            if position == 0 or column - ordered[position - 1] > gap:
                runs.append(_Run(row, []))
            runs[-1].columns.append(column)
    return runs


def _covering(run: _Run, width: int, low: int, high: int | None) -> list[_Span]:
    """Loads of `width` that cover a run, from `low` and not past `high`."""
    starts = dict.fromkeys(column - (column - low) % width for column in run.columns)
    return [(run.row + (x if high is None else min(x, high - width + 1)), width) for x in starts]


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


class _Shuffler(SiteRewriter):
    def stmt(self, stmt: Stmt) -> Body:
        if not stmt.bodies and not any(map(_is_irregular, (stmt, *subexprs(*own_exprs(stmt))))):
            return (stmt,)
        (new,) = super().stmt(stmt)
        is_candidate = isinstance(new, Store) and new.predicate is None and _is_irregular(new)
        return _permuted(new) if isinstance(new, Store) and is_candidate else (new,)

    def node(self, node: Expr) -> Expr:
        if not isinstance(node, Load) or not _is_irregular(node):
            return node
        pattern, mask = pattern_of(node.indices[0]), node.predicate
        if pattern is None or calls.has_effects(*node.children):
            return node
        active = [1] * node.dtype.lanes if mask is None else constant_lanes(mask)
        if active is not None:
            return self.unmasked(node, pattern, active)
        assert mask is not None
        return _masked(node, pattern, mask)

    def unmasked(self, load: Load, pattern: Pattern, active: Sequence[int]) -> Expr:
        used = [offset for offset, bit in zip(pattern.offsets, active, strict=True) if bit]
        is_ramp = isinstance(load.indices[0], Ramp)
        if not used or (is_ramp and load.predicate is None and self.is_small(load.buffer)):
            return load
        runs = _runs(used, _WIDEST_GAP)
        spans = [span for run in runs for span in self.spans(load.buffer, pattern, run)]
        if len(spans) > max(len(used) // 2, _WIDEST_STRIDE):
            spans = [(offset, 1) for offset in dict.fromkeys(used)]  # faster than most gathers
        widest = max(width for _, width in spans)
        if len(spans) > _MOST_LOADS or _power_of_two_above(len(spans)) * widest > 2 * MAX_LANES:
            return load  # The code generator joins the parts into two vectors.
        parts: list[Expr] = []
        for start, width in spans:
            part = Load(load.buffer, (pattern.span(start, width),))
            repeated = tuple(lane % width for lane in range(widest))
            parts.append(part if width == widest else Shuffle((part,), repeated))
        places = _places(spans)
        order = tuple(places.get(offset, 0) for offset in pattern.offsets)
        return zero_unless(load.predicate, Shuffle(tuple(parts), order))

    def spans(self, buffer: Buffer, pattern: Pattern, run: _Run) -> list[_Span]:
        """Loads that cover a run. They overlap unless they can safely reach past its ends."""
        width = _power_of_two_above(min(run.length, len(pattern.offsets)))
        if (low := self.padded_start(buffer, pattern, run, width)) is not None:
            return _covering(run, width, low, None)
        width = width // 2 if width > run.length else width
        return _covering(run, width, run.columns[0], run.columns[-1])

    def padded_start(self, buffer: Buffer, pattern: Pattern, run: _Run, width: int) -> int | None:
        """Where whole loads that cover a run can start, so that they are provably in bounds."""
        slack, low = -run.length % width, run.columns[0]
        if slack == 0:
            return low
        facts = self.site.facts
        first = arith.index_poly(pattern.base, facts) + run.row + low
        size = arith.index_poly(buffer.shape[0], facts)
        # Aligned loads come first, since neighbouring accesses can share them.
        for shift in dict.fromkeys((first.const % width, 0, slack)):
            if shift > slack or (shift and not facts.nonnegative(first - shift)):
                continue
            if shift == slack or facts.at_most(first - shift + run.length + slack, size):
                return low - shift
        return None

    def is_small(self, buffer: Buffer) -> bool:
        size = buffer.shape[0]
        is_small = isinstance(size, IntImm) and size.value * buffer.dtype.bytes <= _IN_REGISTERS
        return is_small and self.site.placement(buffer).memory.is_temporary


def _places(spans: Sequence[_Span]) -> dict[Poly, int]:
    """For each offset, its first lane in the concatenation of the loads, padded to one width."""
    places: dict[Poly, int] = {}
    widest = max(width for _, width in spans)
    for position, (start, width) in enumerate(spans):
        for lane in range(width):
            places.setdefault(start + lane, position * widest + lane)
    return places


def _masked(load: Load, pattern: Pattern, mask: Expr) -> Expr:
    """Masked contiguous loads, in which an element is read if an active lane uses it."""
    lanes, runs = len(pattern.offsets), _runs(pattern.offsets, _WIDEST_GAP)
    width = _power_of_two_above(min(lanes, *(run.length for run in runs)))
    spans = [span for run in runs for span in _covering(run, width, run.columns[0], None)]
    # Few CPUs have masked loads of narrow elements, so there each element costs a branch.
    spread = _WIDEST_STRIDE if load.dtype.bits >= 32 else 2
    if (
        width == 1
        or len(spans) > _WIDEST_STRIDE
        or len(spans) * width > min(spread * lanes, MAX_LANES)
    ):
        return load
    places = _places(spans)
    order = tuple(places[offset] for offset in pattern.offsets)
    users: list[list[int]] = [[] for _ in range(len(spans) * width)]
    for lane, place in enumerate(order):
        users[place].append(lane)
    if max(map(len, users)) > _WIDEST_GAP:
        return load
    sources, parts = (mask, build.const(0, BOOL.with_lanes(lanes))), []
    for position, (start, _) in enumerate(spans):
        own = users[position * width : (position + 1) * width]
        picks: list[Expr] = [
            Shuffle(sources, tuple(user[rank] if rank < len(user) else lanes for user in own))
            for rank in range(max(1, *map(len, own)))
        ]
        wanted = functools.reduce(lambda a, b: Binary("|", a, b), picks)
        parts.append(Load(load.buffer, (pattern.span(start, width),), wanted))
    is_shared = len(set(order)) < lanes
    return zero_unless(mask if is_shared else None, Shuffle(tuple(parts), order))


def _permuted(store: Store) -> Body:
    """One contiguous store for each run of adjacent elements that the lanes write."""
    pattern = pattern_of(store.indices[0])
    if pattern is None or calls.has_effects(*own_exprs(store)):
        return (store,)
    runs = _runs(pattern.offsets, 1)
    # Rows that differ by a symbolic amount may overlap, and then the order of the lanes matters.
    if len({run.row for run in runs}) > 1 or len(runs) > _MOST_LOADS:
        return (store,)
    lets = []
    if not pattern.base.is_index:
        lets.append(Bind(base := Var("base", pattern.base.dtype, is_data=True), pattern.base))
        pattern = pattern._replace(base=base)
    lets.append(Bind(value := Var("value", store.value.dtype, is_data=True), store.value))
    last_lane = {offset.const: lane for lane, offset in enumerate(pattern.offsets)}
    stores = (
        Store(
            store.buffer,
            (pattern.span(run.row + run.columns[0], run.length),),
            Shuffle((value,), tuple(last_lane[column] for column in run.columns)),
        )
        for run in runs
    )
    return *lets, *stores
