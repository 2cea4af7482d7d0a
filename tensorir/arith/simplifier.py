"""Simplifying the index arithmetic in expressions. Data arithmetic is left as it was written."""

from __future__ import annotations

from tensorir.arith.convert import index_poly, is_expressible, to_expr
from tensorir.arith.facts import Facts
from tensorir.arith.guards import assume, decide, read_guard
from tensorir.ir import FALSE, TRUE, Expr, IntImm, Var, build
from tensorir.ir.rewrite import is_index_comparison


def simplify(index: Expr, facts: Facts | None = None) -> Expr:
    """The canonical form of an expression in an index position."""
    if not index.is_index or type(index) is IntImm:
        return index
    facts = facts or Facts()
    if type(index) is Var and index not in facts.values:
        return index
    poly = index_poly(index, facts)
    if not is_expressible(poly):
        return index
    simpler = to_expr(poly, index.dtype)
    # A constant that outgrew int32 would need a narrowing cast, which wraps.
    return simpler if simpler.is_index and index.dtype.holds(poly.const) else index


def simplify_condition(condition: Expr, facts: Facts) -> Expr:
    """The conjuncts that are not known to hold, with their index arithmetic in canonical form."""
    kept = []
    for part in build.conjuncts(condition):
        guard = read_guard(part, facts)
        verdict = decide(guard, facts)
        if verdict is False:
            return FALSE
        if verdict is None:
            if is_index_comparison(part):
                part = part.with_children([simplify(side, facts) for side in part.children])
            kept.append(part)
            facts = assume(facts, guard)
    return build.all_of(kept) if kept else TRUE
