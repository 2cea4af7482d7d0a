"""The descriptions of the tensor-core intrinsics, which operate on 16 by 16 tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from textwrap import dedent, indent
from typing import NamedTuple

from tensorir.intrinsics.templates import Operand, function, nest

import tensorir

SHORT = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "int8": "s8", "int32": "s32"}


class Tile(NamedTuple):
    name: str
    dtype: str
    scope: str
    is_transposed: bool | None = None  # for a fragment of A or B

    @property
    def order(self) -> str:
        return {None: "", False: "row_major", True: "col_major"}[self.is_transposed]

    @property
    def number(self) -> str:
        """The index of this tile within its buffer, in row-major order."""
        offset, row = f"{self.name}.elem_offset", f"{self.name}_row"
        return f"({offset} // {row} // 16 * ({row} // 16) + {offset} % {row} // 16)"


def suffix(scope: str) -> str:
    return scope.replace(".", "_")


def require_choice(what: str, given: object, choices: Sequence[object]) -> None:
    if given not in choices:
        listed = ", ".join(map(repr, choices))
        raise tensorir.TensorIRError(f"{what} must be one of {listed}, not {given!r}")


def _description(tiles: Sequence[Tile]) -> str:
    """Fill the only tile with zeros, copy the first of two, or add the product of the first two."""
    *inputs, output = tiles
    name, loops, value = "fill", "ij", f"T.{output.dtype}(0)"
    if len(inputs) == 1:
        name, value = "copy", f"{inputs[0].name}[vi, vj]"
    elif inputs:
        a, b = inputs
        factors = [
            f"A[{'vk, vi' if a.is_transposed else 'vi, vk'}]",
            f"B[{'vj, vk' if b.is_transposed else 'vk, vj'}]",
        ]
        if a.dtype != output.dtype:
            factors = [f'T.Cast("{output.dtype}", {factor})' for factor in factors]
        name, loops, value = "update", "ijk", f"C[vi, vj] + {' * '.join(factors)}"
    return nest(name, dict.fromkeys(loops, 16), f"{output.name}[vi, vj] = {value}")


def register(
    name: str,
    tiles: Sequence[Tile],
    implementation: str,
    feature: str,
    annotations: Mapping[str, object] | None = None,
) -> None:
    """The last tile is the output. In the implementation, `X_row` is the row stride of tile X."""
    notes = {"fragment_orders": [tile.order for tile in tiles], **(annotations or {})}
    *inputs, output = (f"{tile.name}[0:16, 0:16]" for tile in tiles)
    reads = ", ".join([output] * (len(inputs) == 2) + inputs)
    signature = f"T.reads({reads})\nT.writes({output})\nT.block_attr({notes})\n"
    root = 'with T.block("root"):\n' + indent(signature + dedent(implementation), "    ")
    operands = [Operand(tile.name, "16, 16", tile.dtype, tile.scope) for tile in tiles]
    strided = [x._replace(strides=[f"{x.name}_row"]) for x in operands]
    desc = function("tile", operands, _description(tiles), {})
    impl = function("tile", strided, root, {x.strides[0]: "int32" for x in strided})
    tensorir.TensorIntrin.register(name, desc, impl, features=[feature])
