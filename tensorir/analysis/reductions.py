"""Recognising reductions from what the statements compute: updates that can be regrouped."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorir.ir import (
    Binary,
    Bind,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Expr,
    FloatImm,
    IntImm,
    Load,
    Not,
    Operator,
    Select,
    Stmt,
    Store,
    Var,
    build,
    structural_equal,
)
from tensorir.ir.rewrite import Rewriter, fresh_copy
from tensorir.ir.traverse import body_exprs, fold_expr, own_exprs, subexprs, substmts, variables

_COMMUTATIVE = frozenset({"+", "*", "min", "max", "&", "|", "^", "and", "or"})


@dataclass(frozen=True, eq=False)
class Reduction:
    """Statements that combine terms into accumulators (`cells`) with an associative operation.

    An *accumulation* is `cell = cell op term`, for one accumulator. A *selection*, such as argmax,
    has no `op`: for each of up to three accumulators it keeps the old value or takes a new term.
    """

    body: Body  # one step: its stores, and the lets before them
    cells: tuple[Load, ...]
    running: frozenset[Expr]  # the loads of the accumulators in the body
    op: Operator | None
    terms: tuple[Expr, ...]  # empty for an accumulation of another form, such as `cell + a + b`
    inits: tuple[Store | None, ...] = (None,)  # the init's constant store to each accumulator
    commutes: bool = True  # if not, only consecutive runs of steps can be reduced separately

    def commutes_with(self, other: Reduction) -> bool:
        if self.op is None or other.op is None:
            return self.body == other.body
        return self.op == other.op and self.cells[0].dtype.scalar is other.cells[0].dtype.scalar

    @property
    def is_idempotent(self) -> bool:
        """Whether combining a value twice is the same as combining it once."""
        return self.op not in ("+", "*", "^")

    @property
    def identity(self) -> Expr:
        """The identity element of an accumulation."""
        dtype = self.cells[0].buffer.dtype
        if self.op in ("min", "max"):
            limits = (-math.inf, math.inf) if dtype.is_float else dtype.limits
            return build.const(limits[self.op == "min"], dtype)
        value = dtype.wrap(-1) if self.op in ("&", "and") else int(self.op == "*")
        return build.const(value, dtype)

    def combine(self, cells: Sequence[Load], values: Sequence[Expr]) -> Body:
        """Statements that combine partial results into accumulators."""
        if self.op is not None:
            (cell,), (value,) = cells, values
            return (Store(cell.buffer, cell.indices, Binary(self.op, cell, value)),)
        targets = {own.buffer: cell for own, cell in zip(self.cells, cells, strict=True)}
        terms = [*zip(self.terms, values, strict=True)]
        return fresh_copy(Retarget(targets, terms).body(self.body))


class Retarget(Rewriter):
    """Redirects all accesses of some buffers to one element each, and replaces some terms."""

    def __init__(
        self, cells: Mapping[Buffer, Load], terms: Sequence[tuple[Expr, Expr]] = ()
    ) -> None:
        super().__init__()
        self.cells, self.terms = cells, terms

    def expr(self, root: Expr) -> Expr:
        def replacement(node: Expr) -> Expr | None:
            cell = self.cells.get(node.buffer) if isinstance(node, Load) else None
            return next((new for old, new in self.terms if structural_equal(node, old)), cell)

        return fold_expr(root, self._combine, replacement)

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Store) and (cell := self.cells.get(stmt.buffer)) is not None:
            return (Store(cell.buffer, cell.indices, self.expr(stmt.value)),)
        return (self.parts(stmt),)


def reduction_of(stmt: Stmt, parent: Stmt | None = None) -> Reduction | None:
    """The reduction that a statement is part of. `parent` is the statement directly around it."""
    if isinstance(parent, Block) and stmt in parent.body:
        return _reductions_in(parent).get(stmt)
    return _accumulation(stmt) if isinstance(stmt, Store) else None


@functools.lru_cache(maxsize=256)
def _reductions_in(block: Block) -> dict[Stmt, Reduction]:
    selection = _selection(block)
    found = [selection] if selection and selection.commutes else [*_accumulations(block)]
    found = found or ([selection] if selection else [])
    started = [replace(x, inits=tuple(_init_of(cell, block) for cell in x.cells)) for x in found]
    return {stmt: reduction for reduction in started for stmt in reduction.body}


def _init_of(cell: Load, block: Block) -> Store | None:
    stores = [stmt for stmt in block.init if isinstance(stmt, Store) and stmt.buffer is cell.buffer]
    last = next((s for s in stores[::-1] if structural_equal(s.indices, cell.indices)), None)
    is_constant = last and last.predicate is None and isinstance(last.value, IntImm | FloatImm)
    return last if is_constant else None


def _accumulation(store: Store) -> Reduction | None:
    loads = [n for n in subexprs(store.value) if isinstance(n, Load) and n.buffer is store.buffer]
    if len(loads) != 1 or store.predicate is not None:
        return None
    old = loads[0]
    if not structural_equal(old.indices, store.indices):
        return None
    chain = _chain(store.value, old)
    if chain is None:
        return None
    ops: set[Operator] = set()
    for node, slot in chain:
        if isinstance(node, Cast) and _keeps(node, old):
            continue
        if isinstance(node, Binary | Call) and (node.op, slot) in (("-", 0), ("fma", 2)):
            ops.add("+")
        elif isinstance(node, Binary) and node.op in _COMMUTATIVE:
            ops.add(node.op)
        else:
            return None
    # Truncation to a narrower integer is not monotonic, so min and max allow no casts.
    has_casts = any(isinstance(node, Cast) for node, _ in chain)
    if len(ops) != 1 or (has_casts and old.dtype.is_integer and ops & {"min", "max"}):
        return None
    root, op = store.value, ops.pop()
    is_simple = isinstance(root, Binary) and root.op == op and old in root.children
    terms = tuple(child for child in root.children if is_simple and child is not old)
    return Reduction((store,), (old,), frozenset({old}), op, terms)


def _accumulations(block: Block) -> Iterator[Reduction]:
    """A block's accumulations, including a let followed by its store, as in tuple reductions."""
    lets = {stmt.var: stmt for stmt in block.body if isinstance(stmt, Bind)}
    inner = list(substmts(block.body)) if lets else []
    mentions = Counter(var for stmt in inner for root in own_exprs(stmt) for var in variables(root))
    stored = Counter(stmt.buffer.data for stmt in inner if isinstance(stmt, Store))
    for store in (stmt for stmt in block.body if isinstance(stmt, Store)):
        if not isinstance(store.value, Var) or store.value not in lets:
            yield from filter(None, [_accumulation(store)])
        elif mentions[store.value] == stored[store.buffer.data] == 1:
            let, is_fixed = lets[store.value], all(index.is_index for index in store.indices)
            if is_fixed and (found := _accumulation(replace(store, value=let.value))):
                yield replace(found, body=(let, store))


