"""`te.compute` and `create_prim_func`."""

import math

import numpy as np
import pytest
from support import assert_matches_numpy
from te import definitions

import tensorir
from tensorir import TensorIRError, te
from tensorir.script import tir as T


def _convolution(x, w):
    return np.einsum(
        "hwrs,rs->hw", np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 3)), w
    )


REFERENCES = {
    "add": lambda a, b: [a + b],
    "matmul": lambda a, b: [a @ b],
    "padded_convolution": lambda x, w: [_convolution(x, w)],
    "softmax": lambda x: [np.exp(x) / np.exp(x).sum(1, keepdims=True)],
    "argmax": lambda x: [x.argmax(1), x.max(1)],
    "diagonal": lambda a: [np.where(np.eye(4), a % 3, -a.T)],
    "scaled_total": lambda a, factor: [a[2:].sum() * factor],
}


def assert_gives(parameters, reference):
    count = reference.__code__.co_argcount

    def write(*arguments):
        for output, value in zip(arguments[count:], reference(*arguments[:count]), strict=True):
            output[...] = value

    func = te.create_prim_func(parameters)
    assert all("not commutative" in problem.message for problem in tensorir.check(func))
    assert_matches_numpy(func, write)


@pytest.mark.parametrize("name", REFERENCES)
def test_definitions(name):
    assert_gives(getattr(definitions, name)(te), REFERENCES[name])


def test_the_blocks_are_named_as_in_tvm_and_can_be_scheduled():
    func = te.create_prim_func(definitions.softmax(te))
    names = [block.name for block in tensorir.Schedule(func).get_child_blocks("root")]
    assert names == ["compute", "compute_1", "compute_2", "compute_3"]
    tensorir.assert_equivalent(func, tensorir.auto_schedule(func).mod)


