"""Conversions between types, among them the narrow ones that TensorIR lacks."""

from __future__ import annotations

import math

import ml_dtypes

from tensorir.errors import ModelError
from tensorir.graph import ops
from tensorir.graph.frontends.onnx import folding, items
from tensorir.graph.frontends.onnx.items import HOLDERS, INTEGER_BITS, Host, Item, Widened
from tensorir.graph.frontends.onnx.nodes import Node, Result, converts
from tensorir.graph.ir.values import Value
from tensorir.graph.ops import bitcast, cast, elementwise, where
from tensorir.interpreter.scalars import numpy_type

# The bits of the fraction, the least normal number and the greatest number.
_SMALL_FLOATS = {
    items.FLOAT4: (1, 1.0, 6.0),
    items.FLOAT6E2M3: (3, 1.0, 7.5),
    items.FLOAT6E3M2: (2, 0.25, 28.0),
}
_EXPONENT = 0x7F800000  # of a float32


@converts("Cast", "CastLike")
def _cast(node: Node) -> Result:
    code = node["to"] if node.op_type == "Cast" else items.code_of(node.item(1))
    dtype, x = items.dtype_of(code), node.item(0)
    if items.code_of(x) == code:
        return x
    is_plain = code not in HOLDERS and not (dtype.is_float and dtype.bits == 8)
    if isinstance(x, Host) and is_plain and (found := folding.cast(node, x, dtype)):
        return found
    return converted(node, node.tensor(0), code)


@converts("BitCast")
def _bitcast(node: Node) -> Result:
    x, code = node.tensor(0), node["to"]
    if isinstance(node.item(0), Widened) or code in HOLDERS:
        raise ModelError("the bits of this type cannot be read")
    dtype = items.dtype_of(code)
    x = cast(x, "uint8") if x.dtype == "bool" else x
    return cast(bitcast(x, "uint8"), dtype) if dtype == "bool" else bitcast(x, dtype)


def converted(node: Node, x: Value, code: int) -> Item:
    """As Cast does it, with the node's `saturate` and `round_mode`."""
    dtype, saturates = items.dtype_of(code), node.get("saturate", 1)
    if code in INTEGER_BITS:
        if not x.dtype.is_float:
            return Widened(items.wrapped_to(x, code), code)
        # The result for a float that is out of range is undefined. ml_dtypes gives 0.
        whole = cast(x, "int32")
        narrow = items.wrapped_to(whole, code)
        return Widened(where(elementwise("equal", cast(narrow, "int32"), whole), narrow, 0), code)
    if code == items.FLOAT8E8M0:
        rounding = node.choice("round_mode", {"up": 2**23 - 1, "nearest": 2**22, "down": 0}, "up")
        return Widened(_power_of_two(cast(x, "float32"), rounding, saturates), code)
    if code in _SMALL_FLOATS:
        return Widened(_rounded(cast(x, "float32"), *_SMALL_FLOATS[code]), code)
    if dtype.is_float and dtype.bits == 8:
        x = x if x.dtype == "float64" else cast(x, "float32")
        greatest = float(ml_dtypes.finfo(numpy_type(dtype)).max)  # type: ignore[no-untyped-call]
        x = ops.clip(x, -greatest, greatest) if saturates else x
    return cast(x, dtype)


def _rounded(x: Value, fraction_bits: int, least_normal: float, greatest: float) -> Value:
    """To the nearest number of a format that has no infinity and no NaN, with ties to even."""
    x = ops.clip(where(elementwise("isnan", x), 0, x), -greatest, greatest)
    binade = bitcast(bitcast(x, "int32") & _EXPONENT, "float32")
    unit = elementwise("maximum", binade, least_normal) / (1 << fraction_bits)
    return elementwise("nearbyint", x / unit) * unit


def _power_of_two(x: Value, rounding: int, saturates: bool) -> Value:
    least, greatest = 2.0**-127, 2.0**127
    size = elementwise("abs", x)
    bits = bitcast(ops.clip(size, least, greatest), "int32")
    # The least power is a subnormal float32, whose exponent field is 0.
    is_least = bits + rounding // 2 < 2**23
    power = where(is_least, least, bitcast(bits + rounding & _EXPONENT, "float32"))
    power = elementwise("maximum", power, least)
    is_valid = ~elementwise("isnan", x) if saturates else (size >= least) & (size <= greatest)
    return where(is_valid, power, math.nan)
