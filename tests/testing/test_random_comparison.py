"""Random arguments, and the comparison of results."""

import numpy as np
import pytest

import tensorir
from tensorir.ir import DType
from tensorir.testing.arguments import Integers, random_arguments
from tensorir.testing.compare import Expectation

LAYOUTS = """
@T.prim_func
def main(a: T.handle, b: T.handle, V: T.Buffer((4,), "float32x4"), H: T.Buffer((), "bfloat16"), n: T.int32, on: T.bool):
    stride = T.int32()
    A = T.match_buffer(a, (n, 2 * n), "float32", strides=(stride, 1), offset_factor=4)
    B = T.match_buffer(b, (4, 4), "int8", strides=(1, 16), align=128)
    if on:
        A[0, 0] = T.float32(B[3, 3])
"""


def test_a_kernel_accepts_the_arguments_that_are_made_for_it():
    func = tensorir.parse(LAYOUTS)["main"]
    a, b, *_ = arguments = random_arguments(func, {"n": 5, "on": 1}, Integers())
    tensorir.build(func)(*arguments)
    assert a.shape == (5, 10) and a[0, 0] == b[3, 3] and b.min() < 0


def test_rounding_passes_and_a_wrong_cell_does_not():
    want = np.array([100, 0, np.nan, np.inf], np.float32)
    expected = Expectation("C", DType("float32"), want, normwise=True)
    assert expected.difference(want + np.float32(0.001)) == ""
    for cell in range(4):
        got = want.copy()
        got[cell] = 1
        assert expected.difference(got).startswith(f"C[{cell}] is 1.0")


@pytest.mark.parametrize("has_floats", [False, True])
def test_integers_are_exact_unless_they_may_have_been_rounded(has_floats):
    want = np.arange(4000)
    expected = Expectation("Q", DType("int64"), want, is_rounded=has_floats)
    assert bool(expected.difference(want + (want == 7))) != has_floats
    assert expected.difference(want + (want < 100))


STRIDED = """
@T.prim_func
def main(a: T.handle, b: T.handle):
    A = T.match_buffer(a, (3, 4), "int32", strides=({}, 1))
    B = T.match_buffer(b, (3, 4), "int32", strides=(1, 5), align=256)
    for i, j in T.grid(3, 4):
        B[i, j] = A[i, j] * {}
"""


@pytest.mark.parametrize("stride", [6, -6])
def test_programs_with_declared_strides_can_be_compared(stride):
    doubled, tripled = (tensorir.parse(STRIDED.format(stride, factor)) for factor in (2, 3))
    tensorir.assert_equivalent(doubled, doubled)
    with pytest.raises(AssertionError, match=r"B\[0, \d\] is"):
        tensorir.assert_equivalent(doubled, tripled)


def test_only_the_normwise_tolerance_hides_an_error_in_a_small_element():
    want, got = np.float32([1000, 0.5]), np.float32([1000, 0.6])
    assert Expectation("C", DType("float32"), want).difference(got).startswith("C[1] is 0.6")
    assert Expectation("C", DType("float32"), want, normwise=True).difference(got) == ""
