"""Canonicalize indices, remove conditions that are always true or false, and hoist the others."""

from __future__ import annotations

from dataclasses import replace

from tensorir import arith
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import leaves
from tensorir.arith import Poly
from tensorir.ir import (
    FALSE,
    INT64,
    TRUE,
    Binary,
    Body,
    Expr,
    For,
    If,
    IntImm,
    PrimFunc,
    Select,
    Stmt,
    build,
    calls,
)
from tensorir.ir.rewrite import is_index_comparison
from tensorir.ir.traverse import variables


def simplify(func: PrimFunc, keep_bounds: bool = False) -> PrimFunc:
    """With `keep_bounds`, no condition becomes a loop's bound."""
    return _Simplifier(keep_bounds).function(func)


class _Simplifier(SiteRewriter):
    def __init__(self, keep_bounds: bool) -> None:
        super().__init__()
        self.keep_bounds = keep_bounds

    def exact(self, index: Expr) -> Expr:
        return arith.simplify(index, self.site.facts)

    def wrapping(self, index: Expr) -> Expr:
        is_exact = index.dtype is INT64 and not arith.data_poly(index, self.site.facts).is_data
        return self.exact(index) if is_exact else index

    def node(self, node: Expr) -> Expr:
        if is_index_comparison(node):
            verdict = arith.decide(arith.read_guard(node, self.site.facts), self.site.facts)
            return node if verdict is None else TRUE if verdict else FALSE
        if isinstance(node, Select) and isinstance(node.condition, IntImm):
            return node.true_value if node.condition else node.false_value
        if isinstance(node, Binary) and node.op in ("and", "or"):
            folded = build.fold(node)
            return node if folded is None else folded
        return node

    def stmt(self, stmt: Stmt) -> Body:
        if isinstance(stmt, If):
            condition = self.expr(stmt.condition)
            if isinstance(condition, IntImm):
                return self.nested(stmt, 0 if condition else 1)
            yes, no = self.nested(stmt, 0), self.nested(stmt, 1)
            return (If(condition, yes, no),) if yes or no or calls.has_effects(condition) else ()
        (new,) = super().stmt(stmt)
        if not isinstance(new, For):
            return (new,)
        if not new.body or (isinstance(new.extent, IntImm) and new.extent.value <= 0):
            return (new,) if calls.has_effects(new.min, new.extent) else ()
        return (new,) if self.keep_bounds and new.thread else self.unguarded(new)

    def unguarded(self, loop: For) -> Body:
        """Hoist a condition on the whole body out of the loop, or fold it into the bounds."""
        branch = loop.body[0]
        if len(loop.body) > 1 or not isinstance(branch, If) or branch.else_case:
            return (loop,)
        is_observable = any(map(leaves, loop.body)) or calls.has_effects(branch.condition)
        if is_observable or not (loop.min.is_index and loop.extent.is_index):
            return (loop,)
        facts = self.site.facts
        start = arith.index_poly(loop.min, facts)
        stop = start + arith.index_poly(loop.extent, facts)
        atom = arith.variable(loop.loop_var).atom
        assert atom is not None
        outside, inside = [], []
        for part in build.conjuncts(branch.condition):
            guard = arith.read_guard(part, facts) if is_index_comparison(part) else (None,)
            polys = (clause for clause in guard if isinstance(clause, Poly))
            bounds = [poly.factor(atom) for poly in polys if arith.is_expressible(poly)]
            is_linear = len(bounds) == len(guard) and all(
                weight.value and loop.loop_var not in rest.variables for weight, rest in bounds
            )
            if is_index_comparison(part) and loop.loop_var not in variables(part):
                outside.append(part)
            elif is_linear and loop.kind in ("serial", "parallel") and not self.keep_bounds:
                for weight, rest in bounds:
                    if weight.const > 0:
                        start = arith.maximum(start, arith.ceildiv(-rest, weight, facts), facts)
                    else:
                        stop = arith.minimum(stop, arith.floordiv(rest, -weight, facts) + 1, facts)
            else:
                inside.append(part)
        if not arith.is_expressible(stop - start):
            return (loop,)
        body = (If(build.all_of(inside), branch.then_case),) if inside else branch.then_case
        low, extent = (arith.to_expr(bound, INT64) for bound in (start, stop - start))
        loop = replace(loop, min=low, extent=extent, body=body)
        return (If(build.all_of(outside), (loop,)),) if outside else (loop,)
