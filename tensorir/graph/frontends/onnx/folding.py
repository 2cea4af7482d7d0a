"""Arithmetic on shapes, which is done at import so that later shapes are formulas in the symbols.

The operators that only move elements take a `Host` in their own converters.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorir.graph import ops
from tensorir.graph.frontends.onnx import items
from tensorir.graph.frontends.onnx.items import Host, Item, Ratio
from tensorir.graph.frontends.onnx.nodes import Node
from tensorir.graph.ir import arrays, sizes
from tensorir.graph.ir.sizes import Dim, Size
from tensorir.graph.ir.values import Value
from tensorir.interpreter.scalars import numpy_type
from tensorir.ir import BOOL, DType

_FOLDED_TYPES = ("bool", "int32", "int64", "float32", "float64")
_MAX_DENOMINATOR = 1024
_LARGE = 1 << 20


class _InexactError(Exception):
    """The result is not a formula in the sizes, so the model must compute it."""


class _Rational(NamedTuple):
    top: Size
    bottom: int = 1


def folded(node: Node) -> Host | None:
    """The node's result, if it is arithmetic on small tensors that are known."""
    if node.op_type not in _RULES and node.op_type not in _REDUCTIONS:
        return None
    if "broadcast" in node.attributes and node["broadcast"]:
        return None
    is_reduction = node.op_type in _REDUCTIONS
    if (hosts := as_hosts(node, node.inputs[:1] if is_reduction else node.inputs)) is None:
        return None
    try:
        if is_reduction:
            return _reduced(node, hosts[0])
        name = "Fmod" if node.op_type == "Mod" and node["fmod"] else node.op_type
        if name in ("Min", "Max"):
            return functools.reduce(lambda a, b: _applied(node, name, [a, b]), hosts)
        return _applied(node, name, hosts)
    except _InexactError:
        return None


def as_hosts(node: Node, given: Sequence[Item]) -> list[Host] | None:
    """Other constants are evaluated only to keep sizes symbolic, since they may need weights."""
    hosts = [x for x in given if isinstance(x, Host)]
    if len(hosts) == len(given):
        return hosts
    if any(x.is_symbolic for x in hosts) and all(
        isinstance(x, Host) or (isinstance(x, Value) and x.is_constant and items.is_small(x.shape))
        for x in given
    ):
        return [node.known(x, "a constant") for x in given]
    return None


def cast(node: Node, x: Host, dtype: DType) -> Host | None:
    if not x.is_symbolic:
        with np.errstate(all="ignore"):
            return Host(arrays.converted(x.array, dtype), dtype)
    if dtype not in _FOLDED_TYPES:
        return None

    def convert(element: Any) -> Any:
        if not items.is_symbolic(element):
            return arrays.converted(np.array(element), dtype).item()
        top, bottom = _rational(element)
        if dtype is BOOL:
            return 1 - _is_zero(node, top)
        return element if dtype.is_float else _truncated(node, top, bottom)

    return Host(np.frompyfunc(convert, 1, 1)(x.array), dtype)


def _applied(node: Node, name: str, hosts: Sequence[Host]) -> Host:
    (numeric, symbolic), dtype = _RULES[name], hosts[-1].dtype
    shape = ops.broadcast_shape(*(x.shape for x in hosts))
    typed = hosts[name == "Where" :]
    if dtype not in _FOLDED_TYPES or any(x.dtype is not dtype for x in typed):
        raise _InexactError
    if not items.is_small(shape):
        raise _InexactError

    def element(*operands: Any) -> Any:
        if not any(map(items.is_symbolic, operands)):
            given = zip(operands, hosts, strict=True)
            return numeric(*(np.array(x, numpy_type(own.dtype)) for x, own in given)).item()
        found = symbolic(node, dtype, *map(_rational, operands))
        return _element(found if isinstance(found, _Rational) else _Rational(found))

    with np.errstate(all="ignore"):
        is_symbolic = any(x.is_symbolic for x in hosts)
        function = np.frompyfunc(element, len(hosts), 1) if is_symbolic else numeric
        return Host(function(*(x.array for x in hosts)), BOOL if name in _TESTS else dtype)


def _reduced(node: Node, x: Host) -> Host:
    axes = node.listed("axes", 1)
    if x.rank != 1 or not x.size or not x.dtype.is_integer or axes not in (None, [0], [-1]):
        raise _InexactError
    if axes is None and node.get("noop_with_empty_axes"):
        return x
    parts = [Host(x.array[n : n + 1], x.dtype) for n in range(x.size)]
    total = functools.reduce(lambda a, b: _applied(node, _REDUCTIONS[node.op_type], [a, b]), parts)
    return total if node["keepdims"] else Host(total.array.reshape(()), x.dtype)


def _rational(element: Any) -> _Rational:
    if isinstance(element, Ratio):
        return _Rational(element.numerator, element.denominator)
    if not isinstance(element, float):
        return _Rational(element if isinstance(element, Dim) else int(element))
    if not math.isfinite(element) or element.as_integer_ratio()[1] > _MAX_DENOMINATOR:
        raise _InexactError
    return _Rational(*element.as_integer_ratio())


def _element(x: _Rational) -> Any:
    if (whole := sizes.exact_quotient(x.top, x.bottom)) is not None:
        return whole
    return Ratio(x.top, x.bottom) if isinstance(x.top, Dim) else x.top / x.bottom


