"""Making exact index arithmetic explicit, as int64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeGuard

from tensorir.ir import INT64, Binary, Cast, Expr, PrimFunc, Ramp, Var, build
from tensorir.ir.rewrite import IndexRewriter, map_expr
from tensorir.ir.traverse import fold_expr, variables


class Widener(IndexRewriter):
    """Widens index positions, and replaces the variables in `values` with their int64 values."""

    def __init__(self, func: PrimFunc) -> None:
        super().__init__()
        layouts = variables(*(part for buffer in func.buffers for part in buffer.layout))
        self.given = {*layouts, *func.params}
        self.values: dict[Var, Expr] = {}

    def data_index(self, index: Expr) -> Expr:
        if isinstance(index, Ramp):
            return index.with_children([*map(self.data_index, index.children)])
        return build.cast(INT64.with_lanes(index.dtype.lanes), super().data_index(index))

    def exact(self, index: Expr) -> Expr:
        return fold_expr(index, self._wide)

    def _wide(self, node: Expr, operands: Sequence[Expr]) -> Expr:
        if isinstance(node, Binary):
            return build.binary(node.op, operands[0], operands[1])
        if isinstance(node, Cast):
            return operands[0]
        return self.values[node] if node in self.values else build.cast(INT64, node)

    def wrapping(self, index: Expr) -> Expr:
        def narrow(node: Expr) -> Expr:
            return build.cast(node.dtype, self.values[node]) if node in self.values else node

        return map_expr(index, narrow)

    def is_undefined(self, part: Expr) -> TypeGuard[Var]:
        """Whether a part of a view's layout is a variable that the view defines."""
        return isinstance(part, Var) and part not in self.given and part not in self.values
