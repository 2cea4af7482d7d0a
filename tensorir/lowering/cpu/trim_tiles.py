"""Turn the conditions that `split_tails` leaves into loop bounds.

A partial tile of a static tail becomes fewer unrolled iterations and narrower vectors. A loop whose
last iterations are the partial tiles is peeled, so that its main part has no branch.
"""

from __future__ import annotations

from dataclasses import replace

from tensorir import arith
from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import leaves
from tensorir.arith import Facts, Poly
from tensorir.ir import INT64, Body, Expr, For, If, IntImm, PrimFunc, Stmt, Var, build
from tensorir.ir.integers import evaluate
from tensorir.ir.rewrite import fresh_copy, is_index_comparison
from tensorir.ir.traverse import substmts, variables
from tensorir.lowering.common.unroll import require_small
from tensorir.lowering.cpu.tails import TILE_KINDS


def trim_tiles(func: PrimFunc) -> PrimFunc:
    return _Trimmer().function(func)


class _Trimmer(SiteRewriter):
    def stmt(self, stmt: Stmt) -> Body:
        if not stmt.bodies:
            return (stmt,)
        loop = stmt.with_bodies([self.nested(stmt, slot) for slot in range(len(stmt.bodies))])
        if not isinstance(loop, For) or len(loop.body) != 1:
            return (loop,)
        branch = loop.body[0]
        if not isinstance(branch, If) or any(map(leaves, loop.body)):
            return (loop,)
        if loop.kind in TILE_KINDS and not branch.else_case:
            return _trimmed(loop, branch)
        inner = (x for x in substmts(loop.body) if isinstance(x, For))
        if loop.kind == "serial" and any(x.kind == "vectorized" for x in inner):
            return _peeled(loop, branch, self.site.facts)
        return (loop,)


def _linear(condition: Expr, var: Var, facts: Facts) -> tuple[int, Poly] | None:
    """`(weight, rest)` if the condition is `weight * var + rest >= 0`."""
    guard = arith.read_guard(condition, facts) if is_index_comparison(condition) else ()
    if len(guard) != 1 or not isinstance(guard[0], Poly) or not arith.is_expressible(guard[0]):
        return None
    weight, rest = guard[0].factor(var)
    return (weight.const, rest) if weight.value and var not in rest.variables else None


def _trimmed(loop: For, branch: If) -> Body:
    if not isinstance(loop.min, IntImm) or not isinstance(loop.extent, IntImm):
        return (loop,)
    require_small((loop,))
    start, stop = loop.min.value, loop.min.value + loop.extent.value
    others: list[Expr] = []
    for part in build.conjuncts(branch.condition):
        # A condition after one with loads must stay there, since those loads may fail a check.
        is_free = all(map(is_index_comparison, (*others, part)))
        if is_free and variables(part) == [loop.loop_var]:
            values = [x for x in range(start, stop) if evaluate(part, {loop.loop_var: x})]
            start, stop = (values[0], values[-1] + 1) if values else (0, 0)
            if len(values) == stop - start:
                continue
        others.append(part)
    if stop - start == loop.extent.value and len(others) == len(build.conjuncts(branch.condition)):
        return (loop,)
    body = (If(build.all_of(others), branch.then_case),) if others else branch.then_case
    if stop - start <= 1:
        return fresh_copy(body, {loop.loop_var: IntImm(start, INT64)}) if stop > start else ()
    return (replace(loop, min=IntImm(start, INT64), extent=IntImm(stop - start, INT64), body=body),)


def _peeled(loop: For, branch: If, facts: Facts) -> Body:
    line = _linear(branch.condition, loop.loop_var, facts)
    if line is None or line[0] > 0 or not (loop.min.is_index and loop.extent.is_index):
        return (loop,)
    start = arith.index_poly(loop.min, facts)
    stop = start + arith.index_poly(loop.extent, facts)
    middle = arith.floordiv(line[1], Poly.of(-line[0]), facts) + 1
    middle = arith.maximum(arith.minimum(middle, stop, facts), start, facts)
    if not all(map(arith.is_expressible, (start, stop))):
        return (loop,)

    def part(low: Poly, high: Poly, body: Body) -> Body:
        first, extent = arith.to_expr(low, INT64), arith.to_expr(high - low, INT64)
        return (replace(loop, min=first, extent=extent, body=body),) if body else ()

    return *part(start, middle, branch.then_case), *fresh_copy(part(middle, stop, branch.else_case))
