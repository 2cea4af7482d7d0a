"""Split a vector store whose width is not a power of two into widths that LLVM handles well.

LLVM scalarizes a vector such as 24 floats whenever it is live across the iterations of a
loop. Split into 16 + 8, it stays in vector registers.
"""

from collections.abc import Sequence

from tensorir import ir
from tensorir.ir import Expr, Store, calls
from tensorir.ir.traverse import fold_expr, own_exprs, subexprs


def slices(store: Store, vector_bits: int) -> list[Store]:
    """Equivalent narrower stores. The caller must evaluate all of them before it writes any."""
    lanes = store.value.dtype.lanes
    native = vector_bits // max(store.value.dtype.bits, 32)
    if lanes <= native or lanes.bit_count() == 1 or store.buffer.dtype.lanes > 1:
        return [store]
    if any(isinstance(x, ir.Call) and x.op in calls.EFFECTFUL for x in subexprs(*own_exprs(store))):
        return [store]
    pieces, start = [], 0
    while left := lanes - start:
        window = range(start, start + (left if left <= native else 1 << left.bit_length() - 1))
        indices = tuple(_slice(index, window) for index in store.indices)
        predicate = None if store.predicate is None else _slice(store.predicate, window)
        pieces.append(Store(store.buffer, indices, _slice(store.value, window), predicate))
        start = window.stop
    return pieces


def _slice(expr: Expr, window: range) -> Expr:
    lanes = len(window)

    def shortcut(node: Expr) -> Expr | None:
        if node.dtype.lanes == 1:
            return node
        if isinstance(node, ir.Broadcast):
            return node.value if lanes == 1 else ir.Broadcast(node.value, lanes)
        if isinstance(node, ir.Ramp) and node.dtype.is_integer:
            dtype = node.base.dtype
            steps = ir.IntImm(dtype.wrap(window.start), dtype)
            distance = ir.Binary("*", ir.build.cast(dtype, node.stride), steps)
            base = ir.Binary("+", node.base, distance)
            return base if lanes == 1 else ir.Ramp(base, node.stride, lanes)
        return None if _is_lanewise(node) else ir.Shuffle((node,), tuple(window))

    def combine(node: Expr, operands: Sequence[Expr]) -> Expr:
        if isinstance(node, ir.Call):
            return ir.Call(node.op, tuple(operands), node.dtype.with_lanes(lanes))
        return node.with_children(operands)

    return fold_expr(expr, combine, shortcut)


def _is_lanewise(node: Expr) -> bool:
    if isinstance(node, ir.Call):
        return node.op in calls.LANEWISE
    if isinstance(node, ir.Load):
        return node.buffer.dtype.lanes == 1
    return isinstance(node, ir.Binary | ir.Cast | ir.Not | ir.Select)
