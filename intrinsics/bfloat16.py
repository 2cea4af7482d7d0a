"""Preserves IEEE results with x86's bfloat16 instructions, which treat subnormals as zero.

A bfloat16 of magnitude at least 2**-56 is a multiple of 2**-63. So if no nonzero input is smaller,
every product and every sum of products is a multiple of 2**-126, the smallest normal float32, and
nothing is flushed. A tile's inputs are scanned first, and a tile that has a smaller value is
computed with ordinary multiply-adds.
"""

from __future__ import annotations

from string import Template
from textwrap import indent

from tensorir.intrinsics.products import BF16, Product

_LEAST_SAFE = (127 - 56) << 7  # the bits of 2**-56
_LANES = 32

# Doubling the bits drops the sign, and subtracting 1 then wraps zeros to the largest value.
_GUARDED = """
    Least = T.alloc_buffer(($width,), "uint16", scope="local")
    Least[0:$width] = T.Broadcast(T.uint16(65535), $width)
    for i, piece in T.grid($rows, (depth * $terms + $width - 1) // $width):
        for x in T.vectorized($width):
            if piece * $width + x < depth * $terms:
                bits = T.reinterpret("uint16", A[i, piece * $width + x])
                Least[x] = T.min(Least[x], bits + bits - T.uint16(1))
    for k, q in T.grid(depth, $steps):
        for piece in T.unroll($columns * 2 // $width):
            for x in T.vectorized($width):
                bits = T.reinterpret("uint16", B[$b_row, piece * $width + x])
                Least[x] = T.min(Least[x], bits + bits - T.uint16(1))
    least = T.call_llvm_pure_intrin("uint16", "llvm.vector.reduce.umin", Least[0:$width])
    if least >= T.uint16($limit):
$fast
    else:
        for i, k, q, p in T.grid($rows, depth, $steps, 2):
            for j in T.vectorized($columns):
                C[i, j] += T.float32(A[i, k * $terms + q * 2 + p]) * T.float32(B[$b_row, j * 2 + p])
"""


def guarded(product: Product, body: str, cycles: float) -> tuple[str, float]:
    """Run `body` only on tiles where no subnormal can arise. Its accumulators must start at 0.

    Returns the new body, and its cycles for one `k`. Products of other types are unchanged.
    """
    if product.types != BF16:
        return body, cycles
    text = Template(_GUARDED).safe_substitute(
        fast=indent(body, "    "),
        width=_LANES,
        limit=2 * _LEAST_SAFE - 1,
        terms=2 * product.steps,
        b_row="k, q" if product.steps > 1 else "k",
    )
    # The scan takes three instructions per input vector, at two per cycle.
    return text, cycles + 1.5 * (product.rows + product.columns) * 2 * product.steps / _LANES
