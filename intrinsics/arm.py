"""Intrinsics for AArch64. The accumulator tiles use 24 of its 32 vector registers."""

from tensorir.intrinsics.gemm import register_dot_gemm, register_gemm
from tensorir.intrinsics.gemv import register_gemv
from tensorir.intrinsics.products import F16, F32, S8S8, U8S8, U8U8, Product, Types, step_cycles

# One instruction multiplies two rows of 8 bytes by two columns, and a register holds the 2 by 2
# sums. Two neighbouring registers therefore make four columns of two rows.
_MATRIX = """
    Tile = T.alloc_buffer(($rows // 2, $columns // 2), "int32x4", scope="local")
    for i in T.unroll($rows // 2):
        for j in T.unroll($columns // 2):
            Tile[i, j] = T.Broadcast(0, 4)
    for k in range(depth):
        for j in T.unroll($columns // 2):
            for i in T.unroll($rows // 2):
                Tile[i, j] = T.call_llvm_pure_intrin(
                    "int32x4", "$instruction", T.uint32(3),
                    Tile[i, j], A[k, i * 16:i * 16 + 16], B[k, j * 16:j * 16 + 16],
                )
    for i in T.unroll($rows // 2):
        for j in T.unroll($columns // 4):
            left, right = Tile[i, j * 2], Tile[i, j * 2 + 1]
            C[i * 2, j * 4:j * 4 + 4] += T.Shuffle([left, right], [0, 1, 4, 5])
            C[i * 2 + 1, j * 4:j * 4 + 4] += T.Shuffle([left, right], [2, 3, 6, 7])
"""


def _register_matrix_gemm(name: str, types: Types, instruction: str) -> None:
    product = Product(types, 8, 12, group=8, packed=True)
    product.register(name, _MATRIX, ["i8mm"], step_cycles(24, 4 + 6), instruction=instruction)


register_gemm("arm.gemm_f32_neon", Product(F32, 8, 12, packed=True), 4, ["neon"])
register_gemm("arm.gemm_f32_neon_6x16", Product(F32, 6, 16), 4, ["neon"])
register_gemm("arm.gemm_f16_neon", Product(F16, 6, 32), 8, ["neon", "fullfp16"], "llvm.fma")

_NEON = "llvm.aarch64.neon"
register_dot_gemm("arm.gemm_s8s8_sdot", Product(S8S8, 6, 16), 4, ["dotprod"], f"{_NEON}.sdot")
register_dot_gemm("arm.gemm_u8u8_udot", Product(U8U8, 6, 16), 4, ["dotprod"], f"{_NEON}.udot")
register_gemv("arm.gemv_s8s8_sdot", S8S8, 4, ["dotprod"], f"{_NEON}.sdot")
_register_matrix_gemm("arm.gemm_s8s8_smmla", S8S8, f"{_NEON}.smmla")
_register_matrix_gemm("arm.gemm_u8u8_ummla", U8U8, f"{_NEON}.ummla")
_register_matrix_gemm("arm.gemm_u8s8_usmmla", U8S8, f"{_NEON}.usmmla")
