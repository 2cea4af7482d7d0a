"""Combine neighbouring strided vector stores into shuffles and contiguous stores.

A strided store is delayed until its neighbours have been computed. Until then, a load of the same
elements takes the stored value, and any other access that may overlap it makes it happen first.
`columns.py` has the terms.
"""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass, replace

from tensorir.analysis.effects import Context
from tensorir.analysis.sites import Site
from tensorir.arith import Poly
from tensorir.ir import Address, Body, Buffer, Expr, Load, PrimFunc, Shuffle, Stmt, Store
from tensorir.ir.traverse import own_exprs, subexprs
from tensorir.lowering.cpu.columns import (
    Decided,
    Given,
    Matrix,
    column_of,
    map_straight_lines,
    named,
    transposed,
)

_MOST_INTERLEAVED = 4  # vectors that one shuffle combines


def interleave_stores(func: PrimFunc, context: Context) -> PrimFunc:
    return map_straight_lines(func, context, Store, _interleaved)


def _interleaved(line: Body, site: Site) -> Body:
    columns = [
        column_of(stmt) if isinstance(stmt, Store) and stmt.predicate is None else None
        for stmt in line
    ]
    present = {column for column in columns if column is not None}
    neighbours = Counter(m for m, column in present if (m, column + m.group) in present)
    wanted = {m for m, n in neighbours.items() if m.side_for(n + 1) or 0 < _dense_count(m) <= n + 1}
    if not wanted:
        return line
    stores = _DelayedStores(site)
    for stmt, column in zip(Decided(site.facts).body(line), columns, strict=True):
        stores.add(stmt, column if column is not None and column[0] in wanted else None)
    stores.flush(None)
    return tuple(stores.result)


def _dense_count(matrix: Matrix) -> int:
    """How many columns fill the gaps between the rows, or 0 if that takes too many."""
    count, rest = divmod(matrix.pitch or 0, matrix.group)
    return count if rest == 0 and 1 < count <= _MOST_INTERLEAVED else 0


@dataclass
class _Column:
    store: Store  # whose value is a variable
    is_written: bool = False


