"""Bank conflicts and uncoalesced accesses, counted by the line."""

import numpy as np
import pytest
from support.gpu import emulate, needs_cxx, needs_nvrtc, nvrtc_ptx

from tensorir.simulate.cuda import Counts

pytestmark = needs_cxx

SOURCE = r"""
extern "C" __global__ void strided(unsigned char* A, int width, int stride) {
  __shared__ __align__(16) unsigned char tile[16384];
  int i = threadIdx.x * stride * width;
  if (width == 1) tile[i] = A[i];
  if (width == 4) *(unsigned*)&tile[i] = *(const unsigned*)&A[i];
  if (width == 8) *(uint2*)&tile[i] = *(const uint2*)&A[i];
  if (width == 16) *(uint4*)&tile[i] = *(const uint4*)&A[i];
}

static __device__ __forceinline__ float fetch(const float* from, int i) { return from[i]; }

extern "C" __global__ void transpose(const float* A, float* B, int pitch) {
  __shared__ __align__(16) float tile[1056];
  for (int row = threadIdx.y; row < 32; row += 2) {
    tile[row * pitch + threadIdx.x] = A[row * 32 + threadIdx.x];
  }
  __syncthreads();
  for (int column = threadIdx.y; column < 32; column += 2) {
    if (column >= 0) {
      float value = fetch(tile, threadIdx.x * pitch + column);
      B[column * 32 + threadIdx.x] = value;
    }
  }
}

extern "C" __global__ void uneven(float* A, int count) {
  for (int i = 0; i < count; ++i) {
    if ((threadIdx.x / 16 + i) % 3) A[i * 32 + threadIdx.x] = 1;
  }
}
"""


@needs_nvrtc
def test_the_text_is_cuda():
    assert "st.shared.v4" in nvrtc_ptx(SOURCE.replace("A[i];\n}", "A[i];\n  A[0] = tile[A[1]];\n}"))


@pytest.mark.parametrize(
    ("width", "stride", "conflicts", "uncoalesced"),
    [
        *[(4, 0, 0, 0), (4, 1, 0, 0), (4, 2, 1, 1), (4, 3, 0, 1), (4, 32, 31, 1), (4, 33, 0, 1)],
        *[(1, 1, 0, 0), (1, 4, 0, 1), (1, 8, 1, 1), (8, 1, 0, 0), (8, 2, 2, 1)],
        *[(16, 1, 0, 0), (16, 2, 4, 1), (16, 8, 28, 1), (16, 9, 0, 1)],
    ],
)
def test_one_request(width, stride, conflicts, uncoalesced):
    report = emulate(SOURCE, "strided", np.zeros(16384, "uint8"), width, stride)
    assert list(report.lines.values()) == [Counts(1, conflicts, 1, uncoalesced)]
    assert (report.bank_conflicts, report.uncoalesced_accesses) == (conflicts, uncoalesced)


def transposed(pitch):
    a, b = np.arange(1024, dtype="float32").reshape(32, 32), np.zeros((32, 32), "float32")
    report = emulate(SOURCE, "transpose", a, b, pitch, block=(32, 2))
    np.testing.assert_array_equal(b, a.T)
    return report


def test_a_part_of_the_source_is_asked_about():
    assert transposed(33).bank_conflicts == 0
    report = transposed(32)
    assert report.containing("fetch(tile") == Counts(32, 32 * 31, 0, 0)
    assert report.inside("for (int row") == Counts(32, 0, 32, 0)
    assert report.inside("for (int column") == Counts(32, 32 * 31, 32, 0)
    assert report.inside("void transpose") == Counts(64, 32 * 31, 64, 0)
    assert report.inside("void strided") == Counts()
    for ask in (report.containing, report.inside):
        with pytest.raises(ValueError, match='no "while" in the source'):
            ask("while")


def test_the_summary_shows_the_wasteful_lines():
    assert str(transposed(32)).split("\n") == [
        "1 launch",
        "shared memory: 64 requests, 992 bank conflicts",
        "global memory: 64 requests, 0 uncoalesced",
        "  conflicts uncoalesced   line",
        "        992           0     21 | float value = fetch(tile, threadIdx.x * pitch + column);",
    ]


def test_lanes_that_skip_iterations_meet_again():
    report = emulate(SOURCE, "uneven", np.zeros((3000, 32), "float32"), 3000)
    assert (report.global_requests, report.uncoalesced_accesses) == (3000, 0)
