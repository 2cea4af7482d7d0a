"""Arguments, the check of a result, and a program's features."""

import numpy as np
import pytest
from auto.tuning.kit import DOUBLE

import tensorir
from tensorir.auto.cost.machine import Machine
from tensorir.auto.tuning.arguments import Expectation, make_arguments
from tensorir.auto.tuning.features import features_of
from tensorir.ir import DType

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
    a, b, *_ = arguments = make_arguments(func, {"n": 5, "on": 1}, None)
    tensorir.build(func)(*arguments)
    assert a.shape == (5, 10) and a[0, 0] == b[3, 3] and b.min() < 0


def test_rounding_passes_and_a_wrong_cell_does_not():
    want = np.array([100, 0, np.nan, np.inf], np.float32)
    expected = Expectation("C", DType("float32"), want, has_floats=True)
    assert expected.difference(want + np.float32(0.001)) == ""
    for cell in range(4):
        got = want.copy()
        got[cell] = 1
        assert expected.difference(got).startswith(f"C[{cell}] is 1.0")


@pytest.mark.parametrize("has_floats", [False, True])
def test_integers_are_exact_unless_they_may_have_been_rounded(has_floats):
    want = np.arange(4000)
    expected = Expectation("Q", DType("int64"), want, has_floats)
    assert bool(expected.difference(want + (want == 7))) != has_floats
    assert expected.difference(want + (want < 100))


def test_features_tell_schedules_apart():
    def features(steps):
        sch = tensorir.Schedule(tensorir.parse(DOUBLE.replace("64", "1024")))
        steps(sch, *sch.get_loops("B"))
        machine = Machine(tensorir.Target(), cores=2, l1=32 << 10, l2=512 << 10)
        return features_of(sch.mod["main"], sch.trace, machine)

    plain = features(lambda sch, i, j: None)
    swapped = features(lambda sch, i, j: sch.reorder(j, i))
    assert swapped["operations"] == plain["operations"]
    assert swapped["strided"] > plain["strided"] == 0
    assert swapped["traffic_l1"] == pytest.approx(plain["traffic_l1"] + 4, abs=0.01)  # 16 to a line
    vector = features(lambda sch, i, j: sch.vectorize(sch.split(j, [None, 16])[1]))
    assert vector["instructions"] < plain["instructions"] and vector["scalar"] == 0
    threaded = features(lambda sch, i, j: sch.parallel(i))
    assert threaded["instructions_per_core"] == pytest.approx(plain["instructions"] - 1, abs=0.01)
