"""Attention, and the fused layers of `torch.nn` for sequences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.torch.lowerings.products import as_result
from tensorir.graph.frontends.torch.lowerings.table import Call, Operand, converted, fixed, lowers
from tensorir.graph.ir.operators import accumulator
from tensorir.graph.ir.values import Value
from tensorir.ir import BOOL


def _scale(query: Value, scale: Operand | None) -> Operand:
    depth, wide = query.shape[-1], accumulator(query.dtype)
    if scale is not None:
        return converted(scale, wide)
    if isinstance(depth, int):
        return 1 / math.sqrt(max(depth, 1))
    return ops.elementwise("rsqrt", converted(depth, wide))


@lowers("scaled_dot_product_attention")
def _attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: Operand | None,
    enable_gqa: bool = True,
) -> Value:
    if dropout:
        raise ModelError("its dropout draws random numbers; call module.eval() first")
    query, key, value = as_result(call, query, key, value)
    return ops.attention(query, key, value, _scale(query, scale), mask, 0 if is_causal else None)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: Value | None,
    scale: Operand | None,
) -> list[Value | None]:
    """Only the backward pass reads the second result, the logarithm of each row's sum."""
    return [_attention(call, query, key, value, attn_mask, dropout, is_causal, scale=scale), None]


def _heads(
    operands: Sequence[Value], count: int, weights: Sequence[Value], mask: Any, mask_type: Any
) -> tuple[Value, Value]:
    """The output of multi-head attention, and its probabilities. The mask hides what is not 0."""
    (weight, bias, output_weight, output_bias), width = weights, operands[0].shape[-1]
    projected = (
        ops.linear(x, *(ops.slice_axis(y, 0, n * width, width) for y in (weight, bias)))
        for n, x in enumerate(operands)
    )
    query, key, value = (
        ops.move_axis(ops.reshape(x, [*x.shape[:2], count, width // count]), 2, 1)
        for x in projected
    )
    scores = ops.matmul(query, ops.move_axis(key, 2, 3), accumulator(query.dtype))
    scores *= _scale(query, None)
    if mask:
        mask = ops.unsqueeze(mask, 1, 2) if mask_type == 1 and mask.rank == 2 else mask
        scores = ops.where(ops.cast(mask, BOOL), -math.inf, scores)
    shares = ops.softmax(scores, -1)
    mixed = ops.cast(ops.matmul(shares, value, shares.dtype), query.dtype)
    joined = ops.reshape(ops.move_axis(mixed, 1, 2), operands[0].shape)
    return ops.linear(joined, output_weight, output_bias), shares


@lowers("_native_multi_head_attention")
def _multi_head_attention(call: Call, *args: Any) -> list[Value | None]:
    query, key, value, _, count, *weights, mask, _, is_averaged, mask_type = args
    result, shares = _heads([query, key, value], count, weights, mask, mask_type)
    shares = ops.mean(shares, [1]) if is_averaged else shares
    return [result, shares if args[10] else None]


@lowers("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Value, width: int, count: int, *args: Any) -> Value:
    uses_gelu, normalizes_first, epsilon = args[4:7]

    def attention(y: Value) -> Value:
        return _heads([y] * 3, count, args[:4], *args[15:])[0]

    def feed_forward(y: Value) -> Value:
        return ops.linear(
            (ops.gelu if uses_gelu else ops.relu)(ops.linear(y, *args[11:13])), *args[13:15]
        )

    def normalized(y: Value, weight: Value, bias: Value) -> Value:
        result = ops.normalize(y, [-1], epsilon)[0] * call.wide(weight) + call.wide(bias)
        return ops.cast(result, y.dtype)

    for block, norm in (attention, args[7:9]), (feed_forward, args[9:11]):
        x = x + block(normalized(x, *norm)) if normalizes_first else normalized(x + block(x), *norm)
    return x


@lowers("mkldnn_rnn_layer")
def _lstm_layer(call: Call, x: Value, *args: Any) -> list[Value | None]:
    """One direction of one layer, which is what `lstm` decomposes into. It is unrolled."""
    input_weight, weight, input_bias, bias, hidden, cell, is_reversed, *_ = args
    has_biases, (length,) = args[11], fixed(x.shape[0])
    given = ops.linear(x, input_weight, input_bias + bias if has_biases else None)
    outputs, shape = {}, hidden.shape
    for step in range(length)[:: -1 if is_reversed else 1]:
        gates = call.wide(ops.slice_axis(given, 0, step, 1) + ops.linear(hidden, weight))
        enter, keep, new, leave = (
            ops.elementwise(function, ops.slice_axis(gates, -1, n * shape[-1], shape[-1]))
            for n, function in enumerate(("sigmoid", "sigmoid", "tanh", "sigmoid"))
        )
        cell = keep * call.wide(cell) + enter * new
        hidden = outputs[step] = ops.cast(leave * ops.elementwise("tanh", cell), x.dtype)
    sequence = ops.concat([outputs[step] for step in range(length)], 0)
    return [sequence, ops.reshape(hidden, shape), ops.reshape(cell, shape), None]
