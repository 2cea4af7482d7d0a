"""Each diagnosis of the emulator, beside the sound kernel that is nearest to it."""

import numpy as np
import pytest
from support.gpu import emulate, needs_cxx, needs_nvrtc, nvrtc_ptx

from tensorir import KernelError

pytestmark = needs_cxx

SOURCE = r"""
#include <cuda_fp16.h>

extern "C" __global__ void rotate(float* A, int first, int second) {
  __shared__ __align__(16) float tile[64];
  int t = threadIdx.x;
  for (int step = 0; step < 2; ++step) {
    tile[t] = A[t];  // fill
    if (first) __syncthreads();
    A[t] = tile[(t + 1) % 64];  // take
    if (second) __syncthreads();
  }
}

extern "C" __global__ void swap(half* A, int distance, int sync) {
  __shared__ __align__(16) half tile[64];
  int t = threadIdx.x;
  tile[t] = A[t];
  if (sync == 1) __syncwarp();
  if (sync == 2) __syncwarp(t % 32 < 16 ? 0xffffu : 0xffff0000u);
  if (sync == 3) __shfl_sync(0xffffffffu, t, 0);
  A[t] = tile[t ^ distance];
}

extern "C" __global__ void rivals(int* A) {
  __shared__ __align__(16) int cell[1];
  cell[0] = A[threadIdx.x];
  __syncthreads();
  A[threadIdx.x] = cell[0] + 1;
}

extern "C" __global__ void reuse(float* A, int offset, int index) {
  extern __shared__ __align__(128) unsigned char arena[];
  float* const early = (float*)(arena + 0);  // 256 bytes
  float* const late = (float*)(arena + offset);  // 256 bytes
  int t = threadIdx.x;
  early[t] = A[t];
  __syncthreads();
  late[t] = early[index - t];
  __syncthreads();
  A[t] = late[t];
}

extern "C" __global__ void barriers(int mode) {
  int t = threadIdx.x;
  if (mode == 0 && t >= 40) return;
  if (mode == 1 && t == 33) {
    __syncthreads();  // alone
  } else {
    for (int i = 0; i < 2; ++i)
      if (mode != 2 || i == t / 32) __syncthreads();  // others
  }
  if (mode == 3 && t % 32 != 7) __shfl_xor_sync(0xffffffffu, t, 1);
  if (mode == 3) __syncthreads();  // last
  if (mode == 4) __shfl_sync(0xffffu, t, 0);
}

static __device__ __forceinline__ float fetch(const float* from, long long i) { return from[i]; }
static __device__ __forceinline__ int pick(int i) {
  int table[2] = {3, 4};
  return table[i];
}

extern "C" __global__ void reach(float* A, int space, long long i) {
  __shared__ __align__(16) float tile[10];
  __shared__ __align__(16) float neighbour[10];
  __align__(16) float own[10];
  __align__(16) float other[4];
  if (threadIdx.x != 5 || blockIdx.x != 1) return;
  if (space == 0) A[i] = 1;
  if (space == 1) neighbour[0] = tile[i];
  if (space == 2) own[i] = 1;
  if (space == 3) own[0] = fetch(A, i);
  if (space == 4) *(uint4*)&other[0] = *(const uint4*)&A[i];
  if (space == 5) *(uint4*)&tile[i] = *(const uint4*)&A[0];
  if (space == 6) *(uint4*)&own[i] = *(const uint4*)&A[0];
  if (space == 7) *(float2*)&A[i] = make_float2(1, 2);
  if (space == 8) A[0] = 7 / i;
  if (space == 9) A[0] = fetch(own, i);
  if (space == 10) A[0] = pick(i);
}

extern "C" __global__ void unaligned(float* A, int is_shared) {
  __shared__ float tile[4];
  float own[4];
  *(uint4*)(is_shared ? tile : own) = *(const uint4*)&A[0];
}

extern "C" __global__ void hoard(float* A, int i) {
  float vast[1 << 18];
  vast[i] = 1;
}

static __device__ __forceinline__ void copy16(void* to, const void* from, int size) {
  unsigned address = (unsigned)__cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;\n" :: "r"(address), "l"(from), "r"(size));
}
static __device__ __forceinline__ void commit() { asm volatile("cp.async.commit_group;\n" ::); }
template <int groups>
static __device__ __forceinline__ void wait() { asm volatile("cp.async.wait_group %0;\n" :: "n"(groups) : "memory"); }

extern "C" __global__ void stages(float* A, int commits, int stage, int sync) {
  __shared__ __align__(16) float tile[512];
  int t = threadIdx.x;
  for (int i = 0; i < 2; ++i) {
    copy16(&tile[i * 256 + t * 4], &A[i * 256 + t * 4], 16);  // start
    if (commits) commit();
  }
  if (sync == 2) __syncthreads();
  wait<1>();
  if (sync == 1) __syncthreads();
  A[t * 4] = tile[stage * 256 + (sync == 3 ? t : 63 - t) * 4];  // use
  asm volatile("cp.async.wait_all;");
}

extern "C" __global__ void ragged(float* A, float* B, int from, int to, int size) {
  __shared__ __align__(16) float tile[4];
  copy16(&tile[to], &A[from], size);
  commit();
  wait<0>();
  *(uint4*)&B[0] = *(const uint4*)&tile[0];
}
"""


