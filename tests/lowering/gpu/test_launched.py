"""Global memory in kernels that are written with `T.launch_thread`."""

import numpy as np
import pytest
from lowering.gpu.programs import assert_refused, kernel, source
from support.gpu import each_dialect, runner


def launched(body, blocks=1):
    head = f'b = T.launch_thread("blockIdx.x", {blocks})\nt = T.launch_thread("threadIdx.x", 64)\n'
    return kernel(head + body, A="128: int32", B="128: int32")


A = np.arange(128, dtype="int32")


@each_dialect
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("A[t] = A[t] * 2\nB[t] = A[63 - t]", 2 * A[63::-1]),
        ("B[0] += A[t]", [2016] + [0] * 63),
        ("A[t] = A[63 - t]\nB[t] = A[t]", A[63::-1]),
        ("for k in range(3):\n A[t] = A[(t + 1) % 64]\nB[t] = A[t]", np.roll(A[:64], -3)),
    ],
)
def test_threads_pass_values_through_global_memory(target, body, expected):
    runner(launched(body), target)(A.copy(), b := np.zeros(128, "int32"))
    np.testing.assert_array_equal(b[:64], expected)


@pytest.mark.parametrize(
    "body",
    [
        "B[b] = B[b] * 3 + A[b * 64 + t]",
        "for k in range(2):\n B[b] += A[t]\n if A[t] == 0:\n  break",
        "B[t] += 1",
        "B[t] = A[b * 64 + t]",
        "A[b * 64 + t] = 1\nB[b * 64 + t] = A[127 - b * 64 - t]",
        "if b == 0:\n A[t] = 1\nB[b * 64 + t] = A[t]",
    ],
)
def test_a_provable_race_is_refused(body):
    assert_refused(launched(body, 2), r"share [AB]")


@pytest.mark.parametrize(
    "body",
    [
        "B[0] = A[0]",
        "B[b] = A[b]",
        "A[t] = t\nB[b * 64 + t] = A[t]",
        "if t == 0:\n for k in range(64):\n  B[b] = B[b] * 3 + A[b * 64 + k]",
        "for k in range(A[t]):\n B[A[b * 64 + t]] += k",
        'T.call_extern("int32", "atomicAdd", T.address_of(B[0]), A[t])',
    ],
)
def test_other_kernels_get_no_barrier(body):
    assert "__syncthreads" not in source(launched(body, 2))