def _keeps(cast: Cast, old: Load) -> bool:
    """Whether a cast of the running value keeps its kind of type and does not narrow it."""
    same_kind = cast.dtype.is_float if old.dtype.is_float else cast.dtype.is_integer
    wide_enough = cast.dtype is old.dtype or cast.dtype.bits > old.dtype.bits
    return same_kind and wide_enough and old.dtype.kind != "bool"


def _chain(root: Expr, leaf: Expr) -> list[tuple[Expr, int]] | None:
    """The ancestors of `leaf`, each with its operand position; None if the path is not unique."""
    parents: dict[int, list[tuple[Expr, int]]] = {}
    for node in subexprs(root):
        for slot, child in enumerate(node.children):
            parents.setdefault(id(child), []).append((node, slot))
    chain = []
    while leaf is not root:
        if len(parents[id(leaf)]) > 1:
            return None
        chain.append(parents[id(leaf)][0])
        leaf = chain[-1][0]
    return chain


def _selection(block: Block) -> Reduction | None:
    """Recognise a selection. It compares only corresponding values, so testing every ordering of
    three values is a proof. The proof assumes a total order, so it does not hold for NaN."""
    stores = [stmt for stmt in block.body if isinstance(stmt, Store)]
    is_flat = all(isinstance(stmt, Store | Bind) for stmt in block.body)
    is_distinct = len({s.buffer.data for s in stores}) == len(stores)
    if not (is_flat and is_distinct and 0 < len(stores) <= 3):
        return None
    lets = {stmt.var: stmt.value for stmt in block.body if isinstance(stmt, Bind)}
    cells = [Load(store.buffer, stores[0].indices) for store in stores]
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
    combine = _combiner(block, cells, terms)
    points = list(itertools.product(range(3), repeat=len(stores)))
    try:
        table = {(a, b): combine(a, b) for a in points for b in points}
    except _NotAChoice:
        return None
    commutes = all(table[a, b] == table[b, a] for a, b in table)
    can_restart = all(table[table[a, b], a] == table[a, b] for a, b in table)
    associates = all(
        table[table[a, b], c] == table[a, table[b, c]] for a, b in table for c in points
    )
    if not associates or not (commutes or can_restart):
        return None
    loads = (node for node in body_exprs(block.body) if isinstance(node, Load))
    running = frozenset(load for load in loads if load.buffer.data in outputs)
    return Reduction(block.body, tuple(cells), running, None, tuple(terms), (), commutes)


class _NotAChoice(Exception):
    pass


_Point = tuple[int, ...]
_Value = tuple[
    int | None, int
]  # the store that the value belongs to (None for a boolean), and its rank
_ON_RANKS: dict[str, Callable[[int, int], int]] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne, "and": min, "or": max, "min": min, "max": max},
}


def _combiner(
    block: Block, cells: Sequence[Load], terms: Sequence[Expr]
) -> Callable[[_Point, _Point], _Point]:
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
        if isinstance(node, Select) and operands[1][0] == operands[2][0]:
            return operands[1] if operands[0][1] else operands[2]
        if isinstance(node, Binary) and node.op in _ON_RANKS and operands[0][0] == operands[1][0]:
            kind = operands[0][0] if node.op in ("min", "max") else None
            return kind, _ON_RANKS[node.op](operands[0][1], operands[1][1])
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
