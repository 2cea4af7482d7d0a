"""Intrinsics for x86-64. A tile leaves registers free for one row of B and one element of A."""

from tensorir.intrinsics.amx import register_tile_gemm
from tensorir.intrinsics.gemm import (
    register_dot_gemm,
    register_gemm,
    register_pairs_gemm,
    register_widening_gemm,
)
from tensorir.intrinsics.gemv import register_gemv
from tensorir.intrinsics.products import BF16, F32, S8S8, S8U8, S16S16, U8S8, Product

_AVX2 = 8, ["avx2", "fma"]  # lanes and features; AVX2 has 16 registers
_AVX512 = 16, ["avx512f"]  # AVX-512 has 32

register_gemm("x86.gemm_f32_avx2", Product(F32, 6, 16, packed=True), *_AVX2)
register_gemm("x86.gemm_f32_avx512", Product(F32, 6, 64, packed=True), *_AVX512)
for _tile in (6, 16), (4, 24), (12, 8):
    register_gemm("x86.gemm_f32_avx2_{}x{}".format(*_tile), Product(F32, *_tile), *_AVX2)
for _tile in (6, 64), (8, 48), (8, 32), (14, 32), (16, 16):
    register_gemm("x86.gemm_f32_avx512_{}x{}".format(*_tile), Product(F32, *_tile), *_AVX512)

_PAIRS_AVX2 = 8, ["avx2"], "llvm.x86.avx2.pmadd.wd"  # lanes, features and the instruction
_PAIRS_AVX512 = 16, ["avx512bw"], "llvm.x86.avx512.pmaddw.d.512"
register_widening_gemm("x86.gemm_u8s8_avx2", Product(U8S8, 4, 16), *_PAIRS_AVX2)
register_widening_gemm("x86.gemm_u8s8_avx512", Product(U8S8, 8, 32), *_PAIRS_AVX512)
register_pairs_gemm("x86.gemm_s16s16_avx2", Product(S16S16, 6, 16), *_PAIRS_AVX2)
register_pairs_gemm("x86.gemm_s16s16_avx512", Product(S16S16, 6, 64), *_PAIRS_AVX512)

_AVX_VNNI = 8, ["avxvnni"], "llvm.x86.avx512.vpdpbusd.256"
_VNNI = 16, ["avx512vnni"], "llvm.x86.avx512.vpdpbusd.512"
register_dot_gemm("x86.gemm_u8s8_avxvnni", Product(U8S8, 6, 16), *_AVX_VNNI)
register_dot_gemm("x86.gemm_u8s8_vnni", Product(U8S8, 6, 64), *_VNNI)
register_dot_gemm("x86.gemm_u8s8_vnni_8x32", Product(U8S8, 8, 32), *_VNNI)

register_gemv("x86.gemv_s16s16_avx2", S16S16, *_PAIRS_AVX2)
for _name, _types in ("u8s8", U8S8), ("s8u8", S8U8):
    register_gemv(f"x86.gemv_{_name}_avxvnni", _types, *_AVX_VNNI)
    register_gemv(f"x86.gemv_{_name}_vnni", _types, *_VNNI)

# On Intel cores the instruction is slower than widening plus two multiply-adds. Only AMD cores have
# SSE4a, so that feature selects the variant that declares their higher speed.
_BF16, _DOT_BF16 = Product(BF16, 6, 64), "llvm.x86.avx512bf16.dpbf16ps.512"
register_dot_gemm("x86.gemm_bf16_avx512", _BF16, 16, ["avx512bf16"], _DOT_BF16, cost=3)
register_dot_gemm("x86.gemm_bf16_zen", _BF16, 16, ["avx512bf16", "sse4a"], _DOT_BF16)

register_tile_gemm("x86.gemm_u8s8_amx", U8S8, ["amx-tile", "amx-int8"], "llvm.x86.tdpbusd")
register_tile_gemm("x86.gemm_s8s8_amx", S8S8, ["amx-tile", "amx-int8"], "llvm.x86.tdpbssd")
register_tile_gemm("x86.gemm_bf16_amx", BF16, ["amx-tile", "amx-bf16"], "llvm.x86.tdpbf16ps")
