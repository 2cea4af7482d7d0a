"""Local rules for elementwise operators: identities, constants, and moving views past them."""

from __future__ import annotations

import numpy as np

from tensorir.graph import ops
from tensorir.graph.ir import sizes, views
from tensorir.graph.ir.evaluation import as_array
from tensorir.graph.ir.operators import Cast, Constant, Elementwise, Formula, Source, View
from tensorir.graph.ir.products import Softmax
from tensorir.graph.ir.queries import function_of, is_exact, is_free, is_reshape
from tensorir.graph.ir.values import Value, apply
from tensorir.graph.passes.rewriting import Uses
from tensorir.ir import BOOL

_SMALL = 1 << 12  # elements of a constant that is evaluated at once
_MASK = 1 << 20  # elements of a constant that is searched for being one number throughout


def identities(value: Value, uses: Uses) -> Value | None:
    operands, function = value.operands, function_of(value)
    numbers = [x.scalar for x in operands]
    if isinstance(value.op, Cast) and not value.op.keeps_bits:
        (x,) = operands
        if (
            isinstance(x.op, Cast)
            and not x.op.keeps_bits
            and is_exact(x.operands[0].dtype, x.dtype)
        ):
            is_alike = x.operands[0].dtype.is_float == x.dtype.is_float
            if is_alike or x.operands[0].dtype is BOOL:
                return ops.cast(x.operands[0], value.dtype)
    if function == "where" and (numbers[0] is not None or operands[1] is operands[2]):
        return operands[1 if numbers[0] else 2]
    if function == "invert" and function_of(operands[0]) == "invert":
        return operands[0].operands[0]
    if function in ("bitwise_and", "bitwise_or") and value.dtype is BOOL:
        for own, other in operands, operands[::-1]:
            if own.scalar is not None:
                return other if own.scalar == (function == "bitwise_and") else own
    neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(function)
    if neutral is not None and numbers[1] == neutral:
        return operands[0]
    if function in ("add", "multiply") and numbers[0] == neutral:
        return operands[1]
    return _on_formulas(value)


def _on_formulas(value: Value) -> Value | None:
    """Arithmetic on indices stays a formula, which the planner can reason about."""
    function, terms = function_of(value), list[sizes.Size]()
    for x in value.operands if function in ("add", "subtract") else ():
        if isinstance(x.op, Formula):
            terms.append(sizes.as_size(x.op.value))
        elif x.scalar is not None and abs(x.scalar) <= sizes.MAX_SIZE:
            terms.append(int(x.scalar))
    if len(terms) != 2 or value.dtype != "int64":
        return None
    total = terms[0] + terms[1] if function == "add" else terms[0] - terms[1]
    return ops.formula(value.shape, lambda *at: total)


def fold_small(value: Value, uses: Uses) -> Value | None:
    """Evaluate the constants that other rules can use: small ones, and masks."""
    if not value.is_constant or isinstance(value.op, View) or value.scalar is not None:
        return None
    size, op = sizes.estimate(*value.shape), value.op
    if isinstance(op, Constant):
        return _if_uniform(value, op.array) if size <= _MASK else None
    if size > 1 and is_free(value):
        return (
            _if_uniform(value, as_array(value)) if value.dtype is BOOL and size <= _MASK else None
        )
    is_quantized = isinstance(op, Cast) and value.operands[0].dtype.is_integer and size > 1
    if is_quantized or any(sizes.estimate(*x.shape) > _SMALL for x in (value, *value.operands)):
        return None
    if all(isinstance(x.source.op, Constant) or is_free(x) for x in value.operands):
        array = np.array(as_array(value))
        return _if_uniform(value, array) or ops.constant(array)
    return None


def _if_uniform(value: Value, array: np.ndarray) -> Value | None:
    bits = array.view(f"u{array.itemsize}")
    if (bits.flat[:16] != bits.flat[0]).any() or (bits != bits.flat[0]).any():
        return None
    return ops.broadcast_to(ops.constant(array.flat[0]), value.shape)


def hoist_broadcast(value: Value, uses: Uses) -> Value | None:
    """Compute a function of broadcast operands once, and broadcast its result."""
    if not isinstance(value.op, Elementwise | Cast) or function_of(value) == "copy":
        return None
    if not all(isinstance(x.op, View | Formula) for x in value.operands):
        return None
    polys = (x.op.value if isinstance(x.op, Formula) else x.offset for x in value.operands)
    used = {axis for poly in polys for axis in views.used_axes(poly, value.rank)}
    shape = tuple(size if axis in used else 1 for axis, size in enumerate(value.shape))
    # The smaller result must be empty whenever a source is, or it would read from nothing.
    unsure = (n for x in value.operands for n in x.source.shape if not sizes.at_most(1, n))
    if shape == value.shape or any(
        sizes.exact_quotient(sizes.product(shape), n) is None for n in unsure
    ):
        return None
    small = apply(value.op, *(ops.reindex(x, shape, lambda *at: at) for x in value.operands))
    return ops.broadcast_to(fold_small(small, uses) or small, value.shape)


def sink_reshape(value: Value, uses: Uses) -> Value | None:
    """Reshape the result of an operator in place of its operand. The operator can then be fused
    with what computes that operand."""
    op = value.op
    if value.is_constant or not isinstance(op, Elementwise | Cast | Softmax):
        return None
    for x in value.operands:
        source = x.source
        if not is_reshape(x) or source.is_constant or isinstance(source.op, Source):
            continue
        if isinstance(op, Softmax):
            if op.axis != x.rank - 1 or source.shape[-1:] != x.shape[-1:]:
                return None
            return ops.reshape(ops.softmax(source, -1, op.zero_rows), value.shape)
        follows_product = _follows_product(source)
        if follows_product or uses.is_once(x):
            operands = [ops.reshape(other, source.shape) for other in value.operands]
            is_affine = all(views.is_affine(other.offset, source.rank) for other in operands)
            if is_affine or (follows_product and uses.is_once(x)):
                return ops.reshape(apply(op, *operands), value.shape)
    return None


def _follows_product(value: Value, depth: int = 12) -> bool:
    """Whether only a few elementwise operators lie between a product and the value."""
    level = {value}
    for _ in range(depth):
        if any(x.op.kind == "anchor" or isinstance(x.op, Softmax) for x in level):
            return True
        level = {y for x in level if isinstance(x.op, Elementwise | Cast) for y in x.operands}
    return False
