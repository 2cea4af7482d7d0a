"""Vector forms of integer expressions that keep their pattern visible to later passes."""

from __future__ import annotations

from collections.abc import Mapping

from tensorir import arith
from tensorir.arith import Facts
from tensorir.ir import (
    BOOL,
    COMPARISONS,
    INT32,
    INT64,
    Binary,
    Call,
    Cast,
    DType,
    Expr,
    For,
    IntImm,
    Ramp,
    Select,
    Shuffle,
    Var,
    build,
    calls,
)
from tensorir.ir.integers import OPERATORS
from tensorir.ir.rewrite import as_data, is_index_comparison
from tensorir.ir.traverse import subexprs
from tensorir.lowering.cpu.lanes import (
    Pattern,
    constant_lanes,
    constants,
    over_lanes,
    pattern_of,
)

MAX_INDEX_NODES = 200  # of a nonlinear index; each subexpression is tested for a pattern
_ARITHMETIC = Binary | Cast | Var | IntImm


def known_lanes(node: Expr, loop: For, lets: Mapping[Var, Var], facts: Facts) -> Expr | None:
    """An integer such as `j // 2` or a condition such as `j % 2 == 0`, by constant vectors.
    `lets` maps the variables that the loop binds to their vectorized forms."""
    if not isinstance(node, Binary | Cast | Var) or node.tree_size > MAX_INDEX_NODES:
        return None
    is_test = isinstance(node, Binary) and node.op in COMPARISONS
    parts = list(subexprs(*(node.children if is_test else (node,))))
    if not all(isinstance(x, _ARITHMETIC) and x.dtype.is_integer for x in parts):
        return None
    varying = {var for var, new in lets.items() if new.dtype.lanes > 1}
    if loop.loop_var not in parts and varying.isdisjoint(parts):
        return None
    read = arith.index_poly if is_index_comparison(node) or node.is_index else arith.data_poly
    if is_test:
        poly = read(node.children[0], facts) - read(node.children[1], facts)
    else:
        poly = read(node, facts)
    if not varying.isdisjoint(poly.variables):
        return None
    assert isinstance(loop.extent, IntImm)
    lanes = loop.extent.value
    start = arith.index_poly(loop.min, facts)
    pattern = over_lanes(poly, loop.loop_var, [start + i for i in range(lanes)], facts)
    if pattern is None:
        return None
    if not is_test:
        return _simplest(pattern, node.dtype)
    gaps = constant_lanes(pattern.vector())
    if gaps is None or not isinstance(node, Binary):
        return None
    bits = [int(OPERATORS[node.op](gap, 0)) for gap in gaps]
    return constants(bits[:1] if len(set(bits)) == 1 else bits, BOOL)


def checked_lanes(index: Expr, extent: Expr, message: Expr, mask: Expr | None) -> Expr:
    """A vector index, checked in its active lanes. For a pattern, testing its ends is enough."""
    index = _unwrapped(index, extent)
    arguments = (index, extent, message, *([] if mask is None else [mask]))
    checked = Call(calls.CHECK_BOUNDS, arguments, index.dtype)
    pattern = pattern_of(index)
    if pattern is None or any(offset.terms for offset in pattern.offsets):
        return checked
    steps = [offset - pattern.offsets[0] for offset in pattern.offsets]
    low, high = min(step.const for step in steps), max(step.const for step in steps)
    lowest = pattern.at(pattern.offsets[0] + low)
    is_inside = build.all_of([lowest >= 0, lowest < extent - (high - low)])
    first = Select(is_inside, pattern.at(pattern.offsets[0]), Shuffle((checked,), (0,)))
    return _simplest(Pattern(first, tuple(steps)), INT64)


def _unwrapped(index: Expr, extent: Expr) -> Expr:
    """A lane of an int32 ramp that wraps is out of bounds either way, so the ramp can be int64."""
    if not (isinstance(index, Cast) and isinstance(ramp := index.value, Ramp)):
        return index
    size = extent.value if isinstance(extent, Cast) else extent
    fits = INT32.holds(size.value) if isinstance(size, IntImm) else size.dtype is INT32
    if not (fits and ramp.base.dtype is INT32 and build.equals(ramp.stride, 1)):
        return index
    return Ramp(build.cast(INT64, as_data(ramp.base)), IntImm(1, INT64), ramp.lanes)


def _simplest(pattern: Pattern, dtype: DType) -> Expr:
    """A pattern as a scalar or a ramp, if it is one."""
    first, second = pattern.offsets[0], pattern.offsets[1]
    step = second - first
    if any(offset != first + step * i for i, offset in enumerate(pattern.offsets)):
        return pattern.vector(dtype)
    base, stride = (build.cast(dtype, x) for x in (pattern.at(first), arith.to_expr(step, INT64)))
    return as_data(base) if step == 0 else Ramp(base, stride, len(pattern.offsets))
