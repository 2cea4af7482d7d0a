"""Reductions whose ranges are loaded from tensors, or may be empty when the kernel runs."""

from functools import partial

import numpy as np
import pytest
from support import assert_round_trips

import tensorir
from tensorir import te
from tensorir.script import tir as T

n, m, d = te.var("n"), te.var("m"), te.var("d")


def assert_gives(func, *cases):
    """Each case is the inputs, followed by the expected output."""
    assert_round_trips(func)
    assert all("reads scan" in problem.message for problem in tensorir.check(func))
    scheduled = tensorir.auto_schedule(func).mod
    for run in partial(tensorir.interpret, func), tensorir.build(func), tensorir.build(scheduled):
        for *inputs, expected in cases:
            run(*inputs, output := np.full_like(expected, 77))
            np.testing.assert_allclose(output, expected, rtol=1e-5)


def numbers(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype("float32")


def product(A, B, name="C"):
    k = te.reduce_axis((0, A.shape[1]), "k")
    shape = A.shape[0], B.shape[1]
    return te.compute(shape, lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name)


def segment_sums(Ptr, X):
    def element(i):
        k = te.reduce_axis((Ptr[i], Ptr[i + 1]), "k")
        return te.sum(X[k], axis=k)

    return te.compute((Ptr.shape[0] - 1,), element, "Y")


@pytest.mark.parametrize("dtype", ["int32", "uint8", "uint64"])
def test_bounds_from_a_tensor(dtype):
    Ptr, X = te.placeholder((6,), dtype, "Ptr"), te.placeholder((n,), name="X")
    Y = segment_sums(Ptr, X)
    assert {*Y.op.input_tensors} == {Ptr, X}
    ptr, x = np.array([0, 0, 3, 2, 5, 5], dtype), numbers(5)
    expected = np.float32([x[ptr[i] : ptr[i + 1]].sum() for i in range(5)])
    assert_gives(te.create_prim_func([Ptr, X, Y]), (ptr, x, expected))


def test_an_inner_bound_is_not_loaded_for_an_empty_outer_range():
    Rows, Length = te.placeholder((3,), "int32", "Rows"), te.placeholder((2,), "int32", "Length")
    X = te.placeholder((2, 4), name="X")

    def element(i):
        row = te.reduce_axis((Rows[i], Rows[i + 1]), "row")
        col = te.reduce_axis((0, Length[row]), "col")
        return te.sum(X[row, col], axis=[row, col])

    func, x = te.create_prim_func([Rows, Length, X, te.compute((2,), element)]), numbers(2, 4)
    assert_gives(func, (np.int32([0, 2, 2]), np.int32([0, 3]), x, np.float32([x[1, :3].sum(), 0])))


@pytest.mark.parametrize(
    "steps",
    [
        lambda s, Ptr, Y: None,
        lambda s, Ptr, Y: s[Y].split(Y.op.reduce_axis[0], 2),
        lambda s, Ptr, Y: s.cache_read(Ptr, "local", Y),
        lambda s, Ptr, Y: s[Ptr].compute_inline(),
    ],
)
def test_bounds_from_a_temporary(steps):
    Half, X = te.placeholder((4,), "int32", "Half"), te.placeholder((6,), name="X")
    Ptr = te.compute((4,), lambda i: Half[i] * 2, "Ptr")
    Y, x = segment_sums(Ptr, X), numbers(6)
    s = te.create_schedule(Y.op)
    steps(s, Ptr, Y)
    expected = np.float32([x[:2].sum(), 0, x[2:].sum()])
    assert_gives(te.lower(s, [Half, X, Y]), (np.int32([0, 1, 1, 3]), x, expected))


def test_a_temporary_over_a_size_of_zero_is_its_start():
    X, k = te.placeholder((3, n), name="X"), te.reduce_axis((0, n))
    Sum = te.compute((3,), lambda i: te.sum(X[i, k], axis=k))
    Max = te.compute((3,), lambda i: te.max(X[i, k], axis=k, init=Sum[i] + i))
    Y = te.compute((3,), lambda i: Max[2 - i] + Sum[i] + 1)

    def case(x):
        start = x.sum(1, keepdims=True) + np.float32([[0], [1], [2]])
        return x, np.hstack([x, start]).max(1)[::-1] + x.sum(1) + 1

    assert_gives(te.create_prim_func([X, Y]), case(numbers(3, 0)), case(numbers(3, 5)))


def test_a_product_with_an_epilogue_keeps_its_tiles():
    A, B = te.placeholder((m, d), name="A"), te.placeholder((d, n), name="B")
    C = product(A, B)
    func = te.create_prim_func([A, B, te.compute(C.shape, lambda i, j: T.max(C[i, j] + 1, 0))])
    pairs = [(numbers(5, depth), numbers(depth, 30)) for depth in (0, 3)]
    assert_gives(func, *((a, b, np.maximum(a @ b + 1, 0)) for a, b in pairs))
    steps = {step.name for step in tensorir.auto_schedule(func).trace.insts}
    assert {"reverse_compute_inline", "vectorize", "parallel"} <= steps


def test_a_write_cache_over_a_size_of_zero():
    A, B = te.placeholder((4, d), name="A"), te.placeholder((d, 4), name="B")
    s = te.create_schedule((C := product(A, B)).op)
    s[s.cache_write(C, "local")].compute_at(s[C], C.op.axis[0])
    pairs = [(numbers(4, depth), numbers(depth, 4)) for depth in (0, 3)]
    assert_gives(te.lower(s, [A, B, C]), *((a, b, a @ b) for a, b in pairs))


def test_a_reader_whose_loops_imply_the_size_has_no_test():
    X, k = te.placeholder((m, n), name="X"), te.reduce_axis((0, n))
    Sum = te.compute((m,), lambda i: te.sum(X[i, k], axis=k))
    func = te.create_prim_func([X, te.compute((m, n), lambda i, j: X[i, j] / Sum[i])])
    assert "if" not in func.script()


def test_a_product_of_a_product_needs_a_copy_between_them():
    A, B = te.placeholder((2, d), name="A"), te.placeholder((d, 2), name="B")
    C, H = te.placeholder((2, 2), name="C"), product(A, B, "H")
    arguments = numbers(2, 0), numbers(0, 2), numbers(2, 2)
    func = te.create_prim_func([A, B, C, product(H, C, "Y")])
    assert "if_then_else" not in func.script()
    with pytest.raises(tensorir.KernelError, match=r"H reduces over an empty range.*copies H"):
        tensorir.build(func).apply(*arguments)
    func = te.create_prim_func([A, B, C, product(te.compute((2, 2), lambda i, j: H[i, j]), C)])
    assert_gives(func, (*arguments, np.zeros((2, 2), "float32")))


@pytest.mark.parametrize("reads_state", [False, True])
def test_the_parts_of_a_scan_over_a_size_of_zero(reads_state):
    X, k = te.placeholder((4, n), name="X"), te.reduce_axis((0, n))
    State = te.placeholder((4,), name="State")
    first = te.compute((1,), lambda _: te.sum(X[0, k], axis=k, init=5.0))
    rest = te.compute(
        (4,), lambda t: te.sum(X[t, k], axis=k, init=State[t - 1] if reads_state else 0.0)
    )

    def case(x):
        sums = x.sum(1) + np.float32([5, 0, 0, 0])
        return x, sums.cumsum() if reads_state else sums

    func = te.create_prim_func([X, te.scan(first, rest, State)])
    assert_gives(func, case(numbers(4, 0)), case(numbers(4, 3)))
