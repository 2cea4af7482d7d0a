"""Turn a vector access with a small, fixed pattern of offsets into contiguous ones and a shuffle.

A load reads only between two elements that its lanes use, or where it is proved in bounds.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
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
from tensorir.ir.traverse import body_exprs, own_exprs, subexprs, substmts
from tensorir.lowering.cpu.lanes import Pattern, constant_lanes, pattern_of, zero_unless

_WIDEST_STRIDE = 4
_WIDEST_GAP = 8  # elements between two that one load reads
_MOST_LOADS = 64
_IN_REGISTERS = 512  # bytes; overlapping loads would force such a temporary into memory


def shuffle_accesses(func: PrimFunc) -> PrimFunc:
    nodes = (*body_exprs(func.body), *substmts(func.body))
    return _Shuffler().function(func) if any(map(_is_irregular, nodes)) else func


def _is_irregular(node: Expr | Stmt) -> bool:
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


def _covering(run: _Run, width: int, low: int, high: int | None) -> Iterator[Poly]:
    """The starts of loads of `width` that cover a run, from `low` and not past `high`."""
    starts = dict.fromkeys(column - (column - low) % width for column in run.columns)
    for start in starts:
        yield run.row + (start if high is None else min(start, high - width + 1))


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
        shortest = min(run.length for run in runs)
        width = _power_of_two_above(min(shortest, len(active)))
        lows = [self.padded_start(load.buffer, pattern, run, width) for run in runs]
        if None in lows and width > shortest:
            width, lows = width // 2, [None] * len(runs)
        starts: list[Poly] = []
        for run, low in zip(runs, lows, strict=True):
            limits = (run.columns[0], run.columns[-1]) if low is None else (low, None)
            starts += _covering(run, width, *limits)
        if len(starts) > max(len(used) // 2, _WIDEST_STRIDE):
            starts, width = list(dict.fromkeys(used)), 1  # Still faster than most CPUs' gather.
        if len(starts) > _MOST_LOADS:
            return load
        parts = tuple(Load(load.buffer, (pattern.span(start, width),)) for start in starts)
        places = _places(starts, width)
        order = tuple(places.get(offset, 0) for offset in pattern.offsets)
        return zero_unless(load.predicate, Shuffle(parts, order))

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


def _places(starts: Sequence[Poly], width: int) -> dict[Poly, int]:
    """For each offset, its first lane in the concatenation of the loads."""
    places: dict[Poly, int] = {}
    for position, start in enumerate(starts):
        for lane in range(width):
            places.setdefault(start + lane, position * width + lane)
    return places


def _masked(load: Load, pattern: Pattern, mask: Expr) -> Expr:
    """Masked contiguous loads, in which an element is read if an active lane uses it."""
    lanes, runs = len(pattern.offsets), _runs(pattern.offsets, _WIDEST_GAP)
    width = _power_of_two_above(min(lanes, *(run.length for run in runs)))
    starts = [start for run in runs for start in _covering(run, width, run.columns[0], None)]
    # Few CPUs have masked loads of narrow elements, so there each element costs a branch.
    spread = _WIDEST_STRIDE if load.dtype.bits >= 32 else 2
    if width == 1 or len(starts) > _WIDEST_STRIDE or len(starts) * width > spread * lanes:
        return load
    places = _places(starts, width)
    order = tuple(places[offset] for offset in pattern.offsets)
    users: list[list[int]] = [[] for _ in range(len(starts) * width)]
    for lane, place in enumerate(order):
        users[place].append(lane)
    if max(map(len, users)) > _WIDEST_GAP:
        return load
    sources, parts = (mask, build.const(0, BOOL.with_lanes(lanes))), []
    for position, start in enumerate(starts):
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
