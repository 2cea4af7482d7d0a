"""mma.sync, ldmatrix and wmma. The lanes' elements are as the PTX ISA manual's formulas give them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.gpu import emulate, needs_cxx, needs_nvrtc, nvrtc_ptx

from tensorir import KernelError

pytestmark = needs_cxx

DTYPES = {"f16": "float16", "bf16": bfloat16, "f32": "float32"}
DTYPES |= {"s8": "int8", "u8": "uint8", "s32": "int32"}

PRODUCTS = [
    *[(k, x, x, c) for k in (8, 16) for x, c in (("f16", "f16"), ("f16", "f32"), ("bf16", "f32"))],
    *[(k, a, "s8", "s32") for k in (16, 32) for a in ("s8", "u8")],
]
LOADS = [(count, trans) for count in (1, 2, 4) for trans in ("", ".trans")]


def size(name):
    return np.dtype(DTYPES[name]).itemsize


def registers(first, count):
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"


def operands(constraint, array, count):
    return ", ".join(f'"{constraint}"({array}[t * {count} + {i}])' for i in range(count))


def product_kernel(k, a, b, c):
    nb, nc = k * size(a) // 16, size(c)
    lists = [registers(0, nc), registers(nc, 2 * nb), registers(nc + 2 * nb, nb), registers(0, nc)]
    element, constraint = ("float", "+f") if c == "f32" else ("unsigned", "+r")
    return f"""
extern "C" __global__ void mma_{k}_{a}_{b}_{c}(const unsigned* A, const unsigned* B, {element}* C) {{
  int t = threadIdx.x;
  asm volatile("mma.sync.aligned.m16n8k{k}.row.col.{c}.{a}.{b}.{c} "
               "{", ".join(lists)};\\n"
               : {operands(constraint, "C", nc)}
               : {operands("r", "A", 2 * nb)}, {operands("r", "B", nb)});
}}"""


def load_kernel(count, trans):
    return f"""
extern "C" __global__ void load_{count}{trans[1:]}(const short* A, const int* B, unsigned* C) {{
  __shared__ __align__(16) short tile[256];
  int t = threadIdx.x;
  *(uint4*)&tile[t * 8] = *(const uint4*)&A[t * 8];
  __syncthreads();
  if (B[t] == -1) return;
  asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {registers(0, count)}, [%{count}];"
               : {operands("=r", "C", count)} : "r"((unsigned)__cvta_generic_to_shared(&tile[B[t]])));
}}"""


INSTRUCTIONS = "".join([*(product_kernel(*x) for x in PRODUCTS), *(load_kernel(*x) for x in LOADS)])

GEMM = r"""
#include <cuda_fp16.h>

static __device__ __forceinline__ void copy16(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from));
}
static __device__ __forceinline__ void load(half* to, const half* from) {
  unsigned* r = (unsigned*)to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"((unsigned)__cvta_generic_to_shared(from)));
}
static __device__ __forceinline__ void load_transposed(half* to, const half* from) {
  unsigned* r = (unsigned*)to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"((unsigned)__cvta_generic_to_shared(from)));
}
static __device__ __forceinline__ void multiply(float* c, const half* a, const half* b) {
  const unsigned *x = (const unsigned*)a, *y = (const unsigned*)b;
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
}
static __device__ __forceinline__ int place(int row, int chunk, int swizzle) { return row * 64 + (chunk ^ (row & swizzle)) * 8; }

// Tiles of 64 by 64 by 64 in two stages; each of four warps has 16 rows.
extern "C" __global__ void __launch_bounds__(128) gemm(const half* __restrict__ A, const half* __restrict__ B, float* __restrict__ C, int n, int swizzle, int guarded) {
  extern __shared__ __align__(128) unsigned char arena[];
  half* const A_shared = (half*)(arena + 0);  // 16384 bytes
  half* const B_shared = (half*)(arena + 16384);  // 16384 bytes
  __align__(16) half a[8];
  __align__(16) half b[8];
  __align__(16) float c[32];
  int lane = threadIdx.x, warp = threadIdx.y;
  for (int i = 0; i < 32; ++i) c[i] = 0.0f;
  for (int step = -1; step < n / 64; ++step) {
    if (guarded) __syncthreads();
    if (step + 1 < n / 64) {
      for (int i = warp * 32 + lane; i < 512; i += 128) {
        int to = (step + 1) % 2 * 4096 + place(i / 8, i % 8, swizzle);
        copy16(&A_shared[to], &A[(blockIdx.y * 64 + i / 8) * n + (step + 1) * 64 + i % 8 * 8]);
        copy16(&B_shared[to], &B[((step + 1) * 64 + i / 8) * n + blockIdx.x * 64 + i % 8 * 8]);
      }
    }
    asm volatile("cp.async.commit_group;");
    asm volatile("cp.async.wait_group 1;");
    __syncthreads();
    if (step < 0) continue;
    #pragma unroll
    for (int k = 0; k < 4; ++k) {
      load(a, &A_shared[step % 2 * 4096 + place(warp * 16 + lane % 16, k * 2 + lane / 16, swizzle)]);
      for (int j = 0; j < 4; ++j) {
        load_transposed(b, &B_shared[step % 2 * 4096 + place(k * 16 + lane % 16, j * 2 + lane / 16, swizzle)]);
        multiply(&c[j * 8], a, &b[0]);
        multiply(&c[j * 8 + 4], a, &b[4]);
      }
    }
  }
  for (int i = 0; i < 16; ++i) {
    int row = blockIdx.y * 64 + warp * 16 + i % 2 * 8 + lane / 4;
    *(uint2*)&C[row * n + blockIdx.x * 64 + i / 2 * 8 + lane % 4 * 2] = *(const uint2*)&c[i * 2];
  }
}
"""

FRAGMENTS = [
    ("half", "float", 16, 16, "row", "row"),
    ("half", "half", 16, 16, "col", "col"),
    ("__nv_bfloat16", "float", 32, 8, "col", "row"),
    ("signed char", "int", 16, 16, "row", "col"),
    ("unsigned char", "int", 8, 32, "row", "col"),
]
C_TYPES = {"half": "f16", "__nv_bfloat16": "bf16", "float": "f32"}
C_TYPES |= {"signed char": "s8", "unsigned char": "u8", "int": "s32"}


def fragment_kernel(number, factor, total, m, n, a, b):
    return f"""