def line(marker):
    return f"line {SOURCE[: SOURCE.index(marker)].count(chr(10)) + 1}"


def fault(*args, **options):
    with pytest.raises(KernelError) as caught:
        emulate(SOURCE, *args, **options)
    return str(caught.value)


def run(kernel, array, *args, **options):
    emulate(SOURCE, kernel, array, *args, block=(64,), **options)
    return array.tolist()


def counting(size=64, dtype="float32"):
    return np.arange(size, dtype=dtype)


@needs_nvrtc
def test_the_text_is_cuda():
    assert "cp.async.cg.shared.global" in nvrtc_ptx(SOURCE)


def test_a_missing_barrier_before_a_load():
    assert run("rotate", counting(), 1, 1) == [*range(2, 64), 0, 1]
    assert fault("rotate", counting(), 0, 1, block=(64,)).split("\n") == [
        'a shared-memory race in kernel "rotate", block (0, 0, 0): '
        "thread (0, 0, 0) reads tile[1] on line 10 and thread (1, 0, 0) writes tile[1] on line 8, "
        "with no barrier between them.",
        "     8 | tile[t] = A[t];  // fill",
        "    10 | A[t] = tile[(t + 1) % 64];  // take",
        "  Put __syncthreads() between them, or __syncwarp() if only one warp is involved.",
    ]


def test_a_missing_barrier_before_the_next_iterations_store():
    message = fault("rotate", counting(), 1, 0, block=(64,))
    assert f"reads tile[1] on {line('// take')}" in message
    assert f"writes tile[1] on {line('// fill')}" in message


@pytest.mark.parametrize(("distance", "sync"), [(0, 0), (1, 1), (16, 1), (8, 2)])
def test_lanes_in_order(distance, sync):
    assert run("swap", counting(64, "float16"), distance, sync) == [t ^ distance for t in range(64)]


@pytest.mark.parametrize(("distance", "sync"), [(1, 0), (32, 1), (16, 2), (1, 3)])
def test_syncwarp_orders_only_its_lanes_and_a_shuffle_none(distance, sync):
    message = fault("swap", counting(64, "float16"), distance, sync, block=(64,))
    assert message.startswith("a shared-memory race")
    assert "thread (0, 0, 0)" in message and f"thread ({distance}, 0, 0)" in message


def test_stores_race_only_if_they_disagree():
    values = np.full(64, 7, "int32")
    assert run("rivals", values) == [8] * 64
    values[40] = 9
    assert "thread (40, 0, 0) writes cell[0]" in fault("rivals", values, block=(64,))


def test_buffers_in_an_arena():
    assert run("reuse", counting(), 256, 63, shared=512) == list(range(63, -1, -1))
    options = {"block": (64,), "shared": 512}
    overlap = fault("reuse", counting(), 0, 63, **options)
    assert "early[" in overlap and "late[" in overlap and "share their bytes" in overlap
    beyond = fault("reuse", counting(), 256, 64, **options)
    assert "reads early[64]" in beyond and "early has 64 elements" in beyond
    outside = fault("reuse", counting(), 260, 63, **options)
    assert "takes 256 bytes from byte 260 of arena, which has 512" in outside


@pytest.mark.parametrize(
    ("mode", "title", "detail"),
    [
        (0, "a divergent barrier", f"{line('// others')}, but thread (40, 0, 0) has left"),
        (1, "a divergent barrier", f"(33, 0, 0) waits at __syncthreads on {line('// alone')}"),
        (2, "a divergent barrier", "thread (32, 0, 0) is there in another iteration"),
        (3, "a divergent warp-wide", f"(7, 0, 0) waits at __syncthreads on {line('// last')}"),
        (4, "a bad warp-wide", "thread (16, 0, 0) reaches __shfl_sync"),
    ],
)
def test_divergence(mode, title, detail):
    message = fault("barriers", mode, block=(64,))
    assert message.startswith(title) and detail in message


