"""The description shared by the CPU micro-kernels: a tile of a matrix product, of any depth.

A `Product` generates the description and the parameters. Each family supplies only the body of the
implementation, as a TVMScript template with placeholders such as `$rows`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from string import Template
from typing import NamedTuple

import tensorir


class Types(NamedTuple):
    a: str
    b: str
    c: str


F32 = Types("float32", "float32", "float32")
F16 = Types("float16", "float16", "float16")
BF16 = Types("bfloat16", "bfloat16", "float32")
S8S8 = Types("int8", "int8", "int32")
U8S8 = Types("uint8", "int8", "int32")
U8U8 = Types("uint8", "uint8", "int32")

_FUNCTION = """
@T.prim_func
def main(a: T.handle, b: T.handle, c: T.handle):
    depth = T.int32()
$operands
    C = T.match_buffer(c, ($rows, $columns), "$c_type", offset_factor=1)
"""

_OPERANDS = """
    A = T.match_buffer(a, $a_shape, "$a_type", offset_factor=1)
    B = T.match_buffer(b, $b_shape, "$b_type", offset_factor=1)
"""

_DESCRIPTION = """
    for $loops in T.grid($extents):
        with T.block("update"):
            $iterators = T.axis.remap("$kinds", [$loops])
            C[vi, vj] += $a_term * $b_term
"""


@dataclass(frozen=True)
class Product:
    """`C[i, j] += A[i, k] * B[k, j]` in C's type, with loops in the order k, i, j.

    | With | Each `k` has | A | B |
    | --- | --- | --- | --- |
    | `group` g | an inner loop `p` of g | `[i, k * g + p]` | `[k, j * g + p]` |
    | and `steps` s | a loop `q` of s around that | `[i, (k * s + q) * g + p]` | `[k, q, j * g + p]` |

    With `packed`, A is laid out as B is, so that each step reads one short row of both.
    """  # noqa: E501

    types: Types
    rows: int
    columns: int
    group: int = 1
    steps: int = 1
    packed: bool = False

    @property
    def work(self) -> int:
        """The number of multiply-adds for one `k`."""
        return self.rows * self.columns * self.group * self.steps

    def register(
        self,
        name: str,
        body: str,
        features: Iterable[str],
        cycles: float,
        *,
        operands: str = _OPERANDS,
        **fields: object,
    ) -> str:
        """`cycles` is the time of one `k`. `operands` declares the implementation's A and B."""
        values = self._fields() | fields

        def function(operands: str, body: str) -> tensorir.PrimFunc:
            text = _FUNCTION.replace("$operands", operands) + body
            return tensorir.parse(Template(text).substitute(values))["main"]

        pair = function(_OPERANDS, _DESCRIPTION), function(operands, body)
        tensorir.TensorIntrin.register(name, *pair, features=features, speed=self.work / cycles)
        return name

    def _fields(self) -> dict[str, object]:
        group, steps = self.group, self.steps
        inner = {loop: size for loop, size in (("q", steps), ("p", group)) if size > 1}
        loops = {"k": "depth", "i": self.rows, "j": self.columns, **inner}

        def grouped(index: str) -> str:
            return f"{index} * {group} + vp" if group > 1 else index

        def by_depth(size: int, iterator: str) -> tuple[str, str]:
            if steps > 1:
                return f"(depth, {steps}, {size * group})", f"vk, vq, {grouped(iterator)}"
            return f"(depth, {size * group})", f"vk, {grouped(iterator)}"

        b_shape, b_index = by_depth(self.columns, "vj")
        a_shape, a_index = by_depth(self.rows, "vi")
        if not self.packed:
            step = f"vk * {steps * group} + vq" if steps > 1 else "vk"
            a_shape, a_index = f"({self.rows}, depth * {steps * group})", f"vi, {grouped(step)}"
        return {
            **{f"{operand}_type": dtype for operand, dtype in self.types._asdict().items()},
            **{"rows": self.rows, "columns": self.columns, "group": group, "steps": steps},
            **{"a_shape": a_shape, "b_shape": b_shape},
            "loops": ", ".join(loops),
            "iterators": ", ".join(f"v{loop}" for loop in loops),
            "extents": ", ".join(map(str, loops.values())),
            "kinds": "RSS" + "R" * len(inner),
            "a_term": self.widened(f"A[{a_index}]"),
            "b_term": self.widened(f"B[{b_index}]"),
        }

    def widened(self, value: str, lanes: int = 1) -> str:
        """An input, cast to the accumulator's type."""
        dtype = self.types.c + f"x{lanes}" * (lanes > 1)
        return value if self.types.a == self.types.c else f'T.Cast("{dtype}", {value})'


def step_cycles(instructions: int, loads: int) -> float:
    """Assumes two multiply-adds and two loads per cycle, with some contention between them."""
    return max(instructions, loads) / 2 + loads * 0.4
