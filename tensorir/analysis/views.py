"""What a view's declared layout asks of the buffer that it is matched to."""

from __future__ import annotations

from collections.abc import Sequence

from tensorir import arith
from tensorir.analysis.dependences import strides_of
from tensorir.arith import Facts, Poly
from tensorir.ir import Bind, Body, Buffer, DeclBuffer, Var
from tensorir.ir.pointers import escaping_pointers, pointer_targets
from tensorir.ir.traverse import body_exprs, substmts


def exposed_memory(body: Body) -> set[Var]:
    """The `data` of each buffer that a body reaches by pointer, and so needs laid out as stated."""
    targets = [target for node in body_exprs(body) for target, _ in escaping_pointers(node)]
    for stmt in substmts(body):
        if isinstance(stmt, DeclBuffer):
            targets.append(stmt.buffer.data)
        elif isinstance(stmt, Bind):
            targets += [target for target, _ in pointer_targets(stmt.value)]
    return {target if isinstance(target, Var) else target.data for target in targets}


def layout_mismatch(view: Buffer, strides: Sequence[Poly], offset: Poly, facts: Facts) -> str:
    """How a view's stated layout differs from the actual one, or "". A view that states no strides
    states that it is contiguous; a stride that is an unbound variable states nothing."""
    for axis, (wanted, actual) in enumerate(zip(strides_of(view, facts), strides, strict=True)):
        is_unit = arith.index_poly(view.shape[axis], facts) == 1
        is_open = bool(view.strides) and isinstance(view.strides[axis], Var)
        if wanted != actual and not is_unit and not is_open:
            needs = "a stride of" if view.strides else "to be contiguous, with a stride of"
            shown = [
                arith.to_expr(p) if arith.is_expressible(p) else "unknown" for p in (wanted, actual)
            ]
            return f"needs {needs} {shown[0]} on axis {axis}, but it is {shown[1]}"
    if view.offset_factor > 1 and arith.floormod(offset, Poly.of(view.offset_factor), facts) != 0:
        return f"needs to start at a multiple of {view.offset_factor} elements, which it may not"
    return ""
