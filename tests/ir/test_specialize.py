"""Fixing sizes and scalar parameters."""

import numpy as np
import pytest

import tensorir

GENERAL = """
@T.prim_func
def main(a: T.handle, b: T.handle, scale: T.float32, shift: T.int8):
    n, m = T.int32(), T.int32()
    A = T.match_buffer(a, (n, m), "float32")
    B = T.match_buffer(b, (n, m + 1, 2), "float32")
    Scaled = T.alloc_buffer((n, m), "float32")
    for i, j in T.grid(n, m):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            Scaled[vi, vj] = A[vi, vj] * scale
            B[vi, vj + 1, 0] = Scaled[vi, vj] + T.Cast("float32", shift)
"""

FIXED = """
@T.prim_func
def main(A: T.Buffer((4, 6), "float32"), B: T.Buffer((4, 7, 2), "float32"), shift: T.int8):
    Scaled = T.alloc_buffer((4, 6), "float32")
    for i, j in T.grid(4, 6):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            Scaled[vi, vj] = A[vi, vj] * T.float32(0.5)
            B[vi, vj + 1, 0] = Scaled[vi, vj] + T.Cast("float32", shift)
"""

general = tensorir.parse(GENERAL)["main"]
A, B, scale, _ = general.params


@pytest.mark.parametrize(
    "values",
    [
        {"n": 4, "m": 6, "scale": 0.5},
        {A.shape[0]: np.int64(4), A.shape[1]: 6, scale: np.float32(0.5)},
        {"A": (4, 6), "scale": 0.5},
        {A: np.zeros((4, 6)), B: [4, 7, 2], scale: 0.5},
        {A: tensorir.parse(FIXED)["main"].params[0], scale: 0.5},
    ],
    ids=["names", "variables", "shape", "array", "buffer"],
)
def test_ways_to_give_values(values):
    tensorir.assert_structural_equal(general.specialize(values), tensorir.parse(FIXED)["main"])


def test_sizes_can_be_fixed_one_at_a_time():
    partly = general.specialize({"m": 6})
    assert str(partly.params[1].shape) == "(n, 7, 2)"
    fixed = partly.specialize({"n": 4, "scale": 0.5})
    tensorir.assert_structural_equal(fixed, tensorir.parse(FIXED)["main"])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"scal": 1}, 'no parameter or size scal\n  Did you mean "scale"'),
        ({tensorir.ir.Var("n"): 1}, "no parameter or size n"),
        ({"n": "4"}, "n needs a number, but got str"),
        ({"n": -1}, "the size n cannot be -1"),
        ({"n": 2.5}, "2.5 does not fit in int32"),
        ({"shift": 200}, "200 does not fit in int8"),
        ({"A": (4, 6), "n": 5}, "n cannot be both 4 and 5"),
        ({"A": (4,)}, "A needs a shape of 2 sizes"),
        ({"A": 4}, "A needs a shape of 2 sizes"),
        ({"B": (4, 7, 3), "m": 6}, "B has a size of 2, not 3"),
        ({"A": (4, 6), "B": (4, 9, 2)}, "B has a size of 7, not 9"),
        ({"B": (4, 7, 2)}, r"m \+ 1 of B still has unknown variables"),
    ],
)
def test_refusals(values, cause):
    with pytest.raises(tensorir.ScriptError, match=cause):
        general.specialize(values)