@pytest.mark.parametrize(
    ("space", "good", "bad", "title", "detail"),
    [
        (0, 9, 10, "an out-of-bounds", "writes A[10]"),
        (0, 0, -1, "an out-of-bounds", "writes A[-1]"),
        (0, 0, 2**31, "an out-of-bounds", "writes A[2147483648]"),
        (0, 0, 2**50, "an out-of-bounds", "writes an address in no global or shared buffer"),
        (1, 9, 12, "an out-of-bounds", "reads tile[12]"),
        (2, 9, 10, "an out-of-bounds", "writes own[10]"),
        (2, 0, -1, "an out-of-bounds", "writes own[-1]"),
        (3, 9, 10, "an out-of-bounds", "reads A[10]"),
        (9, 9, 10, "an out-of-bounds", "reads own[10]"),
        (10, 1, 2, "an out-of-bounds", "takes element 2 of an array"),
        (4, 4, 8, "an out-of-bounds", "reads A[8] to A[11]"),
        (5, 4, 8, "an out-of-bounds", "writes tile[8] to tile[11]"),
        (6, 4, 8, "an out-of-bounds", "writes own[8] to own[11]"),
        (4, 4, 2, "a misaligned", "reads A[2]"),
        (5, 4, 1, "a misaligned", "writes tile[1]"),
        (6, 4, 1, "a misaligned", "writes own[1]"),
        (7, 2, 3, "a misaligned", "writes A[3]"),
        (8, 1, 0, "an undefined division", "divides an integer by zero"),
    ],
)
def test_one_bad_access(space, good, bad, title, detail):
    emulate(SOURCE, "reach", counting(10), space, np.int64(good), grid=(2,))
    message = fault("reach", counting(10), space, np.int64(bad), grid=(2,))
    assert message.startswith(title)
    assert f'"reach", block (1, 0, 0): thread (5, 0, 0) {detail}' in message
    assert line(f"(space == {space})") in message


def test_an_array_is_no_better_aligned_than_declared():
    assert "tile itself is not aligned to 16 bytes" in fault("unaligned", counting(), 1)
    assert "own itself is not aligned to 16 bytes" in fault("unaligned", counting(), 0)


def test_more_local_memory_than_a_gpu_has():
    assert f"no room for vast on {line('float vast')}" in fault("hoard", counting(), 0)


def test_copies_that_were_waited_for():
    assert run("stages", counting(512), 1, 0, 1)[:256:4] == list(range(252, -1, -4))
    assert run("stages", counting(512), 1, 0, 3) == list(range(512))


@pytest.mark.parametrize(
    ("commits", "stage", "sync"),
    [(1, 1, 1), (1, 1, 3), (0, 0, 1), (1, 0, 2)],
    ids=["latest group", "own latest group", "no commit", "barrier before the wait"],
)
def test_copies_that_were_not(commits, stage, sync):
    message = fault("stages", counting(512), commits, stage, sync, block=(64,))
    assert message.startswith("an unfinished cp.async")
    assert line("// start") in message and line("// use") in message


def test_anothers_copy_needs_a_barrier_after_the_wait():
    assert fault("stages", counting(512), 1, 0, 0, block=(64,)).startswith("a shared-memory race")


@pytest.mark.parametrize(
    ("start", "size", "expected"), [(0, 16, [1, 2, 3, 4]), (4, 8, [5, 6, 0, 0]), (99, 0, [0] * 4)]
)
def test_a_short_source_is_filled_with_zeros(start, size, expected):
    b = np.ones(4, "float32")
    emulate(SOURCE, "ragged", counting(6) + 1, b, start, 0, size, block=(1,))
    assert b.tolist() == expected


@pytest.mark.parametrize(
    ("start", "to", "size", "detail"),
    [
        (4, 0, 12, "reads A[4] to A[6]"),
        (0, 4, 16, "copies to tile[4] to tile[7]"),
        (1, 0, 16, "is 4 bytes past one"),
        (0, 2, 16, "is 8 bytes past one"),
        (0, 0, 20, "copies 20 source bytes into 16"),
    ],
)
def test_a_bad_copy(start, to, size, detail):
    message = fault("ragged", counting(6), counting(4), start, to, size, block=(1,))
    assert detail in message and line("&A[from]") in message
