"""Intrinsics for RISC-V's vector extension, with registers of at least 128 or 256 bits.

Each row of a tile is a group of four registers, so seven rows leave one group for a row of B. The
multiply-add reads its element of A directly from a scalar register.
"""

from tensorir.intrinsics.gemm import register_gemm
from tensorir.intrinsics.products import F32, S8S8, Product

for _bits in 128, 256:
    _lanes, _features = _bits // 32, ["v", f"zvl{_bits}b"]
    for _label, _types in ("f32", F32), ("s8s8", S8S8):
        _product = Product(_types, 7, 4 * _lanes)
        register_gemm(f"riscv.gemm_{_label}_rvv{_bits}", _product, _lanes, _features)
