"""Combine neighbouring strided vector accesses into contiguous ones and shuffles.

A strided access is a *column*: it takes one element, or a few adjacent ones, from each of several
rows. Adjacent columns in straight-line code, as unrolling leaves them, form squares whose rows are
contiguous. Most CPUs can transpose such a square within 128 bits of a vector.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.effects import Context
from tensorir.analysis.sites import Site
from tensorir.arith import Facts, Poly
from tensorir.arith.guards import guard_expr
from tensorir.ir import (
    INT64,
    Binary,
    Bind,
    Body,
    Buffer,
    Expr,
    IntImm,
    Load,
    PrimFunc,
    Ramp,
    Select,
    Shuffle,
    Stmt,
    Store,
    Var,
    build,
    calls,
)
from tensorir.ir.rewrite import Rewriter, is_index_comparison, updated
from tensorir.ir.traverse import body_exprs, own_exprs, subexprs, substmts
from tensorir.lowering.cpu.lanes import Pattern, constant_lanes, pattern_of, zero_unless

_SQUARE_BYTES = 16  # in one row
_MOST_ROWS = 64


class Matrix(NamedTuple):
    """What adjacent columns share. A column at `c` has `group` elements at each `row + c`."""

    buffer: Buffer
    rows: tuple[Poly, ...]
    group: int

    @property
    def side(self) -> int:
        """The number of columns in a whole square."""
        fitting = max(_SQUARE_BYTES // (self.group * self.buffer.dtype.bytes), 2)
        return min(fitting, 1 << (len(self.rows) - 1).bit_length())

    @property
    def pitch(self) -> int | None:
        """The distance between the rows, if it is one constant."""
        first, *others = {(b - a).value for a, b in itertools.pairwise(self.rows)}
        return None if others else first

    def side_for(self, count: int) -> int:
        """The side of the squares for `count` adjacent columns, or 0 if they would not pay."""
        side = min(self.side, 1 << count.bit_length() - 1)
        return side if side >= min(self.side, 4) else 0

    def span(self, row: Poly, column: int, count: int) -> Expr:
        """The index of `count` columns of one row."""
        return Pattern(IntImm(0, INT64), ()).span(row + column, count * self.group)


def column_of(access: Load | Store) -> tuple[Matrix, int] | None:
    """The matrix of a strided access, and the access's position in it."""
    if not is_strided(access) or (pattern := pattern_of(access.indices[0])) is None:
        return None
    base, offsets = arith.index_poly(pattern.base, Facts()), pattern.offsets
    if not pattern.base.is_index or not arith.is_expressible(base):
        return None
    group = next((i for i, offset in enumerate(offsets) if offset != offsets[0] + i), len(offsets))
    if len(offsets) % group or group.bit_count() > 1 or not 1 < len(offsets) // group <= _MOST_ROWS:
        return None
    if any(offset != offsets[i - i % group] + i % group for i, offset in enumerate(offsets)):
        return None
    position = (base + offsets[0]).const
    rows = tuple(base + offset - position for offset in offsets[::group])
    return Matrix(access.buffer, rows, group), position


def is_strided(node: Expr | Stmt) -> bool:
    if not isinstance(node, Load | Store) or node.buffer.dtype.lanes > 1:
        return False
    index = node.indices[0]
    if isinstance(index, Ramp):
        return not isinstance(index.stride, IntImm) or abs(index.stride.value) > 1
    return isinstance(index, Binary) and index.dtype.lanes > 1


