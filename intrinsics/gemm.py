"""Matrix multiplication micro-kernels that keep a tile of any shape in vector registers.

The depth (the reduction extent) is symbolic, so one intrinsic works for any length. Each step
multiplies a row of B, held in vector registers, by one element or group from each row of A.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tensorir.intrinsics import bfloat16
from tensorir.intrinsics.products import BF16, Product, step_cycles

_PLAIN = """
    Tile = T.alloc_buffer(($rows, $columns), "$c_type", scope="local")
    for i in T.unroll($rows):
        Tile[i, 0:$columns] = C[i, 0:$columns]
    for several in range(depth // $unroll):
        for k in T.unroll(several * $unroll, several * $unroll + $unroll):
            for i in T.unroll($rows):
                Tile[i, 0:$columns] = $updated
    for k in range(depth // $unroll * $unroll, depth):
        for i in T.unroll($rows):
            Tile[i, 0:$columns] = $updated
    for i in T.unroll($rows):
        C[i, 0:$columns] = Tile[i, 0:$columns]
"""

# The byte multiply instruction, pmaddubsw, saturates. So both operands are widened first: A in
# chunks, and B as it is loaded.
_WIDENING = """
    Tile = T.alloc_buffer(($rows, $columns), "int32", scope="local")
    Wide = T.alloc_buffer(($rows, 256), "int16", scope="local")
    for i in T.unroll($rows):
        Tile[i, 0:$columns] = C[i, 0:$columns]
    for stretch in range((depth + 127) // 128):
        for i in range($rows):
            for k in T.vectorized(T.min(depth - stretch * 128, 128) * 2):
                Wide[i, k] = T.int16(A[i, stretch * 256 + k])
        for k in range(T.min(depth - stretch * 128, 128)):
            for i in T.unroll($rows):
                pair = T.Broadcast(T.reinterpret("int32", Wide[i, k * 2:k * 2 + 2]), $lanes)
                for j in T.unroll($columns // $lanes):
                    Tile[i, j * $lanes:j * $lanes + $lanes] += T.call_llvm_pure_intrin(
                        "int32x$lanes", "$instruction", T.uint32(2),
                        T.reinterpret("int16x$halves", pair),
                        T.Cast("int16x$halves", B[stretch * 128 + k, j * $halves:j * $halves + $halves]),
                    )
    for i in T.unroll($rows):
        C[i, 0:$columns] = Tile[i, 0:$columns]
"""  # noqa: E501

_PAIRS = """
    Tile = T.alloc_buffer(($rows, $columns), "int32", scope="local")
    for i in T.unroll($rows):
        Tile[i, 0:$columns] = C[i, 0:$columns]
    for k in range(depth):
        for i in T.unroll($rows):
            pair = T.Broadcast(T.reinterpret("int32", A[i, k * 2:k * 2 + 2]), $lanes)
            for j in T.unroll($columns // $lanes):
                Tile[i, j * $lanes:j * $lanes + $lanes] += T.call_llvm_pure_intrin(
                    "int32x$lanes", "$instruction", T.uint32(2),
                    T.reinterpret("int16x$halves", pair), B[k, j * $halves:j * $halves + $halves],
                )
    for i in T.unroll($rows):
        C[i, 0:$columns] = Tile[i, 0:$columns]
"""

# C is added afterwards, because it may hold a subnormal that the instruction would flush.
_DOT = """
    Tile = T.alloc_buffer(($rows, $columns), "$c_type", scope="local")
    for i in T.unroll($rows):
        Tile[i, 0:$columns] = T.Broadcast(T.$c_type(0), $columns)
    for k in range(depth):
        for i in T.unroll($rows):
            word = T.Broadcast(T.reinterpret("int32", A[i, k * $group:k * $group + $group]), $lanes)
            for j in T.unroll($columns // $lanes):
                Tile[i, j * $lanes:j * $lanes + $lanes] = T.call_llvm_pure_intrin(
                    "${c_type}x$lanes", "$instruction", T.uint32(3),
                    Tile[i, j * $lanes:j * $lanes + $lanes],
                    T.reinterpret("${a_type}x$narrow", word),
                    B[k, j * $narrow:j * $narrow + $narrow],
                )
    for i in T.unroll($rows):
        C[i, 0:$columns] += Tile[i, 0:$columns]
"""


def register_gemm(
    name: str, product: Product, lanes: int, features: Iterable[str], instruction: str = ""
) -> None:
    """Register portable vector code, or code that uses a fused `instruction(a, b, sum)`."""
    rows, columns, vectors = product.rows, product.columns, product.columns // lanes
    a = product.widened("A[k, i]" if product.packed else "A[i, k]")
    a, b = f"T.Broadcast({a}, {columns})", product.widened(f"B[k, 0:{columns}]", columns)
    total, dtype = f"Tile[i, 0:{columns}]", f"{product.types.c}x{columns}"
    fused = f'T.call_llvm_pure_intrin("{dtype}", "{instruction}", T.uint32(3), {a}, {b}, {total})'
    updated = fused if instruction else f"{total} + {a} * {b}"
    unroll = 4 if rows * vectors <= 12 else 2  # to reduce loop overhead
    cycles = step_cycles(rows * vectors, rows + vectors)
    product.register(name, _PLAIN, features, cycles, updated=updated, unroll=unroll)


def register_widening_gemm(
    name: str, product: Product, lanes: int, features: Iterable[str], instruction: str
) -> None:
    """An exact 8-bit product, using an instruction that multiplies int16 pairs and adds each."""
    rows, vectors = product.rows, product.columns // lanes
    cycles = step_cycles((2 * rows + 1) * vectors, rows + vectors)
    replace(product, group=2).register(
        name, _WIDENING, features, cycles, instruction=instruction, lanes=lanes, halves=2 * lanes
    )


def register_pairs_gemm(
    name: str, product: Product, lanes: int, features: Iterable[str], instruction: str
) -> None:
    """A 16-bit product. Each multiply needs an add, and three of either run in a cycle."""
    rows, vectors = product.rows, product.columns // lanes
    cycles = step_cycles(rows * vectors * 4 // 3, rows + vectors)
    replace(product, group=2).register(
        name, _PAIRS, features, cycles, instruction=instruction, lanes=lanes, halves=2 * lanes
    )


def register_dot_gemm(
    name: str,
    product: Product,
    lanes: int,
    features: Iterable[str],
    instruction: str,
    cost: int = 1,
) -> None:
    """`instruction(sum, a, b)` adds to each 32-bit lane the dot product of the inputs in that lane.
    It takes as long as `cost` multiply-adds."""
    rows, vectors = product.rows, product.columns // lanes
    cycles = step_cycles(rows * vectors * cost, rows + vectors)
    product = replace(product, group=2 if product.types == BF16 else 4)
    body, cycles = bfloat16.guarded(product, _DOT, cycles)
    narrow = product.group * lanes
    product.register(
        name, body, features, cycles, instruction=instruction, lanes=lanes, narrow=narrow
    )
