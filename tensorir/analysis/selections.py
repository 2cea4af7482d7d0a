"""Recognising selections: reductions such as argmax, which keep the old values or take new ones.

A selection compares only corresponding values, so trying it on every ordering of three values, and
on NaN, proves its algebraic laws.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tensorir.ir import (
    BOOL,
    Binary,
    Bind,
    Block,
    Call,
    Cast,
    Expr,
    FloatImm,
    Load,
    Not,
    Select,
    Store,
    Var,
    build,
    structural_equal,
)
from tensorir.ir.traverse import fold_expr, subexprs

_NAN = -1  # the rank that stands for NaN
_RANKS = 0, 1, 2
_Point = tuple[int, ...]  # a rank for each accumulator
_Combiner = Callable[[_Point, _Point], _Point]


class NanKey(NamedTuple):
    """How to regroup a selection whose result, given a NaN term, depends on the order.

    Each NaN in the term at `position` is replaced by `winner`, the infinity that beats every
    number. A result that is then `winner` is computed again in the original order.
    """

    position: int
    winner: float

    def without_nan(self, term: Expr) -> Expr:
        is_nan = Call("isnan", (term,), BOOL.with_lanes(term.dtype.lanes))
        return Select(is_nan, build.const(self.winner, term.dtype), term)

    def is_suspect(self, cells: Sequence[Load]) -> Expr:
        cell = cells[self.position]
        return Binary("==", cell, build.const(self.winner, cell.dtype))


class Selection(NamedTuple):
    cells: tuple[Load, ...]
    terms: tuple[Expr, ...]
    commutes: bool  # if not, only consecutive runs of steps can be reduced separately
    nan_key: NanKey | None


def selection_in(block: Block) -> Selection | None:
    """The selection that a block's whole body is, if it can be regrouped."""
    if (found := _cells_and_terms(block)) is None:
        return None
    cells, terms = found
    combine = functools.cache(_combiner(block, cells, terms))
    numbers = _points([False] * len(cells))
    try:
        commutes = all(combine(a, b) == combine(b, a) for a in numbers for b in numbers)
        if not _regroups(combine, numbers, numbers, commutes):
            return None
        if _handles_nan(combine, block, terms, commutes):
            return Selection(cells, terms, commutes, None)
        key = _nan_key(combine, terms)
    except _NotAChoice:
        return None
    return key and Selection(cells, terms, commutes, key)


def _cells_and_terms(block: Block) -> tuple[tuple[Load, ...], tuple[Expr, ...]] | None:
    stores = [stmt for stmt in block.body if isinstance(stmt, Store)]
    is_flat = all(isinstance(stmt, Store | Bind) for stmt in block.body)
    is_distinct = len({s.buffer.data for s in stores}) == len(stores)
    if not (is_flat and is_distinct and 0 < len(stores) <= 3):
        return None
    lets = {stmt.var: stmt.value for stmt in block.body if isinstance(stmt, Bind)}
    cells = tuple(Load(store.buffer, stores[0].indices) for store in stores)
    terms = []
    for store, cell in zip(stores, cells, strict=True):
        choice = lets.get(store.value, store.value) if isinstance(store.value, Var) else store.value
        is_extreme = isinstance(choice, Binary) and choice.op in ("min", "max") and len(stores) > 1
        arms = choice.children[-2:] if is_extreme or isinstance(choice, Select) else ()
        new = [arm for arm in arms if not structural_equal(arm, cell)]
        is_same_cell = store.predicate is None and structural_equal(store.indices, cell.indices)
        if len(new) != 1 or not is_same_cell:
            return None
        terms.append(new[0])
    outputs = {store.buffer.data for store in stores}
    for node in subexprs(*terms, *cells[0].indices):
        if node in lets or (isinstance(node, Load) and node.buffer.data in outputs):
            return None
    return cells, tuple(terms)


def _points(may_be_nan: Sequence[bool]) -> list[_Point]:
    return list(itertools.product(*((*_RANKS, _NAN) if nan else _RANKS for nan in may_be_nan)))


def _regroups(
    combine: _Combiner, states: Collection[_Point], terms: Collection[_Point], commutes: bool
) -> bool:
    """Whether partial results, which all start from one state, combine to the serial result."""
    return all(
        (both == combine(b, a) if commutes else combine(both, a) == both)
        and all(combine(both, c) == combine(a, combine(b, c)) for c in terms)
        for a, b in itertools.product(states, repeat=2)
        for both in [combine(a, b)]
    )


