"""Functions that pass each other buffers of symbolic size."""

import textwrap

import numpy as np
import pytest

import tensorir
from tensorir import TensorIRError

MODULE = """
@I.ir_module
class M:
    @T.prim_func
    def main(A: T.Buffer(("n", 4), "int32"), B: T.Buffer(("m", 4), "int32")):
{}

    @T.prim_func(private=True)
    def twice(X: T.Buffer(("r", 4), "int32"), Y: T.Buffer(("r", 4), "int32")):
        r = T.int64()
        Middle = T.alloc_buffer((r, 4), "int32")
        M.add(X, Middle)
        M.add(Middle, Y)

    @T.prim_func
    def add(X: T.Buffer(("r", "c"), "int32"), Y: T.Buffer(("r", "c"), "int32")):
        for i, j in T.grid(*X.shape):
            with T.block("add"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = X[vi, vj] + 1

    @T.prim_func(private=True)
    def total(X: T.Buffer(("k",), "int32", strides=("s",), offset_factor=1)) -> T.int32:
        t = 0
        for i in range(X.shape[0]):
            t += X[i]
        return t

    @T.prim_func(private=True)
    def dot(X: T.Buffer(("k",), "int32"), Y: T.Buffer(("k * 2",), "int32")) -> T.int32:
        return X[X.shape[0] - 1] * Y[Y.shape[0] - 1]

    @T.prim_func(private=True)
    def corner(X: T.Buffer(("r", "c"), "int32", strides=("s", 1))):
        X[X.shape[0] - 1, X.shape[1] - 1] = 9
"""
A = np.arange(12, dtype="int32").reshape(3, 4)
ZEROS = [0] * 4


def module(body):
    return tensorir.parse(MODULE.format(textwrap.indent(body, " " * 8)))


def runners(mod):
    yield lambda *arrays: tensorir.interpret(mod, *arrays)
    yield lambda *arrays: tensorir.build(mod)(*arrays)
    yield lambda *arrays: tensorir.interpret(tensorir.parse(tensorir.lower(mod).script()), *arrays)


def head(buffer, rows):
    return f'{buffer}1 = T.decl_buffer(({rows}, 4), "int32", data={buffer}.data)\n'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("M.add(A, B)", A + 1),
        ("M.twice(A.data, B.data)", A + 2),
        (head("A", "n - 1") + head("B", "m - 1") + "M.add(A1, B1)", [*(A[:2] + 1), ZEROS]),
        (head("A", 1) + head("B", 1) + "M.add(A, B)", A + 1),
        (head("B", 1) + "M.add(T.address_of(A[2, 0]), B1)", [A[2] + 1, ZEROS, ZEROS]),
        ("M.add(A.data, B.data, 1, 2)", [[1, 2, 0, 0], ZEROS, ZEROS]),
        ("B[0, 0] = M.total(T.address_of(A[n - 1, 0]))", [[38, 0, 0, 0], ZEROS, ZEROS]),
        (
            'X = T.decl_buffer((n,), "int32", data=A.data, strides=(4,), elem_offset=1)\n'
            "B[0, 0] = M.total(X)",
            [[15, 0, 0, 0], ZEROS, ZEROS],
        ),
        (
            "X = A.view(n * 2)\nY = A.view(m * 4)\nB[0, 0] = M.dot(X, Y)",
            [[55, 0, 0, 0], ZEROS, ZEROS],
        ),
        (
            "with T.block():\n  V = T.match_buffer(B[1:m, 0:4], (m - 1, 4))\n  M.corner(V)",
            [ZEROS, ZEROS, [0, 0, 0, 9]],
        ),
        (
            "with T.block():\n  s = T.int32()\n"
            "  V = T.match_buffer(B[0:2, 1:3], (2, 2), strides=(s, 1), offset_factor=1)\n"
            "  M.corner(V)",
            [ZEROS, [0, 0, 9, 0], ZEROS],
        ),
    ],
)
def test_sizes_are_passed(body, expected):
    mod = module(body)
    tensorir.assert_structural_equal(mod, tensorir.parse(mod.script()))
    for run in runners(mod):
        run(A, b := np.zeros_like(A))
        np.testing.assert_array_equal(b, expected)


def test_a_scheduled_callee_that_is_also_public():
    sch = tensorir.Schedule(module("M.twice(A, B)"))
    sch.work_on("add")
    sch.parallel(sch.get_loops("add")[0])
    kernel = tensorir.build(sch.mod)
    kernel(A, b := np.zeros_like(A))
    np.testing.assert_array_equal(b, A + 2)
    np.testing.assert_array_equal(kernel["add"].apply(A.T.copy()), A.T + 1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("M.add(A, B)", "passes B as Y .* the size of axis 0 is not r"),
        ("X = A.view(n)\nY = B.view(m)\nB[0, 0] = M.dot(X, Y)", r"axis 0 is not k \* 2"),
        ("X = A.view(4, 3)\nM.twice(X, X)", "the size of axis 1 is not 4"),
        ("X = A.view('float32')\nM.add(X, B)", "one holds float32"),
        (head("A", "n - 5") + "M.corner(A1)", "out of range"),
        (head("A", 1) + "M.corner(A.data)", "cannot infer the size r"),
        ("M.corner(T.address_of(A[1, 1]))", "cannot infer the size r"),
        ("M.add(T.address_of(A[1, 0]), B)", "does not fit|outside|out of bounds"),
        ("M.add(A, B, 1)", "takes"),
        (
            "with T.block():\n  V = T.match_buffer(B[0:2, 0:2], (2, 2))\n  M.add(V, V)",
            "the stride of axis 0 is not c",
        ),
    ],
)
def test_sizes_that_do_not_fit(body, cause):
    for run in [*runners(module(body))][:2]:
        with pytest.raises(TensorIRError, match=cause):
            run(A.copy(), np.zeros((4, 4), "int32"))
