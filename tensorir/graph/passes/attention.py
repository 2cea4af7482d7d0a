"""Recognise softmax and attention in the forms that exporters write them."""

from __future__ import annotations

from tensorir.graph import ops
from tensorir.graph.ir.operators import Cast, Reduce, accumulator
from tensorir.graph.ir.products import Attend, MatMul, Softmax
from tensorir.graph.ir.queries import function_of, is_reshape
from tensorir.graph.ir.values import Value, apply
from tensorir.graph.ops import basic
from tensorir.graph.passes.rewriting import Uses


def find_softmax(value: Value, uses: Uses) -> Value | None:
    """`e / sum(e)` with `e = exp(x - max(x))`, and a softmax whose rows of NaN are replaced by
    0."""
    function = function_of(value)
    if function == "where":
        test, zero, kept = value.operands
        softmax = kept.source
        if isinstance(softmax.op, Softmax) and zero.scalar == 0 and test.offset == kept.offset:
            is_test = function_of(test.source) == "isnan" and test.source.operands == (softmax,)
            if is_test and softmax.op.zero_rows == "none":
                safe = ops.softmax(softmax.operands[0], softmax.op.axis, "nan")
                return basic.view(safe, value.shape, kept.offset)
    if function != "divide" or function_of(terms := value.operands[0]) != "exp":
        return None
    if function_of(shifted := terms.operands[0]) != "subtract":
        return None
    scores, top = shifted.operands
    axis = _reduced_axis(value.operands[1], "add", terms)
    if axis is None or axis != _reduced_axis(top, "maximum", scores):
        return None
    return ops.softmax(scores, axis)


def _reduced_axis(value: Value, combiner: str, terms: Value) -> int | None:
    """The axis along which `terms` was reduced and then broadcast to give `value`."""
    source = value.source
    if not isinstance(op := source.op, Reduce) or source.operands[0] is not terms:
        return None
    is_broadcast = value.offset == ops.broadcast_to(source, terms.shape).offset
    return op.axes[0] if is_broadcast and op.combiner == combiner and len(op.axes) == 1 else None


def hoist_scale(value: Value, uses: Uses) -> Value | None:
    """Scale the product of two computed tensors, such as queries and keys, and not the tensors."""
    if not isinstance(value.op, MatMul) or any(x.is_constant for x in value.operands):
        return None
    operands, total = [], 1.0
    for x in value.operands:
        function, factors = function_of(x.source), x.source.operands
        if function == "multiply" and factors[0].scalar is not None:
            factors = factors[::-1]
        number = factors[1].scalar if function in ("multiply", "divide") else None
        if number and 2**-10 < abs(number) < 2**10 and x.dtype == "float32" and uses.is_once(x):
            total *= number if function == "multiply" else 1 / number
            x = basic.view(factors[0], x.shape, x.offset)
        operands.append(x)
    is_changed = operands != list(value.operands) and value.dtype == "float32"
    return apply(value.op, *operands) * total if is_changed else None


def find_attention(value: Value, uses: Uses) -> Value | None:
    """A product whose left operand is a softmax along its rows that nothing else reads."""
    if not isinstance(value.op, MatMul) or not value.dtype.is_float:
        return None
    weights, values = value.operands
    softmax = weights
    while uses.is_once(softmax) and (is_reshape(softmax) or _is_rounding(softmax)):
        softmax = softmax.operands[0]
    op = softmax.op
    if not (isinstance(op, Softmax) and uses.is_once(softmax) and op.axis == softmax.rank - 1):
        return None
    if softmax.shape[-2:] != weights.shape[-2:] or values.is_constant:
        return None
    if accumulator(value.dtype) is not accumulator(softmax.dtype):
        return None
    values = ops.reshape(values, [*softmax.shape[:-2], *values.shape[-2:]])
    found = apply(Attend(value.dtype, op.zero_rows), softmax.operands[0], values)
    return ops.reshape(found, value.shape)


def _is_rounding(value: Value) -> bool:
    is_cast = isinstance(value.op, Cast) and not value.op.keeps_bits
    return is_cast and value.dtype.is_float and value.dtype.bits >= 16
