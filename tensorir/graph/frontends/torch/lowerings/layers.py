"""Products, convolutions, attention and normalisations."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.torch.lowerings.reductions import vector_norm
from tensorir.graph.frontends.torch.lowerings.table import Call, Operand, converted, fixed, lowers
from tensorir.graph.ir.operators import accumulator
from tensorir.graph.ir.sizes import Size
from tensorir.graph.ir.values import Value
from tensorir.ir import BOOL, DType, PrimFunc
from tensorir.script import parse


def _as_result(call: Call, *operands: Value) -> list[Value]:
    """Under autocast, the operands of a product are rounded to the type of its result."""
    return [ops.cast(x, call.dtype) for x in operands]


@lowers("linear")
def _linear(call: Call, x: Value, weight: Value, bias: Value | None) -> Value:
    return ops.linear(*_as_result(call, x, weight, *[bias] if bias else []))


@lowers("matmul", "mm.default", "bmm.default", "mv", "dot", "vdot")
def _matmul(call: Call, a: Value, b: Value) -> Value:
    return ops.matmul(*_as_result(call, a, b))


@lowers("_int_mm")
def _integer_matmul(call: Call, a: Value, b: Value) -> Value:
    return ops.matmul(a, b, call.dtype)


@lowers("addmm.default", "baddbmm.default", "addmv")
def _addmm(call: Call, bias: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    bias, a, b = _as_result(call, bias, a, b)
    product = ops.matmul(a, b, accumulator(call.dtype))
    product = product if alpha == 1 else product * call.wide(alpha)
    if beta == 0:  # The bias is not read, so a NaN in it does not count.
        return product
    return product + (call.wide(bias) if beta == 1 else call.wide(bias) * call.wide(beta))


@lowers("addbmm")
def _addbmm(call: Call, bias: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand) -> Value:
    depth = b.shape[0] * b.shape[1]
    a = ops.reshape(ops.move_axis(a, 0, 1), [a.shape[1], depth])
    return _addmm(call, bias, a, ops.reshape(b, [depth, b.shape[2]]), beta=beta, alpha=alpha)


@lowers("einsum")
def _einsum(call: Call, equation: str, operands: Sequence[Value], *, path: object) -> Any:
    if call.dtype is BOOL:
        return NotImplemented
    return ops.einsum(equation, _as_result(call, *operands))


@lowers("bilinear")
def _bilinear(call: Call, a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    product = ops.einsum("...i,oij,...j->...o", [call.wide(x) for x in (a, weight, b)])
    return product + call.wide(bias) if bias else product


@lowers("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_matmul(call: Call, x: Value, weights: Value, ends: Value | None, *more: Any) -> Value:
    """Each run of rows has its own matrix, as in a mixture of experts."""
    if ends is None or (x.rank, weights.rank) != (2, 3) or any(more[:1]):
        raise ModelError("only runs of rows by a stack of matrices, with no bias, are supported")
    is_after = ops.iota([x.shape[0], 1], 0) >= ops.cast(ends, "int64")
    groups = ops.reduce("add", ops.cast(is_after, "int64"), [1])
    is_used = groups < weights.shape[0]
    func = _indexed_product(x.dtype, *fixed(*weights.shape))
    (product,) = ops.call(func, [x, ops.move_axis(weights, 2, 1), ops.where(is_used, groups, 0)])
    return ops.where(ops.unsqueeze(is_used, 1), product, 0)


@functools.cache
def _indexed_product(dtype: DType, count: int, depth: int, columns: int) -> PrimFunc:
    wide = accumulator(dtype)
    return parse(f"""
