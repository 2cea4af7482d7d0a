"""Strided vector accesses as the columns of a matrix, for the passes that transpose them.

A strided access is a *column*: it takes one element, or a few adjacent ones, from each of several
rows. Adjacent columns in straight-line code, as unrolling leaves them, form squares whose rows are
contiguous. Most CPUs can transpose such a square within 128 bits of a vector.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensorir import arith
from tensorir.analysis.effects import Context
from tensorir.analysis.sites import Site
from tensorir.arith import Facts, Poly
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
    calls,
)
from tensorir.ir.dtype import MAX_LANES
from tensorir.ir.rewrite import Rewriter, updated
from tensorir.ir.traverse import body_exprs, own_exprs, subexprs, substmts
from tensorir.lowering.cpu.lanes import Pattern, pattern_of

_SQUARE_BYTES = 16  # in one row
_MOST_ROWS = 64
_MOST_LANES = MAX_LANES // 4  # so that four interleaved columns fit in one vector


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
    if not pattern.base.is_index or not arith.is_expressible(base) or len(offsets) > _MOST_LANES:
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


class Given(Rewriter):
    """Replaces loads with their values."""

    def __init__(self, values: dict[Load, Expr]) -> None:
        super().__init__()
        self.values = values

    def node(self, node: Expr) -> Expr:
        return self.values.get(node, node) if isinstance(node, Load) else node
