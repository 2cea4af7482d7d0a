"""Algebra on products with constant weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tensorir.graph import ops
from tensorir.graph.ir import sizes, views
from tensorir.graph.ir.evaluation import as_array
from tensorir.graph.ir.operators import Cast, Elementwise, Pad, View
from tensorir.graph.ir.products import Conv, MatMul
from tensorir.graph.ir.queries import function_of
from tensorir.graph.ir.values import Graph, Value, apply, located
from tensorir.graph.passes.packing import is_compressed
from tensorir.graph.passes.rewriting import Uses, replaced, users_of
from tensorir.graph.passes.simplify import fold_small


def fold_into_filters(value: Value, uses: Uses) -> Value | None:
    """Move a constant scale and shift for each channel, as batch normalisation has, into the
    filters and the bias of the convolution before it."""
    function = function_of(value)
    if function not in ("add", "subtract", "multiply", "divide") or value.dtype.bits < 32:
        return None
    x, other = value.operands
    if x.is_constant and function in ("add", "multiply"):
        x, other = other, x
    if not value.dtype.is_float or (amount := _by_channel(other)) is None or not uses.is_once(x):
        return None
    conv, bias = (
        (x.operands[0], _by_channel(x.operands[1])) if function_of(x) == "add" else (x, None)
    )
    if not isinstance(conv.op, Conv) or not uses.is_once(conv) or (conv is not x and bias is None):
        return None
    image, filters = conv.operands
    if function in ("multiply", "divide"):
        if not filters.is_constant or filters.dtype is not value.dtype:
            return None
        numbers = as_array(
            amount
        )  # An infinite filter would give NaN where the result is infinite.
        if not np.isfinite(numbers).all() or (function == "divide" and not numbers.all()):
            return None
        each = ops.reshape(amount, [-1, *[1] * (filters.rank - 1)])
        conv = apply(conv.op, image, ops.elementwise(function, filters, each))
        if bias is None:
            return conv
    bias = ops.elementwise(function, 0 if bias is None else bias, amount)
    return conv + (fold_small(bias, uses) or bias)


def fold_padding(value: Value, uses: Uses) -> Value | None:
    """A convolution that pads for itself need not store the whole padded image."""
    if not isinstance(op := value.op, Conv) or not isinstance(pad := value.operands[0].op, Pad):
        return None
    image, fill = value.operands[0].operands
    amounts = *pad.before, *pad.after, *op.before, *op.after
    is_spatial = {*pad.before[:2], *pad.after[:2]} == {0} and {*pad.steps} == {1}
    if fill.scalar != 0 or not is_spatial or not all(sizes.at_most(0, x) for x in amounts):
        return None
    before = tuple(a + b for a, b in zip(op.before, pad.before[2:], strict=True))
    after = tuple(a + b for a, b in zip(op.after, pad.after[2:], strict=True))
    return apply(replace(op, before=before, after=after), image, value.operands[1])


def store_irregular_image(value: Value, uses: Uses) -> Value | None:
    """Indices that are reflected or divided are computed once, and not for each tap and filter."""
    if not isinstance(op := value.op, Conv) or {*op.before, *op.after} != {0}:
        return None
    image, filters = value.operands
    if views.is_affine(image.offset, image.rank):
        return None
    return apply(op, apply(Elementwise("copy"), image), filters)


def _by_channel(value: Value) -> Value | None:
    """The distinct elements of a constant that varies only along axis 1."""
    if value.rank < 3 or not value.source.is_constant:
        return None
    if not {*views.used_axes(value.offset, value.rank)} <= {1}:
        return None
    shape = [size if axis == 1 else 1 for axis, size in enumerate(value.shape)]
    found = ops.reindex(value, shape, lambda *at: at)
    return found if found.is_constant else None


def merge_siblings(graph: Graph) -> Graph:
    """Make one product of those that share their input and have no epilogue but a bias, as the
    queries, keys and values do. The input is then packed once, and the threads meet once."""
    values = graph.values()
    users = users_of(graph, values)
    families: dict[Hashable, list[list[Value]]] = defaultdict(list)
    for value in values:
        if isinstance(value.op, MatMul) and value.rank == 2 and not value.is_constant:
            (x, weights), chain = value.operands, _with_bias(value, users)
            is_plain = all(user and isinstance(user.op, View) for user in users[chain[-1]])
            if weights.is_constant and is_plain and not is_compressed(weights):
                families[x, weights.dtype, value.dtype, chain[-1].dtype].append(chain)
    parts: dict[Value, Value] = {}
    for family in (found for found in families.values() if len(found) > 1):
        with located(family[0][0].origin):
            whole, start = _merged(family), 0
            for *_, end in family:
                width = sizes.estimate(end.shape[1])
                parts[end], start = ops.slice_axis(whole, 1, start, width), start + width
    return replaced(graph, parts) if parts else graph


def _merged(family: Sequence[Sequence[Value]]) -> Value:
    product, end = family[0][0], family[0][-1]
    weights = ops.concat([chain[0].operands[1] for chain in family], 1)
    whole, biases = apply(product.op, product.operands[0], weights), []
    for own, *rest in family:
        bias = _addend(own, rest[0]) if rest else ops.full(own.shape, 0, own.dtype)
        biases.append(ops.reindex(bias, own.shape[1:], lambda column: [0, column]))
    has_bias = any(len(chain) > 1 for chain in family)
    return ops.cast(whole + ops.concat(biases, 0) if has_bias else whole, end.dtype)


def _with_bias(product: Value, users: Mapping[Value, Sequence[Value | None]]) -> list[Value]:
    """A product, and then the addition of a bias and the rounding that may follow it."""
    found = [product]
    user = users[product][0] if len(users[product]) == 1 else None
    if user and function_of(user) == "add" and _is_bias(_addend(product, user)):
        found.append(user)
        if len(users[user]) == 1 and (last := users[user][0]):
            return [*found, last] if last.op == Cast(last.dtype) else found
    return found


def _addend(product: Value, total: Value) -> Value:
    return total.operands[total.operands[0] is product]


def _is_bias(value: Value) -> bool:
    return value.source.is_constant and 0 not in views.used_axes(value.offset, 2)