def _truncated(node: Node, a: Size, b: Size) -> Size:
    """`a / b`, rounded toward zero."""
    if b == 0:
        raise _InexactError
    if (quotient := sizes.exact_quotient(a, b)) is not None:
        return quotient
    if sizes.at_most(b, 0):
        a, b = -a, -b
    node.require(1, b)
    if sizes.at_most(a, 0):
        return -(-a // b)
    poly = sizes.as_poly(a)
    if not node.at_most(0, a) and poly.evaluate(dict.fromkeys(poly.variables, _LARGE)) < 0:
        return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b
    node.require(0, a)  # It is negative only for an input that is shorter than some window.
    return a // b


def _divide(node: Node, dtype: DType, a: _Rational, b: _Rational) -> Size | _Rational:
    if not dtype.is_float:
        return _truncated(node, a.top, b.top)
    top, bottom = a.top * b.bottom, b.top * a.bottom
    if isinstance(bottom, int) and bottom:
        return _Rational(top, bottom) if bottom > 0 else _Rational(-top, -bottom)
    if bottom == 0 or (quotient := sizes.exact_quotient(top, bottom)) is None:
        raise _InexactError
    node.require(1, bottom * bottom)
    return quotient


def _modulo(node: Node, dtype: DType, a: _Rational, b: _Rational) -> Size:
    if dtype.is_float or sizes.at_most(b.top, 0):
        raise _InexactError
    node.require(1, b.top)
    return a.top % b.top


def _fmod(node: Node, dtype: DType, a: _Rational, b: _Rational) -> Size:
    if dtype.is_float:
        raise _InexactError
    return a.top - _truncated(node, a.top, b.top) * b.top


def _power(a: _Rational, b: _Rational) -> _Rational:
    if not isinstance(b.top, int) or b.bottom != 1 or not 0 <= b.top <= 4:
        raise _InexactError
    return _Rational(sizes.product([a.top] * b.top), a.bottom**b.top)


def _is_positive(node: Node, x: Size) -> Size:
    if node.at_most(1, x):
        return 1
    return 0 if node.at_most(x, 0) else sizes.minimum(sizes.maximum(x, 0), 1)


def _is_zero(node: Node, x: Size) -> Size:
    return 1 - _is_positive(node, x) - _is_positive(node, -x)


def _gap(a: _Rational, b: _Rational) -> Size:
    """It has the sign of `a - b`."""
    return a.top * b.bottom - b.top * a.bottom


def _combined(function: Callable[[Size, Size], Size], a: _Rational, b: _Rational) -> _Rational:
    return _Rational(function(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


def _numeric_divide(a: Any, b: Any) -> Any:
    if a.dtype.kind == "f":
        return a / b
    if not np.all(b):
        raise _InexactError
    return (a - np.fmod(a, b)) // b


def _numeric_power(a: Any, b: Any) -> Any:
    if a.dtype.kind != "f" and np.any(b < 0):
        raise _InexactError
    return np.power(a, b)


def _plain(function: Callable[..., Size | _Rational]) -> Callable[..., Size | _Rational]:
    return lambda node, dtype, *operands: function(*operands)


# For each operator, its function on arrays of numbers, and that on formulas.
_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Size | _Rational]]] = {
    "Add": (np.add, _plain(lambda a, b: _combined(lambda x, y: x + y, a, b))),
    "Sub": (np.subtract, _plain(lambda a, b: _combined(lambda x, y: x - y, a, b))),
    "Mul": (np.multiply, _plain(lambda a, b: _Rational(a.top * b.top, a.bottom * b.bottom))),
    "Div": (_numeric_divide, _divide),
    "Mod": (np.remainder, _modulo),
    "Fmod": (np.fmod, _fmod),
    "Pow": (_numeric_power, _plain(_power)),
    "Min": (np.minimum, _plain(lambda a, b: _combined(sizes.minimum, a, b))),
    "Max": (np.maximum, _plain(lambda a, b: _combined(sizes.maximum, a, b))),
    "Neg": (np.negative, _plain(lambda a: _Rational(-a.top, a.bottom))),
    "Abs": (np.abs, _plain(lambda a: _Rational(sizes.maximum(a.top, -a.top), a.bottom))),
    "Sign": (np.sign, lambda node, _, a: _is_positive(node, a.top) - _is_positive(node, -a.top)),
    "Floor": (np.floor, _plain(lambda a: a.top // a.bottom)),
    "Ceil": (np.ceil, _plain(lambda a: sizes.ceildiv(a.top, a.bottom))),
    "Equal": (np.equal, lambda node, _, a, b: _is_zero(node, _gap(a, b))),
    "Less": (np.less, lambda node, _, a, b: _is_positive(node, _gap(b, a))),
    "Greater": (np.greater, lambda node, _, a, b: _is_positive(node, _gap(a, b))),
    "LessOrEqual": (np.less_equal, lambda node, _, a, b: 1 - _is_positive(node, _gap(a, b))),
    "GreaterOrEqual": (np.greater_equal, lambda node, _, a, b: 1 - _is_positive(node, _gap(b, a))),
    "Not": (np.logical_not, _plain(lambda a: 1 - a.top)),
    "And": (np.logical_and, _plain(lambda a, b: sizes.minimum(a.top, b.top))),
    "Or": (np.logical_or, _plain(lambda a, b: sizes.maximum(a.top, b.top))),
    "Xor": (np.logical_xor, _plain(lambda a, b: (a.top + b.top) % 2)),
    "Where": (np.where, _plain(lambda c, a, b: _combined(lambda x, y: y + c.top * (x - y), a, b))),
}
_TESTS = {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
_REDUCTIONS = {"ReduceProd": "Mul", "ReduceSum": "Add", "ReduceMin": "Min", "ReduceMax": "Max"}
