"""Questions about values that both the passes and the back end ask."""

from __future__ import annotations

from tensorir.graph.ir.operators import Cast, Elementwise, Formula, View
from tensorir.graph.ir.values import Value
from tensorir.ir import BOOL, DType

_CHEAP = frozenset(
    {"add", "subtract", "multiply", "minimum", "maximum", "where", "invert", "abs"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}
    | {"bitwise_and", "bitwise_or"}
)
_FREE_DEPTH = 5


def function_of(value: Value) -> str:
    """The name of an elementwise function, or ""."""
    return value.op.function if isinstance(value.op, Elementwise) else ""


def is_reshape(value: Value) -> bool:
    op = value.op
    return isinstance(op, View) and op.is_contiguous and value.size == value.source.size


def is_exact(source: DType, target: DType) -> bool:
    """Whether a conversion keeps every value."""
    if source.is_float:
        return target.is_float and target.bits > source.bits and target.bits >= 32
    return source is BOOL or (not target.is_float and all(map(target.holds, source.limits)))


def is_free(value: Value, depth: int = _FREE_DEPTH) -> bool:
    """Whether it is a little arithmetic on indices, which each reader repeats instead of
    loading."""
    op = value.source.op
    if value.scalar is not None or isinstance(op, Formula):
        return True
    is_cheap = isinstance(op, Cast) or function_of(value.source) in _CHEAP
    return is_cheap and depth > 0 and all(is_free(x, depth - 1) for x in value.source.operands)
