"""A second definition of a 3x3 convolution, by Winograd's minimal filtering (Lavin and Gray, 2016).

A tile of m x m results takes (m + 2)**2 multiplications for each pair of channels, in place of
9 m**2. The image and the filters are transformed, multiplied as a batch of matrices, and the
products are transformed back.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorir.auto.cost.machine import Machine
from tensorir.graph import ops
from tensorir.graph.ir import sizes
from tensorir.graph.ir.products import Conv
from tensorir.graph.ir.values import Value
from tensorir.graph.ops.programs import scripted
from tensorir.graph.passes.rewriting import Uses

_WORTHWHILE = 0.7  # of the direct definition's estimated time
_TRANSFORM_CYCLES = 6  # for one vector of a transformed tile, its traffic included
_USUAL_EXTENT = 28  # of an image whose size is symbolic
_MOST_GROWTH = 8 << 20  # bytes that transforming may add to one convolution's filters


class Transforms(NamedTuple):
    """Along one axis. The formulas for the image and the result are on the elements {0}, {1},
    ..."""

    image: Sequence[str]
    filters: Sequence[Sequence[float]]
    result: Sequence[str]


_BY_TILE = {
    2: Transforms(
        ["{0} - {2}", "{1} + {2}", "{2} - {1}", "{1} - {3}"],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        ["{0} + {1} + {2}", "{1} - {2} - {3}"],
    ),
    4: Transforms(
        [
            "({0} - {2}) * 4.0 + ({4} - {2})",
            "({4} - {2} * 4.0) + ({3} - {1} * 4.0)",
            "({4} - {2} * 4.0) - ({3} - {1} * 4.0)",
            "({4} - {2}) + ({3} - {1}) * 2.0",
            "({4} - {2}) - ({3} - {1}) * 2.0",
            "({5} - {3}) - ({3} - {1}) * 4.0",
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [
            "{0} + ({1} + {2}) + ({3} + {4})",
            "({1} - {2}) + ({3} - {4}) * 2.0",
            "({1} + {2}) + ({3} + {4}) * 4.0",
            "({1} - {2}) + ({3} - {4}) * 8.0 + {5}",
        ],
    ),
}


def where_faster(machine: Machine, value: Value, uses: Uses) -> Value | None:
    op = value.op
    if not isinstance(op, Conv) or value.is_constant or value.rank != 4 or op.groups != 1:
        return None
    image, filters = value.operands
    is_plain = {*op.strides, *op.dilations} == {1} and filters.shape[2:] == (3, 3)
    if not (
        is_plain
        and filters.is_constant
        and {value.dtype, image.dtype, filters.dtype} == {"float32"}
    ):
        return None
    costs = {tile: _cycles(value, tile, machine) for tile in _BY_TILE}
    tile = min(costs, key=costs.__getitem__)
    is_faster = costs[tile] < _WORTHWHILE * _cycles(value, 1, machine)
    return _by_tiles(value, op, tile) if is_faster else None


def _cycles(conv: Value, tile: int, machine: Machine) -> float:
    """For a batch of one. A tile of 1 stands for the direct definition."""
    filters, channels = map(sizes.estimate, conv.operands[1].shape[:2])
    points, lanes = (tile + 2) ** 2, machine.lanes(conv.dtype)
    extents = (size if isinstance(size, int) else _USUAL_EXTENT for size in conv.shape[2:])
    tiles = sizes.estimate(*(sizes.ceildiv(size, tile) for size in extents))
    if (points - 9) * filters * channels * conv.dtype.bytes > _MOST_GROWTH:
        return float("inf")
    arithmetic = tiles * points * filters * channels / lanes / machine.fma_ports
    reading = points * filters * channels * conv.dtype.bytes / machine.memory_bandwidth
    vectors = tiles * points * (sizes.ceildiv(filters, lanes) + sizes.ceildiv(channels, lanes))
    transforms = (tile > 1) * (sizes.estimate(vectors) * _TRANSFORM_CYCLES + 4 * machine.launch)
    return max(arithmetic, reading) + transforms


def _by_tiles(conv: Value, op: Conv, tile: int) -> Value:
    (image, filters), (batch, count, *extents) = conv.operands, conv.shape
    transforms, side, channels = _BY_TILE[tile], tile + 2, image.shape[1]
    grid = [sizes.ceildiv(extent, tile) for extent in extents]
    after = [x + n * tile - extent for x, n, extent in zip(op.after, grid, extents, strict=True)]
    padded = ops.pad(ops.move_axis(image, 1, -1), [0, *op.before, 0], [0, *after, 0])
    padded = ops.with_shape(padded, [batch, *(n * tile + 2 for n in grid), channels])

    shape: sizes.Shape = batch, *grid, side * side, channels
    load, store = (
        f"X[vn, vi * {tile} + {{0}}, vj * {tile} + {{1}}, vc]",
        f"Y[vn, vi, vj, {{0}} * {side} + {{1}}, vc]",
    )
    tiles = _transformed("winograd_image", padded, shape, "Y", transforms.image, side, load, store)
    rows = ops.move_axis(ops.reshape(tiles, [sizes.product(shape[:3]), *shape[3:]]), 1, 0)

    matrix = ops.constant(np.kron(transforms.filters, transforms.filters).astype(np.float32))
    taps = ops.reshape(ops.permute(filters, [2, 3, 1, 0]), [9, channels * count])
    products = ops.matmul(
        rows, ops.reshape(ops.matmul(matrix, taps), [side * side, channels, count])
    )

    products = ops.reshape(products, [side * side, batch, *grid, count])
    shape = batch, grid[0], tile, grid[1], tile, count
    load, store = f"X[{{0}} * {side} + {{1}}, vn, vi, vj, vc]", "Y[vn, vi, {0}, vj, {1}, vc]"
    result = _transformed(
        "winograd_result", products, shape, "X", transforms.result, side, load, store
    )
    result = ops.reshape(result, [batch, *(n * tile for n in grid), count])
    return ops.reindex(result, conv.shape, lambda n, c, i, j: [n, i, j, c])


def _transformed(
    name: str,
    x: Value,
    shape: sizes.Shape,
    counted: str,
    formulas: Sequence[str],
    side: int,
    load: str,
    store: str,
) -> Value:
    """Apply formulas to the columns of each tile and then to its rows. One iteration computes a
    whole tile, since its elements share terms, and a tensor expression has only one result."""
    lines = list[str]()
    for column in range(side):
        lines += (f"x{row}_{column} = {load.format(row, column)}" for row in range(side))
        names = [f"x{row}_{column}" for row in range(side)]
        lines += (f"t{row}_{column} = {text.format(*names)}" for row, text in enumerate(formulas))
    for row, (column, text) in product(range(len(formulas)), enumerate(formulas)):
        value = text.format(*(f"t{row}_{n}" for n in range(side)))
        lines.append(f"{store.format(row, column)} = {value}")
    first = int(counted == "X")
    extents = ", ".join(f"{counted}.shape[{axis}]" for axis in (first, first + 1, first + 2, 4))
    body = f"""
    for n, i, j, c in T.grid({extents}):
        with T.block("tile"):
            vn, vi, vj, vc = T.axis.remap("SSSS", [n, i, j, c])"""
    body += "".join(f"\n            {line}" for line in lines)
    return scripted(name, {"X": x, "Y": ops.full(shape, 0, x.dtype)}, body)
