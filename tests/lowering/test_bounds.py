import numpy as np
import pytest

import tensorir
from tensorir import BuildError, KernelError

EIGHT = 'A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")'
ANY = 'A: T.Buffer(("n",), "float32"), B: T.Buffer(("m",), "float32")'
GATHER = EIGHT + ', Pick: T.Buffer((8,), "int32")'


def ones(*sizes):
    return [np.ones(size, np.float32) for size in sizes]


@pytest.mark.parametrize(
    ("parameters", "body", "cause"),
    [
        (EIGHT, "for i in range(8):\n  B[i] = A[i + 1]", r"reads A\[8\] at \(i=7\)"),
        (EIGHT, "for i in range(8):\n  B[i - 1] = A[i]", r"writes B\[-1\] at \(i=0\)"),
        (EIGHT, "B[6:10] = A[0:4]", r"writes B\[[89]\]"),
        (ANY, "for i in range(A.shape[0]):\n  A[i] = A[i + 1]", r"reads A\[\d+\]"),
        (EIGHT, "with T.block('b'):\n  V = T.match_buffer(A[0:4], (4,))\n  B[0] = V[5]", r"V\[5\]"),
        (EIGHT, "V = T.decl_buffer((9,), data=A.data)\nV[0] = 1.0", "V does not fit"),
    ],
)
def test_what_is_proved_outside_does_not_build(kernel, parameters, body, cause):
    with pytest.raises(BuildError, match=cause):
        tensorir.build(kernel(parameters, body))


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(8):\n  B[i] = T.if_then_else(i > 0, A[i - 1], 0.0)",
        "for i in range(8):\n  if i < 7 and A[i + 1] > 0:\n    B[i] = 1.0",
        "for i in range(8):\n  B[i] = A[Pick[i] % 8]",
        "for i in range(8):\n  B[i] = A[T.min(T.max(Pick[i], 0), 7)]",
        "for i in range(8):\n  p = Pick[i]\n  if 0 <= p < 8:\n    B[i] = A[p]",
        "for i in range(16):\n  if i % 2 == 0:\n    B[i // 2] = A[7 - i // 2]",
    ],
)
def test_what_is_proved_inside_is_not_checked(kernel, body):
    assert "check_bounds" not in tensorir.lower(kernel(GATHER, body)).script()


@pytest.mark.parametrize("loop", ["range", "T.parallel", "T.vectorized", "T.unroll"])
@pytest.mark.parametrize("stray", [8, -1, 2**31 - 1])
def test_a_gather_is_checked_as_it_runs(kernel, loop, stray):
    gather = tensorir.build(kernel(GATHER, f"for i in {loop}(8):\n  B[i] = A[Pick[i]]"))
    a, b, pick = np.arange(8, dtype=np.float32), *ones(8), np.arange(8, dtype=np.int32)[::-1].copy()
    gather(a, b, pick)
    np.testing.assert_array_equal(b, a[::-1])
    pick[5] = stray
    with pytest.raises(KernelError, match="index into A is out of bounds"):
        gather(a, b, pick)


def test_checks_can_be_turned_off(kernel):
    mod = kernel(GATHER, "for i in range(8):\n  B[i] = A[Pick[i]]")
    assert "check_bounds" in tensorir.lower(mod).script()
    assert "check_bounds" not in tensorir.lower(mod, check_bounds=False).script()


def test_an_access_that_some_sizes_allow_is_checked_as_it_runs(kernel):
    copy = tensorir.build(kernel(ANY, "for i in range(A.shape[0]):\n  B[i] = A[i]"))
    copy(*ones(3, 5))
    with pytest.raises(KernelError, match="index into B"):
        copy(*ones(5, 3))


def test_each_lane_of_a_vector_is_checked(kernel):
    copy = tensorir.build(kernel(ANY, "B[0:4] = A[2:6]"))
    copy(*ones(6, 4))
    with pytest.raises(KernelError, match="index into A"):
        copy(*ones(5, 4))


def test_a_buffer_too_small_for_the_function_that_it_is_passed_to():
    mod = tensorir.parse("""
        @I.ir_module
        class Module:
            @T.prim_func(private=True)
            def fill(X: T.Buffer((16,), "float32")):
                for i in range(16):
                    X[i] = 1.0

            @T.prim_func
            def main(A: T.Buffer((8,), "float32")):
                Module.fill(A.data)
    """)
    with pytest.raises(BuildError, match="argument 1 of fill does not fit in the memory of A"):
        tensorir.build(mod)
