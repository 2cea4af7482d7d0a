"""The functions from which importers build a graph. They check and broadcast their operands, raise
`ModelError` if those do not fit, and reduce everything to the operators of `graph.ir`."""

from tensorir.graph.ops.basic import (
    as_dtype,
    axis_of,
    bitcast,
    broadcast_shape,
    broadcast_to,
    cast,
    concat,
    constant,
    elementwise,
    flip,
    formula,
    full,
    iota,
    move_axis,
    pad,
    pad_with_copies,
    permute,
    placeholder,
    reindex,
    reshape,
    slice_axis,
    squeeze,
    stack,
    state,
    unsqueeze,
    where,
    with_shape,
)
from tensorir.graph.ops.functions import clip, gelu, power, relu, silu
from tensorir.graph.ops.indexing import gather, take, take_along, wrapped
from tensorir.graph.ops.products import (
    attention,
    conv,
    conv_transpose,
    einsum,
    linear,
    matmul,
    repeat_heads,
)
from tensorir.graph.ops.programs import argsort, call, scan, scatter
from tensorir.graph.ops.reductions import (
    arg_extreme,
    log_softmax,
    mean,
    normalize,
    pool,
    reduce,
    softmax,
    widened,
    windows,
)

__all__ = [
    "arg_extreme", "argsort", "as_dtype", "attention", "axis_of", "bitcast", "broadcast_shape",
    "broadcast_to", "call", "cast", "clip", "concat", "constant", "conv", "conv_transpose",
    "einsum", "elementwise", "flip", "formula", "full", "gather", "gelu", "iota", "linear",
    "log_softmax", "matmul", "mean", "move_axis", "normalize", "pad", "pad_with_copies", "permute",
    "placeholder", "pool", "power", "reduce", "reindex", "relu", "repeat_heads", "reshape", "scan",
    "scatter", "silu", "slice_axis", "softmax", "squeeze", "stack", "state", "take", "take_along",
    "unsqueeze", "where", "widened", "windows", "with_shape", "wrapped",
]  # fmt: skip
