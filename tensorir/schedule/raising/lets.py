"""Substitute the lets of plain loops where that is cheap, since they tie statements together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tensorir import arith
from tensorir.analysis.accesses import collect
from tensorir.analysis.accumulations import fusable, with_rounded_products
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import Site, walk
from tensorir.ir import (
    COMPARISONS,
    Binary,
    Bind,
    Body,
    Call,
    Cast,
    Expr,
    Load,
    Select,
    Stmt,
    Store,
    Var,
    calls,
)
from tensorir.ir.rewrite import as_data, is_index_comparison
from tensorir.ir.traverse import (
    own_exprs,
    subexprs,
    substmts,
)
from tensorir.schedule.program import Program
from tensorir.schedule.raising.nests import (
    has_loops,
    is_in_plain_nest,
    is_opaque,
    is_plain,
    live_range,
)

_LARGEST_LET = 64  # nodes


def substitute_lets(program: Program) -> Program:
    return program.with_func(_Lets(program).function(program.func, program.context))


class _Lets(SiteRewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.values: dict[Expr, Expr] = {}
        self.movable: set[Var] = set()
        for stmt, site in walk(program.func.body, Site.of(program.func, context=program.context)):
            for slot, body in enumerate(stmt.bodies if is_in_plain_nest(site, stmt) else ()):
                self.movable.update(_worth_substituting(body, site.inside(stmt, slot)))

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, Bind) and is_in_plain_nest(self.site, stmt):
            value = self.expr(stmt.value)
            if self._is_exact(value):
                self.values[stmt.var] = value
                return ()
            if stmt.var in self.movable and value.tree_size <= _LARGEST_LET:
                self.values[stmt.var] = as_data(value)
                return ()
        (new,) = super().stmt(stmt)
        if isinstance(stmt, Store) and isinstance(new, Store) and new is not stmt:
            new = with_rounded_products(new, fusable(stmt))
        return (new,)

    def _is_exact(self, value: Expr) -> bool:
        """Whether it is index arithmetic that cannot wrap, and so is the same as data."""
        return value.is_index and not arith.data_poly(value, self.site.facts).is_data

    def node(self, node: Expr) -> Expr:
        if isinstance(node, Binary) and node.op in COMPARISONS and isinstance(node.a, Cast):
            a = node.a.value
            if a.dtype is node.a.dtype and self._is_exact(a) and self._is_exact(node.b):
                return node.with_children((a, node.b))
        if isinstance(node, Select) and all(map(self._is_exact, node.children[1:])):
            return self._as_extreme(node)
        return self.values.get(node, node) if isinstance(node, Var) else node

    def _as_extreme(self, select: Select) -> Expr:
        """`max(x - 1, 0)` for `x - 1 if x > 0 else 0`: index arithmetic, which can be analysed."""
        condition, yes, no = select.children
        if not is_index_comparison(condition) or len(self.site.path) < 2:
            return select
        if not is_plain(self.site.path[1]):
            return select
        lead = self.site.poly(yes) - self.site.poly(no)
        holds, fails = (self.site.given(condition, side).facts for side in (True, False))
        for sign in 1, -1:
            if holds.nonnegative(lead * sign) and fails.nonnegative(lead * -sign):
                return Binary("max" if sign > 0 else "min", yes, no)
        return select

    def data_index(self, index: Expr) -> Expr:
        return index if self._is_exact(index) else as_data(index)


def _worth_substituting(body: Body, start: Site) -> Iterator[Var]:
    """The lets that are cheap or used once, and whose value is the same wherever they are used."""
    lets = [(n, stmt) for n, stmt in enumerate(body) if isinstance(stmt, Bind)]
    accesses = collect(body, start) if lets else []
    depth, reads = len(start.time), dict[Expr, set[object]]()
    for position, let in lets:
        nodes, span = list(subexprs(let.value)), live_range(body, position)
        users = body[position + 1 : span.stop]
        if calls.has_effects(let.value) or any(is_opaque(node) for node in nodes):
            continue
        # A let that it uses may be substituted too, and its loads then move as far as this one's.
        read = {a.memory for a in accesses if a.stmt is let}.union(
            *(reads.get(x, ()) for x in nodes)
        )
        last = span.stop - isinstance(body[span.stop - 1], Store)
        written = (
            a for a in accesses if a.is_write and a.site.time[depth] in range(position, last)
        )
        if any(access.memory in read for access in written):
            continue
        roots = (root for stmt in substmts(users) for root in own_exprs(stmt))
        uses = Counter(
            x for root in roots for n in (None, *subexprs(root)) for x in _below(n, root)
        )
        is_cheap = not any(isinstance(x, Call) or getattr(x, "op", "") == "/" for x in nodes)
        is_load = isinstance(let.value, Load)
        if is_cheap if has_loops(users) else is_load or uses[let.var] <= 1:
            reads[let.var] = read
            yield let.var


def _below(node: Expr | None, root: Expr) -> Sequence[Expr]:
    return (root,) if node is None else node.children
