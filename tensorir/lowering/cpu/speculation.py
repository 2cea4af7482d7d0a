"""Load both operands of a select on data beforehand, where that is safe, to avoid a branch.

A dynamic program chooses between neighbouring cells, and no branch predictor can follow that.
Vectorized loops use masks instead.
"""

from __future__ import annotations

from tensorir.analysis.rewriter import SiteRewriter
from tensorir.analysis.sites import holds
from tensorir.ir import Bind, Body, Call, Expr, For, Let, Load, PrimFunc, Select, Stmt, Store, calls
from tensorir.ir.rewrite import map_expr
from tensorir.ir.traverse import body_exprs, subexprs
from tensorir.lowering.common.open_blocks import as_let, under_lets

_MOST_LOADS, _MOST_NODES = 6, 120


def speculate_loads(func: PrimFunc) -> PrimFunc:
    return _Speculator().function(func) if any(map(_is_candidate, body_exprs(func.body))) else func


def _is_candidate(node: Expr) -> bool:
    """Whether it chooses between two cheap values by a condition on loaded data."""
    if not isinstance(node, Select) or node.dtype.lanes > 1 or node.tree_size > _MOST_NODES:
        return False
    arms = list(subexprs(node.true_value, node.false_value))
    is_cheap = not any(isinstance(x, Call | Let) or getattr(x, "op", "") == "/" for x in arms)
    is_on_data = any(isinstance(x, Load) for x in subexprs(node.condition))
    count = sum(isinstance(x, Load) for x in arms)
    return is_cheap and is_on_data and 0 < count <= _MOST_LOADS and not calls.has_effects(node)


class _Speculator(SiteRewriter):
    def stmt(self, stmt: Stmt) -> Body:
        is_vector = isinstance(stmt, For) and stmt.kind == "vectorized"
        return (
            super().stmt(stmt)
            if not is_vector and (stmt.bodies or isinstance(stmt, Store | Bind))
            else (stmt,)
        )

    def node(self, node: Expr) -> Expr:
        if not _is_candidate(node):
            return node
        condition, *arms = node.children
        loads, lets = [x for x in subexprs(*arms) if isinstance(x, Load)], list[Bind]()
        if not all(map(self._is_safe, loads)):
            return node

        def loaded(part: Expr) -> Expr:
            return as_let(part, part.buffer.name, lets) if isinstance(part, Load) else part

        chosen = node.with_children([condition, *(map_expr(arm, loaded) for arm in arms)])
        return under_lets(lets, chosen)

    def _is_safe(self, load: Load) -> bool:
        """Whether it is an element of a parameter. A temporary may be shrunk to what is read."""
        site, buffer = self.site, load.buffer
        if buffer not in site.scope.memory.func.buffers or load.predicate is not None:
            return False
        if not all(index.is_index for index in load.indices):
            return False
        axes = zip(site.polys(load.indices), site.polys(buffer.shape), strict=True)
        return holds(tuple(x for index, size in axes for x in (index, size - index - 1)), site)
