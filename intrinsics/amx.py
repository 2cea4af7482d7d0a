"""Micro-kernels for Intel's AMX, whose eight tile registers each hold 16 rows of 64 bytes.

Four registers hold a 32 by 32 accumulator tile, two hold one step of A, and two one step of B. Each
call configures and releases the registers, so it leaves no tile state for the OS to save. The code
generator requests Linux's permission to use them wherever it sees `ldtilecfg`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from string import Template
from textwrap import indent

from tensorir.intrinsics import bfloat16
from tensorir.intrinsics.products import BF16, Product, Types

_A, _B = 4, 6  # the first register of each; the accumulators are 0 to 3
_LOAD, _STORE = "llvm.x86.tileloadd64", "llvm.x86.tilestored64"
_CYCLES = 4 * 16 * 1.5  # four instructions of 16 cycles, plus stalls on their loads

_STRIDES = ("a_row",), ("b_step", "b_row")

# The configuration has the palette in byte 0, each register's bytes in a row as a uint16 from
# byte 16, and its rows from byte 48.
_BODY = """
    Config = T.alloc_buffer((64,), "uint8", scope="local")
    Tile = T.alloc_buffer((32, 32), "$c_type", scope="local")
    Config[0:64] = T.Broadcast(T.uint8(0), 64)
    Config[0] = T.uint8(1)
    for register in T.unroll(8):
        Config[16 + register * 2] = T.uint8(64)
        Config[48 + register] = T.uint8(16)
    T.call_llvm_intrin("void", "llvm.x86.ldtilecfg", Config.access_ptr("r"))
    for k in range(depth):
$step
$stores
    T.call_llvm_intrin("void", "llvm.x86.tilerelease")
    for i in range(32):
        C[i, 0:32] += Tile[i, 0:32]
"""


def register_tile_gemm(name: str, types: Types, features: Iterable[str], instruction: str) -> None:
    """Each step of the reduction consumes 64 bytes of each row of A."""
    size = 2 if types == BF16 else 1
    product = Product(types, 32, 32, group=4 // size, steps=16)
    body, cycles = bfloat16.guarded(product, _body(instruction, size), _CYCLES)
    product.register(name, body, features, cycles, strides=_STRIDES)


def _body(instruction: str, size: int) -> str:
    """Loading the configuration zeroes the accumulators. Offsets are elements, strides bytes."""
    step, stores, row = [], [], 64 // size
    for half in range(2):
        a = f'A.access_ptr("r", offset={half * 16} * a_row + k * {row})', f"a_row * {size}"
        b = f'B.access_ptr("r", offset=k * b_step + {half * row})', f"b_row * {size}"
        step += [_call(_LOAD, [_A + half], *a), _call(_LOAD, [_B + half], *b)]
    for sums, (i, j) in enumerate(itertools.product(range(2), repeat=2)):
        step.append(_call(instruction, [sums, _A + i, _B + j]))
        place = f'Tile.access_ptr("w", offset={i * 16 * 32 + j * 16})', "T.int64(32 * 4)"
        stores.append(_call(_STORE, [sums], *place))
    lines = {"step": indent("\n".join(step), " " * 8), "stores": indent("\n".join(stores), " " * 4)}
    return Template(_BODY).safe_substitute(lines)


def _call(instruction: str, registers: Iterable[int], *others: str) -> str:
    """LLVM requires literal register numbers, so the script cannot loop over them."""
    operands = ", ".join([*(f"T.int8({register})" for register in registers), *others])
    return f'T.call_llvm_intrin("void", "{instruction}", {operands})'
