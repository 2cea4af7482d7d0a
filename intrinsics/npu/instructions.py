"""The NPU's intrinsics. Each implementation names its unit, and is run by the simulator."""

from __future__ import annotations

from textwrap import indent

from tensorir.intrinsics.npu.machine import MACHINE, SIDE

import tensorir
from tensorir.hardware import CopyEngine

DTYPES = "float16", "float32"  # for accumulators and for block transfers

_MULTIPLY = f"""
for i, j, k in T.grid({SIDE}, {SIDE}, {SIDE}):
    with T.block("multiply"):
        vi, vj, vk = T.axis.remap("SSR", [i, j, k])
        C[vi, vj] += T.SUM(A[vi, vk]) * T.SUM(B[vk, vj])
"""
_MULTIPLY_BY_ROWS = f"""
for i, k in T.grid({SIDE}, {SIDE}):
    C[i, 0:{SIDE}] += T.Cast("SUM", A[i, k]) * T.Cast("SUMx{SIDE}", B[k, 0:{SIDE}])
"""
_EACH_ELEMENT = """
for i, j in T.grid({shape}):
    with T.block("element"):
        vi, vj = T.axis.remap("SS", [i, j])
        C[vi, vj] = {value}
"""


def clear(dtype: str) -> str:
    return f"npu.clear_{dtype}"


def transfer(source: str, destination: str, dtype: str) -> str:
    """The name of the intrinsic that copies a 2-D block of any size in one instruction."""
    return f"npu.{source}_to_{destination}_{dtype}"


def register() -> None:
    square = f"{SIDE}, {SIDE}"
    for dtype in DTYPES:
        tiles = {"A": ("float16", "l0a"), "B": ("float16", "l0b"), "C": (dtype, "l0c")}
        bodies = (text.replace("SUM", dtype) for text in (_MULTIPLY, _MULTIPLY_BY_ROWS))
        _register(f"npu.cube_{dtype}", "cube", square, tiles, *bodies)
        zeros = _EACH_ELEMENT.format(shape=square, value=f"T.{dtype}(0)")
        _register(clear(dtype), "cube", square, {"C": tiles["C"]}, zeros, zeros)

        copy = _EACH_ELEMENT.format(shape="rows, columns", value="A[vi, vj]")
        for engine in (unit for unit in MACHINE.units if isinstance(unit, CopyEngine)):
            for source, destination in engine.paths:
                tiles = {"A": (dtype, source), "C": (dtype, destination)}
                name = transfer(source, destination, dtype)
                _register(name, engine.name, "rows, columns", tiles, copy, copy)


def _register(
    name: str, unit: str, shape: str, tiles: dict[str, tuple[str, str]], desc: str, impl: str
) -> None:
    """`tiles` gives each operand's type and scope."""
    head = ["rows, columns = T.int32(), T.int32()"] * ("rows" in shape) + [
        f'{x} = T.match_buffer({x.lower()}, ({shape}), "{dtype}", scope="{scope}", offset_factor=1)'
        for x, (dtype, scope) in tiles.items()
    ]
    params = ", ".join(f"{x.lower()}: T.handle" for x in tiles)

    def function(body: str) -> tensorir.PrimFunc:
        text = indent("\n".join([*head, body]), "    ")
        return tensorir.parse(f"@T.prim_func\ndef tile({params}):\n{text}")["tile"]

    root = 'with T.block("root"):\n' + indent(f'T.block_attr({{"unit": "{unit}"}}){impl}', "    ")
    tensorir.TensorIntrin.register(name, function(desc), function(root), features=[MACHINE.name])