def _handles_nan(combine: _Combiner, block: Block, terms: Sequence[Expr], commutes: bool) -> bool:
    """Whether the laws hold with NaN too, as when NaN terms are ignored, or always win."""
    if not any(term.dtype.is_float for term in terms):
        return True
    news = _points([_may_be_nan(term) for term in terms])
    every = _points([term.dtype.is_float for term in terms])
    starts = (stmt.value for stmt in block.init if isinstance(stmt, Store))
    is_any = any(map(_may_be_nan, starts))
    states = set(every if is_any else _points([False] * len(terms)))
    while reached := {combine(old, new) for old in states for new in news} - states:
        states |= reached
    if not _regroups(combine, states, news, commutes):
        return False
    # Without an init it may start from a NaN, whatever its terms are.
    return not commutes or all(
        combine(combine(old, a), b) == combine(combine(old, b), a)
        for old in set(every) - states
        for a, b in itertools.combinations(news, 2)
    )


def _may_be_nan(value: Expr) -> bool:
    match value:
        case FloatImm(number):
            return math.isnan(number)
        case Cast(_, operand):
            return _may_be_nan(operand)
        case Select(Call("isnan", (tested,)), instead, other) if structural_equal(tested, other):
            return _may_be_nan(instead)
    return value.dtype.is_float


def _nan_key(combine: _Combiner, terms: Sequence[Expr]) -> NanKey | None:
    """The key, if the result always has its best value and no other NaN affects the choice."""
    numbers = _points([False] * len(terms))
    pairs = list(itertools.product(numbers, repeat=2))
    unsure = [n for n, term in enumerate(terms) if _may_be_nan(term)]
    for position, (best, winner) in itertools.product(unsure, ((max, math.inf), (min, -math.inf))):
        if all(combine(a, b)[position] == best(a[position], b[position]) for a, b in pairs):
            others = _points([n != position and n in unsure for n in range(len(terms))])
            commutes = all(combine(a, b) == combine(b, a) for a, b in pairs)
            if _regroups(combine, others, others, commutes):
                return NanKey(position, winner)
    return None


class _NotAChoice(Exception):
    pass


_Value = tuple[int | None, int]  # its accumulator (None for a bool), and its rank
_ON_RANKS: dict[str, Callable[[int, int], int]] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "and": min, "or": max, "min": min, "max": max},
}


def _combiner(block: Block, cells: Sequence[Load], terms: Sequence[Expr]) -> _Combiner:
    """The body as a function from the ranks of old and new values to those that it keeps."""

    @functools.cache
    def role(node: Expr) -> int | None:
        matches = [n for n, known in enumerate((*cells, *terms)) if structural_equal(node, known)]
        if len(matches) > 1:
            raise _NotAChoice
        return matches[0] if matches else None

    def apply(node: Expr, operands: Sequence[_Value]) -> _Value:
        if isinstance(node, Not):
            return None, not operands[0][1]
        if isinstance(node, Call) and node.op == "isnan":
            return None, operands[0][1] == _NAN
        if isinstance(node, Select) and operands[1][0] == operands[2][0]:
            return operands[1] if operands[0][1] else operands[2]
        if isinstance(node, Binary) and node.op in _ON_RANKS and operands[0][0] == operands[1][0]:
            (kind, a), (_, b) = operands
            if node.op in ("min", "max"):
                return kind, _NAN if _NAN in (a, b) else _ON_RANKS[node.op](a, b)
            return None, node.op == "!=" if _NAN in (a, b) else _ON_RANKS[node.op](a, b)
        raise _NotAChoice

    def combine(old: _Point, new: _Point) -> _Point:
        ranks = [*old, *new]
        lets: dict[Expr, _Value] = {}

        def leaf(node: Expr) -> _Value | None:
            n = role(node)
            return lets.get(node) if n is None else (n % len(cells), ranks[n])

        position = 0
        for stmt in block.body:
            assert isinstance(stmt, Store | Bind)
            value = fold_expr(stmt.value, apply, leaf)
            if isinstance(stmt, Bind):
                lets[stmt.var] = value
            else:
                ranks[position], position = value[1], position + 1
        return tuple(ranks[: len(cells)])

    return combine
