"""Choose how constant weights are stored: in panels, in 16 bits, or still quantised.

Each choice is a constant expression, which is evaluated when the weights are written, and a view of
it that the kernel reads.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import cache

import numpy as np

from tensorir.auto.cost.machine import Machine
from tensorir.auto.cpu.layouts import panel_width
from tensorir.graph import ops
from tensorir.graph.ir import sizes
from tensorir.graph.ir.operators import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    View,
    accumulator,
)
from tensorir.graph.ir.products import Conv, MatMul
from tensorir.graph.ir.sizes import Size
from tensorir.graph.ir.values import Graph, Value, apply, in_order
from tensorir.graph.ops import basic
from tensorir.graph.ops.basic import is_bitcast
from tensorir.graph.passes.rewriting import Uses, with_operands

_LARGE = 1 << 14  # elements; a smaller weight stays in the cache however it is stored
_MANY_ROWS = 64  # With as many, a product is bound by arithmetic and not by reading its weights.
_CHUNK = 1 << 16


class Packing:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self._machine = machine
        self._narrow_type = cache(_narrow_type)
        products = (x for x in graph.values() if isinstance(x.op, MatMul) and x.rank == 2)
        self._transposed_in = {
            x.operands[1].source: x for x in products if _is_transpose(x.operands[1])
        }

    def __call__(self, value: Value, uses: Uses) -> Value | None:
        op = value.op
        if value.is_constant or not isinstance(op, MatMul | Conv | Gather):
            return None
        x, weights, *_ = value.operands
        if isinstance(op, Gather):
            return ops.cast(apply(op, self._table(x), *value.operands[1:]), value.dtype)
        if isinstance(op, MatMul):
            return apply(
                op, x, _unfolded(weights) if is_compressed(weights) else self._matrix(value)
            )
        return apply(op, x, self._filters(value, op)) if weights.is_constant else None

    def _width(self, product: Value) -> int:
        """A GPU's threads read whole rows."""
        is_gpu, dtype = self._machine.target.gpu, accumulator(product.dtype)
        return sizes.MAX_SIZE if is_gpu else panel_width(self._machine, dtype)

    def _table(self, table: Value) -> Value:
        """An embedding that is tied to the last layer's weights shares their panels."""
        if not isinstance(table.op, Constant):
            return table
        if product := self._transposed_in.get(table):
            return ops.permute(self._matrix(product), [1, 0])
        return self._narrowed(table)

    def _filters(self, conv: Value, op: Conv) -> Value:
        by_filter = ops.permute(conv.operands[1], [*range(2, conv.rank), 1, 0])
        stored = (
            _in_panels(by_filter, 0, self._width(conv)) if op.groups == 1 else _stored(by_filter)
        )
        return ops.permute(stored, [-1, -2, *range(conv.rank - 2)])

    def _matrix(self, product: Value) -> Value:
        x, weights = product.operands
        distinct, axes = basic.without_broadcast(weights)
        if not distinct.is_constant or axes[-2:] != [product.rank - 2, product.rank - 1]:
            return weights
        if not sizes.at_most(_MANY_ROWS, x.shape[-2]):
            distinct = self._narrowed(distinct)
        stored = _in_panels(distinct, distinct.rank - 2, self._width(product))
        return ops.reindex(stored, weights.shape, lambda *at: [at[n] for n in axes])

    def _narrowed(self, weights: Value) -> Value:
        """The same numbers in 16 bits, if they all convert back exactly."""
        if weights.dtype != "float32" or sizes.estimate(weights.size) < _LARGE:
            return weights
        parts = in_order([weights], lambda x: not isinstance(x.op, View | Concat))
        types = {self._narrow_type(x) for x in parts if not isinstance(x.op, View | Concat)}
        if len(types) > 1 or (dtype := types.pop()) is None:
            return weights
        new: dict[Value, Value] = {}
        for x in parts:  # Converting first halves the work of moving the elements.
            is_moved = isinstance(x.op, View | Concat)
            new[x] = apply(x.op, *(new[y] for y in x.operands)) if is_moved else _bits(x, dtype)
        return ops.bitcast(new[weights], dtype)


def _is_transpose(value: Value) -> bool:
    source = value.source
    is_matrix = isinstance(source.op, Constant) and source.shape == value.shape[::-1]
    return is_matrix and value.offset == ops.permute(source, [1, 0]).offset


def _narrow_type(value: Value) -> str | None:
    if not isinstance(value.op, Constant):
        return None
    flat = value.op.array.ravel(order="K")
    chunks = [flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK)]
    if not any(np.bitwise_or.reduce(x.view(np.uint32)) & 0xFFFF for x in chunks):
        return "bfloat16"
    with np.errstate(all="ignore"):
        return "float16" if all((x.astype(np.float16) == x).all() for x in chunks) else None


def _bits(weights: Value, dtype: str) -> Value:
    """Elements are moved as integers, since numpy's bfloat16 takes most of a second to load. It is
    the upper half of a float32, so it needs no conversion."""
    assert isinstance(weights.op, Constant)
    if dtype != "bfloat16":
        return ops.bitcast(ops.cast(weights, dtype), "uint16")
    halves = weights.op.array[..., np.newaxis].view(np.uint16)
    return ops.constant(halves[..., int(sys.byteorder == "little")])


def _stored(value: Value) -> Value:
    """A constant that is written out as it is, so that views of it do not reach its source."""
    return apply(Elementwise("copy"), value)


def _in_panels(weights: Value, batch: int, width: int) -> Value:
    """Store the last axis in panels, each with all of the axes that follow the first `batch`."""
    columns, last = sizes.estimate(weights.shape[-1]), weights.rank - 1
    if columns <= width:
        return weights if is_bitcast(weights) else _stored(weights)
    elements = weights.operands[0] if is_bitcast(weights) else weights
    padded = ops.pad(elements, [0] * weights.rank, [*[0] * last, -columns % width])
    split = ops.reshape(padded, [*weights.shape[:-1], -1, width])
    panels = ops.move_axis(split, last, batch)
    panels = _stored(panels) if elements is weights else ops.bitcast(panels, weights.dtype)

    def source(*at: Size) -> list[Size]:
        return [*at[:batch], at[-1] // width, *at[batch:-1], at[-1] % width]

    return ops.reindex(panels, weights.shape, source)


def is_compressed(weights: Value) -> bool:
    """Whether a constant is computed, element by element, from far fewer bytes of integers."""
    size = sizes.estimate(weights.size)
    if not weights.is_constant or size < _LARGE:
        return False
    leaves = [x for x in in_order([weights], _is_leaf) if _is_leaf(x)]
    held = {
        x: sizes.estimate(x.size) * x.dtype.bytes
        for x in leaves
        if x.operands or isinstance(x.op, Constant)
    }
    largest = max(held, key=held.__getitem__, default=None)
    is_quantized = largest is not None and largest.dtype.bits <= 8 < weights.dtype.bits
    return is_quantized and 1.5 * sum(held.values()) < size * weights.dtype.bytes


def _is_leaf(value: Value) -> bool:
    return not isinstance(value.op, View | Elementwise | Cast)


def _unfolded(weights: Value) -> Value:
    """The same expression, to be computed by the kernel that reads it."""
    new: dict[Value, Value] = {}
    for x in in_order([weights], _is_leaf):
        made = x if _is_leaf(x) else with_operands(x, [new[y] for y in x.operands])
        new[x] = replace(made, is_constant=False) if isinstance(x.op, Elementwise | Cast) else made
    return new[weights]
