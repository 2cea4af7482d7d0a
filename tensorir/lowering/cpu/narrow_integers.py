"""Compute vectors of widened pixels in the narrowest type that provably holds every value.

`(int(A[i]) + int(B[i])) // 2` of bytes is int64 arithmetic that needs 16 bits, and a quarter of the
registers. LLVM narrows it only in the loops that it vectorizes itself.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from tensorir.ir import (
    INT32,
    Binary,
    Bind,
    Body,
    Broadcast,
    Cast,
    DType,
    Expr,
    IntImm,
    PrimFunc,
    Select,
    Stmt,
)
from tensorir.ir.rewrite import Rewriter, rebuilt, updated
from tensorir.ir.traverse import body_exprs, fold_expr

Interval = tuple[int, int]

_TYPES = DType("int16"), INT32
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "min": min, "max": max,
    "//": operator.floordiv, ">>": operator.rshift,
}  # fmt: skip
_MOST_NODES = 2000
_FEWEST_OPERATIONS = 3  # Fewer may be a widening multiplication, which has its own instructions.


def narrow_integers(func: PrimFunc) -> PrimFunc:
    is_needed = any(
        _is_wide(x) and isinstance(x, Cast) and _is_small(x.value) for x in body_exprs(func.body)
    )
    return updated(func, body=_Narrower().body(func.body)) if is_needed else func


def _is_wide(node: Expr) -> bool:
    return node.dtype.lanes > 1 and node.dtype.kind == "int" and node.dtype.bits > 16


def _is_small(node: Expr) -> bool:
    return node.dtype.is_integer and node.dtype.bits <= 16


class _Narrower(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.intervals: dict[Expr, Interval] = {}  # of wide vectors, and of the lets that name them

    def stmt(self, stmt: Stmt) -> Body:
        new = self.parts(stmt)
        if isinstance(stmt, Bind) and stmt.value in self.intervals:
            self.intervals[stmt.var] = self.intervals[stmt.value]
        return (new,)

    def expr(self, root: Expr) -> Expr:
        fold_expr(root, self._measure)
        return fold_expr(root, rebuilt, self._narrowed)

    def _measure(self, node: Expr, _: Sequence[None]) -> None:
        if _is_wide(node) and (found := self._interval(node)) and all(map(node.dtype.holds, found)):
            self.intervals[node] = found

    def _interval(self, node: Expr) -> Interval | None:
        if isinstance(node, Cast):
            return (
                node.value.dtype.limits if _is_small(node.value) else self.intervals.get(node.value)
            )
        if isinstance(node, Broadcast) and isinstance(node.value, IntImm):
            return node.value.value, node.value.value
        a, b = ([self.intervals.get(x) for x in node.children[-2:]] + [None, None])[:2]
        if a is None or b is None:
            return None
        if isinstance(node, Select):
            return min(*a, *b), max(*a, *b)
        if not isinstance(node, Binary) or node.op not in _MONOTONIC:
            return None
        if (node.op == "//" and b[0] < 1) or (node.op == ">>" and not 0 <= b[0] <= b[1] < 16):
            return None
        corners = [_MONOTONIC[node.op](x, y) for x in a for y in b]
        return min(corners), max(corners)

    def _narrowed(self, root: Expr) -> Expr | None:
        """The arithmetic at `root` in a narrower type. Its operands of other kinds are cast."""
        if not isinstance(root, Binary) or root not in self.intervals:
            return None
        if root.tree_size > _MOST_NODES:
            return None
        nodes: list[Expr] = [root]
        for node in nodes:
            nodes += node.children if isinstance(node, Binary) else ()
        ends = [end for node in nodes for end in self.intervals[node]]
        fitting = next((x for x in _TYPES if all(map(x.holds, ends))), root.dtype)
        if fitting.bits >= root.dtype.bits or len(nodes) // 2 < _FEWEST_OPERATIONS:
            return None
        dtype = fitting.with_lanes(root.dtype.lanes)

        def operand(node: Expr) -> Expr | None:
            if isinstance(node, Broadcast) and isinstance(node.value, IntImm):
                return Broadcast(IntImm(node.value.value, fitting), dtype.lanes)
            return (
                None
                if isinstance(node, Binary)
                else Cast(dtype, fold_expr(node, rebuilt, self._narrowed))
            )

        return Cast(root.dtype, fold_expr(root, lambda x, parts: x.with_children(parts), operand))
