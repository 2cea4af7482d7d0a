"""Combine neighbouring strided vector loads into contiguous ones and shuffles.

The rows of a square are loaded where its first column is used. `columns.py` has the terms.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorir import arith
from tensorir.analysis.effects import Context
from tensorir.analysis.sites import Site
from tensorir.arith import Facts, Poly
from tensorir.arith.guards import guard_expr
from tensorir.ir import (
    FALSE,
    TRUE,
    Binary,
    Bind,
    Body,
    Buffer,
    Call,
    Expr,
    Let,
    Load,
    PrimFunc,
    Ramp,
    Select,
    Shuffle,
    Stmt,
    Store,
    Var,
    build,
)
from tensorir.ir.rewrite import is_index_comparison, rebuilt
from tensorir.ir.traverse import fold_expr, own_exprs, subexprs
from tensorir.lowering.cpu.columns import (
    Decided,
    Given,
    Matrix,
    column_of,
    is_strided,
    map_straight_lines,
    named,
    transposed,
)
from tensorir.lowering.cpu.lanes import constant_lanes, zero_unless


def transpose_loads(func: PrimFunc, context: Context) -> PrimFunc:
    return map_straight_lines(func, context, Load, _with_squares)


@dataclass(frozen=True)
class _Source:
    """The loads with one source see the same memory, under the same conditions."""

    matrix: Matrix
    guard: tuple[Poly, ...]
    mask: Expr | None
    writes: int  # how many earlier stores of the line may have changed the buffer


def _with_squares(line: Body, site: Site) -> Body:
    line = Decided(site.facts).body(line)
    may_alias, written = site.scope.memory.may_alias, dict[Buffer, int]()
    uses: list[dict[Load, tuple[_Source, int]]] = []
    columns: dict[_Source, set[int]] = {}
    masks = _Masks()
    for stmt in line:
        uses.append({})
        for load, guard in _certain_loads(stmt, site.facts):
            if (found := column_of(load)) is None:
                continue
            mask = load.predicate
            if mask is not None and not (
                (mask := masks.shared(mask)) is not None and _selects_rows(mask, found[0])
            ):
                continue
            writes = sum(n for buffer, n in written.items() if may_alias(buffer, load.buffer))
            source = _Source(found[0], guard, mask, writes)
            uses[-1][load] = source, found[1]
            columns.setdefault(source, set()).add(found[1])
        if isinstance(stmt, Store):
            written[stmt.buffer] = written.get(stmt.buffer, 0) + 1
        elif isinstance(stmt, Bind):
            masks.bind(stmt)
    squares = {source: _squares(source, found) for source, found in columns.items()}
    result: list[Stmt] = []
    loaded: dict[tuple[_Source, range], list[Expr]] = {}
    for stmt, used in zip(line, uses, strict=True):
        values = {}
        for load, (source, column) in used.items():
            if (square := squares[source].get(column)) is not None:
                if (source, square) not in loaded:
                    loaded[source, square] = _load_square(source, square, result)
                values[load] = loaded[source, square][square.index(column)]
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
        elif isinstance(node, Let) or (isinstance(node, Binary) and node.op in ("and", "or")):
            pending += (node.children[0], guard), (node.children[1], None)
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
    for first in sorted(column for column in columns if column - group not in columns):
        count = next(n for n in itertools.count() if first + n * group not in columns)
        side, pitch = matrix.side_for(count), matrix.pitch
        if not side or (pitch is not None and abs(pitch) < max(side * group, 4)):
            continue
        for position in range(count):
            start = first + min(position - position % side, count - side) * group
            chosen[first + position * group] = range(start, start + side * group, group)
    return chosen


def _load_square(source: _Source, square: range, lets: list[Stmt]) -> list[Expr]:
    """The values of adjacent columns. Appends their bindings to `lets`."""
    matrix, side = source.matrix, len(square)
    zeros = build.const(0, matrix.buffer.dtype.with_lanes(side * matrix.group))
    rows = []
    for row, is_active in zip(matrix.rows, _active_rows(source, lets), strict=True):
        load = Load(matrix.buffer, (matrix.span(row, square.start, side),))
        rows.append(zeros if is_active is FALSE else zero_unless(is_active, load))
    rows += [zeros] * (-len(rows) % side)
    condition = guard_expr(source.guard) if source.guard else None
    order = tuple(range(len(rows) * matrix.group))
    joined = (Shuffle(tuple(rows[first::side]), order) for first in range(side))
    vectors = [named(zero_unless(condition, vector), lets) for vector in joined]
    columns = transposed(vectors, matrix.group, lets)
    if len(rows) == len(matrix.rows):
        return columns
    return [Shuffle((column,), order[: len(matrix.rows) * matrix.group]) for column in columns]


def _active_rows(source: _Source, lets: list[Stmt]) -> list[Expr]:
    group, count = source.matrix.group, len(source.matrix.rows)
    if source.mask is None:
        return [TRUE] * count
    if (known := constant_lanes(source.mask)) is not None:
        return [TRUE if bit else FALSE for bit in known[::group]]
    mask = named(source.mask, lets, "mask")
    return [Shuffle((mask,), (row * group,)) for row in range(count)]


class _Masks:
    """Gives equal masks one node. Each copy of an unrolled body computes its own."""

    def __init__(self) -> None:
        self.nodes: dict[object, Expr] = {}
        self.lets: dict[Expr, Expr] = {}

    def bind(self, let: Bind) -> None:
        if let.var.dtype.kind == "bool" and (mask := self.shared(let.value)) is not None:
            self.lets[let.var] = mask

    def shared(self, mask: Expr) -> Expr | None:
        """None if its value may change from one statement to the next."""
        if any(isinstance(node, Load | Call | Let) for node in subexprs(mask)):
            return None
        return fold_expr(mask, self._interned, self.lets.get)

    def _interned(self, node: Expr, operands: Sequence[Expr]) -> Expr:
        if not operands:
            return self.nodes.setdefault(node, node)
        detail = node.indices if isinstance(node, Shuffle) else getattr(node, "op", "")
        key = (type(node), node.dtype, detail, *map(id, operands))
        return self.nodes.setdefault(key, rebuilt(node, operands))


def _selects_rows(mask: Expr, matrix: Matrix) -> bool:
    """Whether a mask is the same in all the lanes of each row."""
    group = matrix.group
    if mask.dtype.lanes != len(matrix.rows) * group:
        return False
    for node in subexprs(mask) if group > 1 else ():
        if (known := constant_lanes(node)) is not None:
            if any(value != known[lane - lane % group] for lane, value in enumerate(known)):
                return False
        elif node.dtype.lanes > 1 and isinstance(node, Ramp | Shuffle | Var):
            return False
    return True