extern "C" __global__ void wmma_{number}(const {factor}* A, const {factor}* B, {total}* C) {{
  wmma::fragment<wmma::matrix_a, {m}, {n}, 16, {factor}, wmma::{a}_major> a;
  wmma::fragment<wmma::matrix_b, {m}, {n}, 16, {factor}, wmma::{b}_major> b;
  wmma::fragment<wmma::accumulator, {m}, {n}, 16, {total}> c[2];
  wmma::load_matrix_sync(a, A, 32);
  wmma::load_matrix_sync(b, B, 32);
  wmma::load_matrix_sync(c[0], C, 32, wmma::mem_{a}_major);
  wmma::mma_sync(c[1], a, b, c[0]);
  wmma::store_matrix_sync(C, c[1], 32, wmma::mem_{a}_major);
}}"""


WMMA = """
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda;

extern "C" __global__ void staged(const half* A, float* B, int start, int stride, int skew, int sync) {
  __shared__ __align__(32) half tile[1024];
  nvcuda::wmma::fragment<nvcuda::wmma::matrix_a, 16, 16, 16, half, nvcuda::wmma::row_major> a;
  nvcuda::wmma::fragment<nvcuda::wmma::matrix_b, 16, 16, 16, half, nvcuda::wmma::col_major> b;
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> c;
  for (int i = threadIdx.x; i < 1024; i += 64) tile[i] = A[i];
  if (sync) __syncthreads();
  nvcuda::wmma::fill_fragment(c, 1.0f);
  nvcuda::wmma::load_matrix_sync(a, &tile[start + threadIdx.x * skew], stride);
  nvcuda::wmma::load_matrix_sync(b, &tile[start], stride);
  nvcuda::wmma::mma_sync(c, a, b, c);
  for (int i = 0; i < c.num_elements; ++i) c.x[i] *= 2.0f;
  nvcuda::wmma::store_matrix_sync(&B[threadIdx.x / 32 * 256], c, 16, nvcuda::wmma::mem_row_major);
}
""" + "".join(fragment_kernel(number, *x) for number, x in enumerate(FRAGMENTS))


def matrix(name, shape, seed):
    """Integers, so that every sum is exact in any order."""
    low, high = {"s8": (-128, 128), "u8": (0, 256)}.get(name, (-8, 9))
    return np.random.default_rng(seed).integers(low, high, shape).astype(DTYPES[name])


def exact(array):
    return array.astype("float64")


@needs_nvrtc
def test_the_texts_are_cuda():
    assert nvrtc_ptx(INSTRUCTIONS).count("mma.sync") == len(PRODUCTS)
    assert "ldmatrix" in nvrtc_ptx(GEMM)
    assert "wmma.mma" in nvrtc_ptx(WMMA)


def places(k, element_size):
    """For A, B and C, the row and the column of each lane's element i."""
    lane = np.arange(32)[:, None]
    group, member = lane >> 2, lane % 4
    i, j, n = np.arange(k // 2), np.arange(k // 4), np.arange(4)
    if element_size == 2:
        is_upper, column = (i < 2) | ((i >= 4) & (i < 6)), member * 2 + (i & 1) + 8 * (i >= 4)
        row = member * 2 + (j & 1) + 8 * (j >= 2)
    else:
        is_upper, column = (i < 4) | ((i >= 8) & (i < 12)), member * 4 + (i & 3) + 16 * (i >= 8)
        row = member * 4 + (j & 3) + 16 * (j >= 4)
    of_c = (group + 8 * (n >= 2), member * 2 + (n & 1))
    return (group + 8 * ~is_upper, column), (row, group), of_c


@pytest.mark.parametrize(("k", "a_type", "b_type", "c_type"), PRODUCTS)
def test_mma(k, a_type, b_type, c_type):
    a, b, c = matrix(a_type, (16, k), 0), matrix(b_type, (k, 8), 1), matrix(c_type, (16, 8), 2)
    of_a, of_b, of_c = places(k, size(a_type))
    d = c[of_c]
    emulate(INSTRUCTIONS, f"mma_{k}_{a_type}_{b_type}_{c_type}", a[of_a], b[of_b], d)
    np.testing.assert_array_equal(d, (exact(a) @ exact(b) + c)[of_c])


@pytest.mark.parametrize(("count", "trans"), LOADS)
def test_ldmatrix(count, trans):
    rows, order = np.arange(256, dtype="int16").reshape(32, 8), np.arange(32) * 5 % 32
    starts, got = (order * 8).astype("int32"), np.zeros((32, count, 2), "int16")
    starts[8 * count :] = 9999  # These lanes' addresses are not used.
    emulate(INSTRUCTIONS, f"load_{count}{trans[1:]}", rows, starts, got)
    for number, tile in enumerate(rows[order].reshape(4, 8, 8)[:count]):
        np.testing.assert_array_equal(got[:, number].reshape(8, 8), tile.T if trans else tile)


@pytest.mark.parametrize(
    ("start", "lanes", "cause"),
    [
        (256, 32, r"out-of-bounds.* thread \(9, 0, 0\) reads tile\[256\] to tile\[263\] on line"),
        (4, 32, r"misaligned.* thread \(9, 0, 0\) reads tile\[4\] on line"),
        (-1, 32, r"divergent.* waits at ldmatrix on line \d+, but thread \(9, 0, 0\) has left"),
        (0, 16, "its warp has only 16 lanes"),
    ],
)
def test_a_bad_ldmatrix(start, lanes, cause):
    starts = np.zeros(32, "int32")
    starts[9] = start
    arrays = np.zeros(256, "int16"), starts, np.zeros(128, "int32")
    with pytest.raises(KernelError, match=cause):
        emulate(INSTRUCTIONS, "load_4", *arrays, block=(lanes,))


def gemm(swizzle, guarded, n=192):
    a, b, c = matrix("f16", (n, n), 0), matrix("f16", (n, n), 1), np.zeros((n, n), "float32")
    shape = {"grid": (n // 64, n // 64), "block": (32, 4), "shared": 32768}
    report = emulate(GEMM, "gemm", a, b, c, n, swizzle, guarded, **shape)
    np.testing.assert_array_equal(c, exact(a) @ exact(b))
    return report


def test_a_pipelined_gemm_has_conflicts_only_without_its_swizzle():
    loop = gemm(swizzle=7, guarded=1).inside("for (int step")
    assert (loop.bank_conflicts, loop.uncoalesced_accesses) == (0, 0)
    assert loop.shared_requests == 27 * 4 * (8 + 20)
    assert gemm(swizzle=0, guarded=1).inside("for (int k").bank_conflicts == 27 * 4 * 20 * 28


def test_a_stage_is_refilled_too_soon():
    with pytest.raises(KernelError, match=r"copies to A_shared.* has not waited .* reads A_shared"):
        gemm(swizzle=7, guarded=0)


@pytest.mark.parametrize("number", range(len(FRAGMENTS)))
def test_wmma(number):
    factor, total, m, n, a_layout, b_layout = FRAGMENTS[number]
    types = (factor, factor, total)
    arrays = [matrix(C_TYPES[name], (32, 32), seed) for seed, name in enumerate(types)]
    layouts = (a_layout, b_layout, a_layout)
    a, b, c = (x if way == "row" else x.T for x, way in zip(arrays, layouts, strict=True))
    expected = exact(c)
    expected[:m, :n] += exact(a[:m, :16]) @ exact(b[:16, :n])
    emulate(WMMA, f"wmma_{number}", *arrays)
    np.testing.assert_array_equal(c, expected)


def staged(start=0, stride=24, skew=0, sync=1):
    a, b = matrix("f16", 1024, 0), np.zeros((2, 16, 16), "float32")
    report = emulate(WMMA, "staged", a, b, start, stride, skew, sync, block=(64,))
    tile = exact(a[: 16 * stride].reshape(16, stride)[:, :16])
    np.testing.assert_array_equal(b, [2 * (tile @ tile.T + 1)] * 2)
    return report


def test_wmma_from_shared_memory_needs_padding():
    assert staged(stride=24).bank_conflicts == 0
    assert staged(stride=64).containing("load_matrix_sync(a").bank_conflicts == 2 * 28


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"start": 8}, r"misaligned.* tile\[8\] on line 14, which needs a multiple of 32 bytes"),
        ({"stride": 20}, "on line 14 a stride of 20 elements"),
        ({"start": 672}, r"out-of-bounds.* on line 14, but tile has 1024 elements"),
        ({"skew": 16}, "give load_matrix_sync on line 14 different pointers"),
        ({"sync": 0}, r"race.* on line 1[45].* on line 11"),
    ],
)
def test_a_bad_wmma(change, cause):
    with pytest.raises(KernelError, match=cause):
        staged(**change)