def test_operators():
    A = te.placeholder((12,), "int32", "A")

    def element(i):
        is_chosen = (i % 2 == 0) & ~(A[i] > 3) | (np.int64(7) == i)
        half = T.float32(0.5) * (~A[te.indexdiv(i, 2)]).astype(np.float32)
        return te.if_then_else(is_chosen, te.max(half, -2.0, te.sum(i, 1) - 9), 1 - A[11 - i])

    i = np.arange(12)
    chosen = lambda a: (i % 2 == 0) & (a <= 3) | (i == 7)  # noqa: E731
    assert_gives(
        [A, te.compute(24 / 2, element)],
        lambda a: [
            np.where(chosen(a), np.maximum(np.maximum(0.5 * ~a[i // 2], -2), i - 8), 1 - a[::-1])
        ],
    )


def test_a_reduction_with_a_condition_a_start_and_a_range_that_moves():
    A = te.placeholder((7,), name="A")

    def element(i):
        k = te.reduce_axis((0, i + 1), "k")
        return te.sum(A[k], axis=k, where=A[k] > 0, init=A[i])

    assert_gives([A, te.compute((7,), element)], lambda a: [a + np.cumsum(np.maximum(a, 0))])


@pytest.mark.parametrize(
    ("reducer", "reference"),
    [
        (te.sum, sum),
        (te.min, lambda terms: min(terms, default=2**31 - 1)),
        (lambda x, axis: te.max(x, axis=axis, init=-5), lambda terms: max([-5, *terms])),
    ],
)
@pytest.mark.parametrize("bounds", [lambda i: (0, i), lambda i: (i + 2, 5), lambda i: (3, 3)])
def test_an_empty_reduction_is_its_identity(reducer, reference, bounds):
    A = te.placeholder((5,), "int32", "A")

    def element(i):
        k = te.reduce_axis(bounds(i), "k")
        return reducer(A[k], axis=k)

    expected = lambda a: [[reference(a[slice(*bounds(i))]) for i in range(5)]]  # noqa: E731
    assert_gives([A, te.compute((5,), element)], expected)


def test_a_reduction_whose_first_inner_range_is_empty():
    A, row = te.placeholder((4, 4), "int32", "A"), te.reduce_axis((0, 4), "row")
    col = te.reduce_axis((0, row), "col")
    total = te.compute((), lambda: te.sum(A[row, col], axis=[row, col]))
    assert_gives([A, total], lambda a: [np.tril(a, -1).sum()])


def test_a_reduction_over_a_symbolic_size_of_zero():
    n = te.var("n")
    A, k = te.placeholder((2, n), name="A"), te.reduce_axis((0, n))
    sums = te.compute((2,), lambda i: te.sum(A[i, k], axis=k))
    shares = te.compute((2, n), lambda i, j: A[i, j] / sums[i])
    empty = np.zeros((2, 0), "float32")
    assert tensorir.build(te.create_prim_func([A, shares])).apply(empty).shape == (2, 0)
    func = te.create_prim_func([A, sums])
    for program in func, tensorir.auto_schedule(func).mod:
        tensorir.build(program)(empty, out := np.ones(2, "float32"))
        assert out.tolist() == [0, 0]
    tensorir.lower(tensorir.auto_schedule(func, "cuda").mod, "cuda")


def test_a_sum_of_conditions_counts_them():
    A, k = te.placeholder((50,), name="A"), te.reduce_axis((0, 50))
    assert_gives([A, te.compute((), lambda: te.sum(A[k] > 0, axis=k))], lambda a: [(a > 0).sum()])


def test_a_reduction_over_no_axes_is_its_term():
    A = te.placeholder((3,), "int32", "A")
    B = te.compute((3,), lambda i: te.sum(A[i], axis=[]) + te.max(A[i], axis=(), init=1))
    assert_gives([A, B], lambda a: [a + np.maximum(a, 1)])


def test_a_condition_as_an_index_and_a_tensor_as_its_element():
    A, S = te.placeholder((2,), "int32", "A"), te.placeholder((), "int32", "S")
    B = te.compute((4,), lambda i: S * A[i < 2] - te.max(S, 1) + (i == S) + (2 - S) * (A[0] > S))
    i = np.arange(4)
    assert_gives(
        [A, S, B],
        lambda a, s: [s * a[(i < 2) * 1] - max(s, 1) + (s == i) + (2 - s) * (a[0] > s)],
    )


def test_several_results():
    A = te.placeholder((5,), name="A")
    assert_gives([A, *te.compute((5,), lambda i: (A[i] + 1, A[i] * 2))], lambda a: [a + 1, a * 2])


def test_a_long_chain():
    last = first = te.placeholder((2,), name="A")
    for _ in range(1500):
        last = te.compute((2,), lambda i, before=last: before[i] + 1)
    assert len(te.create_prim_func([first, last]).body[0].body) == 1500


A, K = te.placeholder((4, 4), name="A"), te.reduce_axis((0, 4), "k")


def build_from(element, parameters=(A,)):
    return te.create_prim_func([*parameters, te.compute((4,), element, "B")])


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (
            lambda: build_from(lambda i, j: A[i, j]),
            r"B has 1 axes, but its function takes \(i, j\)",
        ),
        (lambda: build_from(lambda i: A[i] + 1), "A has 2 axes, but is indexed by 1"),
        (lambda: build_from(lambda i: A[i]), "A has 2 axes, but is indexed by 1"),
        (lambda: build_from(lambda i: A[i, i, i]), "A has 2 axes, but is indexed by 3"),
        (lambda: build_from(lambda i: A[i, 0.5]), "must be an integer"),
        (lambda: build_from(lambda i: A[i, i / 2]), "divides integers"),
        (lambda: build_from(lambda i: A[i, K]), "k is never bound to a value"),
        (lambda: build_from(lambda i: te.sum(A[i, K], K) / 4), "part of a larger expression"),
        (lambda: build_from(lambda i: te.exp(te.sum(A[i, K], K))), "whole body of a te.compute"),
        (lambda: build_from(lambda i: te.sum(A[i, i], i)), "axes from te.reduce_axis"),
        (lambda: build_from(lambda i: te.sum(A[i, i], axis=i)), "axes from te.reduce_axis"),
        (lambda: build_from(lambda i: A[i, i] if i > 1 else 0.0), "no truth value"),
        (lambda: build_from(lambda i: te.sum(A[i, K] if i != K else 0.0, K)), "no truth value"),
        (lambda: build_from(lambda i: math.exp(A[i, i])), "such as te.exp"),
        (lambda: build_from(lambda i: A), "Index it"),
        (lambda: build_from(lambda i: A[i, i], ()), "A is read, but is not among the parameters"),
        (lambda: build_from(lambda i: A[i, i], (A, A)), "A is listed twice"),
        (lambda: te.create_prim_func([te.placeholder((te.var("n") * 2,))]), "n is never bound"),
        (lambda: te.placeholder((10 / 4,)), "must be an integer or"),
        (lambda: te.placeholder((4,), "flaot32"), "unknown type"),
        (lambda: te.max(A[0, 0], 0.0, where=A[0, 1] > 0), "or only values to combine"),
        (lambda: te.sum(A[0, K], A[1, K], axis=K), "or only values to combine"),
        (lambda: te.reduce_axis((0, A[0, 0])), r"must be an integer, but A\[0, 0\] is float32"),
        (lambda: te.placeholder((A[0, 0].astype("int32"),)), "an expression of te.var"),
        (lambda: build_from(lambda i: T.exp(te.sum(A[i, K], K))), "part of a larger expression"),
        (lambda: build_from(lambda i: 2 ** te.sum(A[i, K], K)), "part of a larger expression"),
        (lambda: build_from(lambda i: T.exp(A)), "Index it"),
        (lambda: build_from(lambda i: T.exp(A[i])), "A has 2 axes, but is indexed by 1"),
        (lambda: build_from(lambda i: T.Broadcast(A[i, i], 4)), "must have a scalar type"),
        (lambda: build_from(lambda i: T.int32(A[i, i]) / 2), "divides integers"),
        (lambda: build_from(lambda i: 1 if T.abs(A[i, i]) == 1 else 0), "no truth value"),
        (lambda: te.reduce_axis(4), "must be a pair"),
        (lambda: te.exp(A[0, 0], 1), "exp takes 1 argument"),
        (lambda: te.if_then_else(A[0, 0] > 0), "te.if_then_else is given the wrong"),
    ],
)
def test_mistakes(mistake, cause):
    with pytest.raises(TensorIRError, match=cause):
        mistake()


def test_min_of_indices_and_python_operators():
    X, r = te.placeholder((4, 4), name="X"), te.reduce_axis((0, 4))
    Y = te.compute((4,), lambda i: te.sum(abs(X[i, te.min(i, r)]) ** 2, axis=r))
    x = np.random.randn(4, 4).astype("float32")
    expected = [sum(x[i, min(i, r)] ** 2 for r in range(4)) for i in range(4)]
    kernel = te.build(te.create_schedule(Y.op), [X, Y], "llvm", name="squares")
    np.testing.assert_allclose(kernel["squares"].apply(x), expected, rtol=1e-5)