def transposed(vectors: Sequence[Expr], group: int, lets: list[Stmt]) -> list[Expr]:
    """Transpose the squares that the vectors form, side by side. Appends bindings to `lets`."""
    side, lanes, result = len(vectors), vectors[0].dtype.lanes, list(vectors)
    # Interleaving the halves of each square log2(side) times transposes it.
    orders = [
        tuple(
            start + (half + column // 2) * group + column % 2 * lanes + element
            for start in range(0, lanes, side * group)
            for column in range(side)
            for element in range(group)
        )
        for half in (0, side // 2)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(result[: side // 2], result[side // 2 :], strict=True)
        result = [named(Shuffle(pair, order), lets) for pair in pairs for order in orders]
    return result


def named(value: Expr, lets: list[Stmt], name: str = "square") -> Var:
    lets.append(Bind(var := Var(name, value.dtype, is_data=True), value))
    return var


def map_straight_lines(
    func: PrimFunc,
    context: Context,
    kind: type[Load | Store],
    visit: Callable[[Body, Site], Body],
) -> PrimFunc:
    """Rewrite each run of stores and lets that has several strided accesses of one kind."""

    def count(body: Body) -> int:
        nodes = body_exprs(body) if kind is Load else substmts(body)
        return sum(map(is_strided, nodes))

    def is_plain(placed: tuple[Stmt, Site]) -> bool:
        return isinstance(placed[0], Store | Bind) and not calls.has_effects(*own_exprs(placed[0]))

    def rewritten(body: Body, start: Site) -> Body:
        if count(body) < 2:
            return body
        result: list[Stmt] = []
        for is_line, group in itertools.groupby(start.statements(body), is_plain):
            placed = list(group)
            if is_line:
                line = tuple(stmt for stmt, _ in placed)
                result += visit(line, placed[0][1]) if count(line) > 1 else line
                continue
            for stmt, site in placed:
                bodies = enumerate(stmt.bodies)
                inner = [rewritten(part, site.inside(stmt, i)) for i, part in bodies]
                result.append(stmt.with_bodies(inner))
        return tuple(result)

    return updated(func, body=rewritten(func.body, Site.of(func, context=context)))


class Decided(Rewriter):
    """Removes the selects that unrolling has decided."""

    def __init__(self, facts: Facts) -> None:
        super().__init__()
        self.facts = facts

    def node(self, node: Expr) -> Expr:
        if not isinstance(node, Select) or node.condition.dtype.lanes > 1:
            return node
        if not all(x.is_index or x.dtype == "bool" for x in subexprs(node.condition)):
            return node
        verdict = arith.decide(arith.read_guard(node.condition, self.facts), self.facts)
        return node if verdict is None else node.true_value if verdict else node.false_value


def transpose_loads(func: PrimFunc, context: Context) -> PrimFunc:
    return map_straight_lines(func, context, Load, _with_squares)


@dataclass(frozen=True)
class _Source:
    """The loads with one source see the same memory, under the same conditions."""

    matrix: Matrix
    guard: tuple[Poly, ...]
    active: tuple[int, ...] | None  # the lanes of a constant mask
    writes: int  # how many earlier stores of the line may have changed the buffer


def _with_squares(line: Body, site: Site) -> Body:
    line = Decided(site.facts).body(line)
    may_alias, written = site.scope.memory.may_alias, dict[Buffer, int]()
    uses: list[dict[Load, tuple[_Source, int]]] = []
    columns: dict[_Source, set[int]] = {}
    for stmt in line:
        uses.append({})
        for load, guard in _certain_loads(stmt, site.facts):
            active = None if load.predicate is None else constant_lanes(load.predicate)
            if (found := column_of(load)) is None or (load.predicate is not None and not active):
                continue
            writes = sum(n for buffer, n in written.items() if may_alias(buffer, load.buffer))
            source = _Source(found[0], guard, tuple(active) if active else None, writes)
            uses[-1][load] = source, found[1]
            columns.setdefault(source, set()).add(found[1])
        if isinstance(stmt, Store):
            written[stmt.buffer] = written.get(stmt.buffer, 0) + 1
    squares = {source: _squares(source, found) for source, found in columns.items()}
    result: list[Stmt] = []
    loaded: dict[tuple[_Source, range], list[Expr]] = {}
    for stmt, used in zip(line, uses, strict=True):
        values = {}
        for load, (source, column) in used.items():
            if (square := squares[source].get(column)) is not None:
                if (source, square) not in loaded:
                    loaded[source, square] = _load_square(source, square, result)
                value = loaded[source, square][square.index(column)]
                values[load] = zero_unless(load.predicate, value)
        result.append(Given(values).parts(stmt) if values else stmt)
    return tuple(result)


def _certain_loads(stmt: Stmt, facts: Facts) -> Iterator[tuple[Load, tuple[Poly, ...]]]:
    """The strided loads of a statement, each with the condition on indices under which it runs.
    A load that appears under several conditions is left out."""
    guards: dict[Load, set[tuple[Poly, ...] | None]] = {}
    pending: list[tuple[Expr, tuple[Poly, ...] | None]] = [(x, ()) for x in own_exprs(stmt)]
    seen = set()
    while pending:
        node, guard = pending.pop()
        if (id(node), guard) in seen:
            continue
        seen.add((id(node), guard))
        if isinstance(node, Load) and is_strided(node):
            guards.setdefault(node, set()).add(guard)
        if isinstance(node, Select) and node.condition.dtype.lanes == 1:
            pending.append((node.condition, guard))
            for arm, holds in (node.true_value, True), (node.false_value, False):
                pending.append((arm, _given(guard, node.condition, holds, facts)))
        elif isinstance(node, Binary) and node.op in ("and", "or"):
            pending += (node.a, guard), (node.b, None)
        else:
            pending += ((child, guard) for child in node.children)
    for load, (guard, *others) in guards.items():
        if guard is not None and not others:
            yield load, guard


def _given(
    outer: tuple[Poly, ...] | None, condition: Expr, holds: bool, facts: Facts
) -> tuple[Poly, ...] | None:
    if outer is None or not all(map(is_index_comparison, build.conjuncts(condition))):
        return None
    guard = arith.read_guard(condition, facts, holds)
    polys = tuple(x for x in guard if isinstance(x, Poly) and arith.is_expressible(x))
    return outer + polys if len(polys) == len(guard) else None


def _squares(source: _Source, columns: set[int]) -> dict[int, range]:
    """The columns of the square to take each column from. The last square may overlap another."""
    matrix, group = source.matrix, source.matrix.group
    chosen: dict[int, range] = {}
    if source.active is not None and not any(_active_rows(source)):
        return chosen
    for first in sorted(column for column in columns if column - group not in columns):
        count = next(n for n in itertools.count() if first + n * group not in columns)
        side, pitch = matrix.side_for(count), matrix.pitch
        if not side or (pitch is not None and abs(pitch) < max(side * group, 4)):
            continue
        for position in range(count):
            start = first + min(position - position % side, count - side) * group
            chosen[first + position * group] = range(start, start + side * group, group)
    return chosen


def _active_rows(source: _Source) -> list[bool]:
    """Which rows a constant mask selects. If it selects part of a row, none counts."""
    rows, group = source.matrix.rows, source.matrix.group
    if source.active is None:
        return [True] * len(rows)
    parts = [set(source.active[i * group : (i + 1) * group]) for i in range(len(rows))]
    is_whole = all(len(part) == 1 for part in parts)
    return [is_whole and part == {1} for part in parts]


def _load_square(source: _Source, square: range, lets: list[Stmt]) -> list[Expr]:
    """The values of adjacent columns. Appends their bindings to `lets`."""
    matrix, side, active = source.matrix, len(square), _active_rows(source)
    spare = matrix.rows[active.index(True)]  # stands in for the rows that must not be read
    rows = [row if is_active else spare for row, is_active in zip(matrix.rows, active, strict=True)]
    rows += [spare] * (-len(rows) % side)
    condition = guard_expr(source.guard) if source.guard else None
    vectors = []
    for first in range(side):
        spans = (matrix.span(row, square.start, side) for row in rows[first::side])
        parts = tuple(Load(matrix.buffer, (span,)) for span in spans)
        joined = Shuffle(parts, tuple(range(len(rows) * matrix.group)))
        vectors.append(named(zero_unless(condition, joined), lets))
    columns = transposed(vectors, matrix.group, lets)
    if len(rows) == len(matrix.rows):
        return columns
    lanes = tuple(range(len(matrix.rows) * matrix.group))
    return [Shuffle((column,), lanes) for column in columns]


class Given(Rewriter):
    """Replaces loads with their values."""

    def __init__(self, values: dict[Load, Expr]) -> None:
        super().__init__()
        self.values = values

    def node(self, node: Expr) -> Expr:
        return self.values.get(node, node) if isinstance(node, Load) else node