@T.prim_func
def grouped_matmul(
    X: T.Buffer(("rows", {depth}), "{dtype}"),
    W: T.Buffer(({count}, {columns}, {depth}), "{dtype}"),
    Group: T.Buffer(("rows",), "int64"),
    Y: T.Buffer(("rows", {columns}), "{wide}"),
):
    for i, j, k in T.grid(X.shape[0], {columns}, {depth}):
        with T.block("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Y[vi, vj] = T.{wide}(0)
            Y[vi, vj] += T.{wide}(X[vi, vk]) * T.{wide}(W[Group[vi], vj, vk])""")["grouped_matmul"]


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


# Convolutions


def per_axis(numbers: int | Sequence[Any], count: int) -> list[Any]:
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    return listed * count if len(listed) == 1 else listed


def _per_channel(x: Value, rank: int) -> Value:
    return ops.reshape(x, [x.size, *[1] * (rank - 2)])


@lowers("convolution", "_convolution")
def _convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Sequence[int],
    padding: Sequence[Size] | str,
    dilations: Sequence[int],
    is_transposed: bool,
    extra: Sequence[int],
    groups: int,
    *for_cudnn: bool,
) -> Value:
    count, is_batched = weight.rank - 2, x.rank == weight.rank
    x, weight = _as_result(call, x if is_batched else ops.unsqueeze(x, 0), weight)
    strides, dilations = (fixed(*per_axis(given, count)) for given in (strides, dilations))
    if padding == "same":
        reach = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilations, strict=True)]
        before, after = [n // 2 for n in reach], [n - n // 2 for n in reach]
    else:
        before = after = per_axis(0 if isinstance(padding, str) else padding, count)
    (groups,) = fixed(groups)
    if is_transposed:
        after = [n - more for n, more in zip(after, per_axis(extra, count), strict=True)]
        x, weight = call.wide(x), call.wide(weight)
        result = ops.conv_transpose(x, weight, strides, dilations, before, after, groups)
    else:
        dtype = accumulator(call.dtype) if bias else None
        result = ops.conv(x, weight, strides, dilations, before, after, groups, dtype=dtype)
    if bias:
        result += _per_channel(call.wide(ops.cast(bias, call.dtype)), result.rank)
    return result if is_batched else ops.squeeze(result, 0)


@lowers("conv1d", "conv2d", "conv3d")
def _conv(call: Call, *args: Any) -> Value:
    x, weight, bias, strides, padding, dilations, groups = args
    return _convolution(call, x, weight, bias, strides, padding, dilations, False, [0], groups)


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(call: Call, *args: Any) -> Value:
    x, weight, bias, strides, padding, extra, groups, dilations = args
    return _convolution(call, x, weight, bias, strides, padding, dilations, True, extra, groups)


# Attention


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
    query, key, value = _as_result(call, query, key, value)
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


# Normalisations


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * ops.cast(weight, x.dtype) if weight else x
    return x + ops.cast(bias, x.dtype) if bias else x


def _affine_by_channel(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return _affine(x, *(y and _per_channel(y, x.rank) for y in (weight, bias)))


@lowers("native_layer_norm")
def _native_layer_norm(
    call: Call, x: Value, shape: Sequence[Size], weight: Any, bias: Any, epsilon: float
) -> list[Value]:
    result, mean, scale = ops.normalize(x, range(-len(shape), 0), epsilon)
    return [_affine(result, weight, bias), mean, scale]


@lowers("layer_norm")
def _layer_norm(call: Call, *args: Any) -> Value:
    return _native_layer_norm(call, *args[:5])[0]


@lowers("_fused_rms_norm")
def _fused_rms_norm(
    call: Call, x: Value, shape: Sequence[Size], weight: Value | None, epsilon: float | None
) -> list[Value]:
    if epsilon is None:
        epsilon = 2.0**-52 if x.dtype == "float64" else 2.0**-23
    result, _, scale = ops.normalize(x, range(-len(shape), 0), epsilon, center=False)
    return [_affine(result, weight, None), scale]


@lowers("rms_norm")
def _rms_norm(call: Call, *args: Any) -> Value:
    return _fused_rms_norm(call, *args)[0]


@lowers("native_group_norm")
def _native_group_norm(call: Call, x: Value, weight: Any, bias: Any, *args: Any) -> list[Value]:
    *_, groups, epsilon = args
    batch, channels, *rest = x.shape
    grouped = ops.reshape(x, [batch, groups, channels // groups, *rest])
    result, mean, scale = ops.normalize(grouped, range(2, grouped.rank), epsilon)
    statistics = (ops.reshape(y, [batch, groups]) for y in (mean, scale))
    return [_affine_by_channel(ops.reshape(result, x.shape), weight, bias), *statistics]


@lowers("group_norm")
def _group_norm(
    call: Call, x: Value, groups: int, weight: Any, bias: Any, epsilon: float, for_cudnn: bool
) -> Value:
    return _native_group_norm(call, x, weight, bias, groups, epsilon)[0]


def _with_statistics(
    x: Value, weight: Any, bias: Any, mean: Value, variance: Value, epsilon: float
) -> Value:
    """One product and one sum by channel, which fold into the weights of a convolution."""
    wide = ops.widened(x)
    scale = 1 / ops.elementwise("sqrt", ops.cast(variance, wide.dtype) + epsilon)
    scale = _affine(scale, weight, None)
    return _affine_by_channel(wide, scale, _affine(-ops.cast(mean, wide.dtype), scale, bias))


@lowers("batch_norm")
def _batch_norm(call: Call, x: Value, *args: Any) -> Any:
    weight, bias, mean, variance, is_training, _, epsilon, _ = args
    if not is_training:
        return _with_statistics(x, weight, bias, mean, variance, epsilon)
    if mean:  # The decomposition updates the running statistics.
        return NotImplemented
    return _affine_by_channel(ops.normalize(x, [0, *range(2, x.rank)], epsilon)[0], weight, bias)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm_for_inference(call: Call, x: Value, *args: Any) -> list[Value | None]:
    weight, bias, mean, variance, _, epsilon = args
    unused = (ops.full([0], 0, x.dtype) if y.numel() == 0 else None for y in call.results[1:])
    return [_with_statistics(x, weight, bias, mean, variance, epsilon), *unused]


@lowers("instance_norm")
def _instance_norm(call: Call, x: Value, *args: Any) -> Any:
    weight, bias, mean, variance, uses_input, _, epsilon, _ = args
    if not uses_input:
        return _with_statistics(x, weight, bias, mean, variance, epsilon)
    if mean:
        return NotImplemented
    return _affine_by_channel(ops.normalize(x, range(2, x.rank), epsilon)[0], weight, bias)


@lowers("_weight_norm")
def _weight_norm(call: Call, direction: Value, length: Value, dim: int) -> Value:
    wide, others = call.wide(direction), [n for n in range(direction.rank) if n != dim]
    norm = ops.elementwise("sqrt", ops.reduce("add", wide * wide, others, keep=True))
    return wide * (call.wide(length) / norm)


@lowers("_cdist_forward")
def _distances(call: Call, a: Value, b: Value, order: float, mode: object) -> Value:
    gaps = ops.unsqueeze(call.wide(a), -2) - ops.unsqueeze(call.wide(b), -3)
    if gaps.shape[-1] == 0:
        return ops.full(call.shape, 0, call.dtype)
    return vector_norm(call, gaps, order, -1, False)