class _DelayedStores:
    """`columns` has the latest stores to each matrix. No two of them overlap."""

    def __init__(self, site: Site) -> None:
        self.facts, self.may_alias = site.facts, site.scope.memory.may_alias
        self.result: list[Stmt] = []
        self.columns: dict[Matrix, dict[int, _Column]] = {}
        self.apart: dict[tuple[Matrix, int], bool] = {}

    def add(self, stmt: Stmt, position: tuple[Matrix, int] | None) -> None:
        values: dict[Load, Expr] = {}
        for node in subexprs(*own_exprs(stmt)):
            if isinstance(node, Address):
                self.flush(None)
            elif isinstance(node, Load) and (value := self.read(node)) is not None:
                values[node] = value
        stmt = Given(values).parts(stmt)
        if not isinstance(stmt, Store):
            self.result.append(stmt)
        elif position is None or not self.is_apart(position[0], 0):
            self.flush(stmt.buffer)
            self.result.append(stmt)
        else:
            matrix, column = position
            store = replace(stmt, value=named(stmt.value, self.result, "column"))
            self.flush(stmt.buffer, matrix if self.is_clear(matrix, column) else None)
            self.columns.setdefault(matrix, {})[column] = _Column(store)
            self.write_if_whole(matrix, column)

    def read(self, load: Load) -> Expr | None:
        """The value of a load, if it is known. Otherwise, make the stores that it may see."""
        if not any(self.may_alias(load.buffer, matrix.buffer) for matrix in self.columns):
            return None
        if load.predicate is not None or (found := column_of(load)) is None:
            self.flush(load.buffer)
            return None
        matrix, column = found
        if (known := self.columns.get(matrix, {}).get(column)) is not None:
            return known.store.value
        self.flush(load.buffer, matrix if self.is_clear(matrix, column) else None)
        return None

    def is_clear(self, matrix: Matrix, column: int) -> bool:
        """Whether a column overlaps none of those that are kept for its matrix."""
        distances = (abs(column - other) for other in self.columns.get(matrix, ()))
        return all(d >= matrix.group and self.is_apart(matrix, d) for d in distances)

    def is_apart(self, matrix: Matrix, distance: int) -> bool:
        """Whether different rows of two columns at that distance never overlap."""
        if (matrix, distance) not in self.apart:
            rows, group = matrix.rows, matrix.group
            gaps = {b - a for a, b in itertools.pairwise(rows)}
            if len(gaps) == 1 and (pitch := matrix.pitch) is not None:
                reach = (abs(pitch) * count for count in range(1, len(rows)))
                answer = all(abs(gap - distance) >= group for gap in reach)
            else:
                least = Poly.of(distance + group)
                answer = all(self.facts.at_most(least, gap) for gap in gaps)
            self.apart[matrix, distance] = answer
        return self.apart[matrix, distance]

    def run_at(self, matrix: Matrix, column: int, is_new: bool) -> range:
        """The adjacent columns around one, which with `is_new` are all still delayed."""
        kept, step = self.columns[matrix], matrix.group

        def end(direction: int) -> int:
            places = itertools.count(column, direction)
            return next(x for x in places if x not in kept or (is_new and kept[x].is_written))

        return range(end(-step) + step, end(step), step)

    def write_if_whole(self, matrix: Matrix, column: int) -> None:
        run, dense = self.run_at(matrix, column, is_new=True), _dense_count(matrix)
        if dense and len(run) >= dense:
            self.write_dense(matrix, run[:dense])
        elif not dense and len(run) >= matrix.side:
            self.write_square(matrix, run[: matrix.side])

    def flush(self, buffer: Buffer | None, spared: Matrix | None = None) -> None:
        """Make and forget the delayed stores that may alias `buffer`, or all of them."""
        for matrix, kept in list(self.columns.items()):
            if matrix == spared or not (buffer is None or self.may_alias(buffer, matrix.buffer)):
                continue
            for column in sorted(kept):
                if kept[column].is_written:
                    continue
                run = self.run_at(matrix, column, is_new=False)
                if side := matrix.side_for(len(run)):
                    first = min(run.index(column), len(run) - side)
                    self.write_square(matrix, run[first : first + side])
                else:
                    self.result.append(kept[column].store)
            del self.columns[matrix]

    def take(self, matrix: Matrix, run: range) -> tuple[Expr, ...]:
        """The values of some columns, which the caller writes."""
        for column in run:
            self.columns[matrix][column].is_written = True
        return tuple(self.columns[matrix][column].store.value for column in run)

    def write_dense(self, matrix: Matrix, run: range) -> None:
        values, group = self.take(matrix, run), matrix.group
        lanes = len(matrix.rows) * group
        order = tuple(
            column * lanes + start + element
            for start in range(0, lanes, group)
            for column in range(len(run))
            for element in range(group)
        )
        span = matrix.span(matrix.rows[0], run.start, len(run) * len(matrix.rows))
        whole = named(Shuffle(values, order), self.result, "rows")
        self.result.append(Store(matrix.buffer, (span,), whole))

    def write_square(self, matrix: Matrix, run: range) -> None:
        values, side = self.take(matrix, run), len(run)
        lanes, width = len(matrix.rows) * matrix.group, side * matrix.group
        if lanes % width:
            padded = tuple(min(lane, lanes - 1) for lane in range(lanes + -lanes % width))
            values = tuple(named(Shuffle((value,), padded), self.result) for value in values)
        vectors = transposed(values, matrix.group, self.result)
        for position, row in enumerate(matrix.rows):
            first = position // side * width
            part = Shuffle((vectors[position % side],), tuple(range(first, first + width)))
            self.result.append(Store(matrix.buffer, (matrix.span(row, run.start, side),), part))
