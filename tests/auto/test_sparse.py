"""Auto-scheduled CSR products, on arrays that lie next to inaccessible pages."""

import functools
import itertools

import numpy as np
import pytest
import sparse
from support.guarded import guarded

import tensorir

LENGTHS = {
    "no rows": [],
    "no entries": [0] * 40,
    "each short length": [*range(30)],
    "a few long rows": [900, 301, *[1, 0, 2] * 200],
}


@functools.cache
def kernel(name):
    target = "llvm -num-cores=4"
    return tensorir.build(tensorir.auto_schedule(getattr(sparse, name), target).mod)


def operands(lengths, *width):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    starts = np.int32([0, *np.cumsum(lengths)])
    columns = rng.integers(0, 50, starts[-1], "int32")
    values, x = (np.float32(rng.integers(-4, 5, shape)) for shape in (starts[-1], (50, *width)))
    return [starts, columns, values, x, np.full((len(lengths), *width), np.nan, "float32")]


def run(arrays):
    arrays = [*map(guarded, arrays)]
    kernel("spmm" if arrays[-1].ndim > 1 else "spmv")(*arrays)
    return arrays[-1]


def product(starts, columns, values, x, y):
    rows = [values[a:b] @ x[columns[a:b]] for a, b in itertools.pairwise(starts)]
    return np.reshape(rows, y.shape)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_products(lengths):
    for width in (), *((n,) for n in (0, 1, 7, 8, 24, 57, 64, 65, 191)):
        arrays = operands(LENGTHS[lengths], *width)
        np.testing.assert_array_equal(run(arrays), product(*arrays), f"width {width}")


@pytest.mark.parametrize(
    ("name", "words"), [("spmv", "with partial sums"), ("spmm", "with sums in registers")]
)
def test_rows_are_vectorized_and_balanced(name, words):
    said = kernel(name).explain()
    assert words in said
    assert "equal shares of the entries" in said


@pytest.mark.parametrize("width", [(), (3,), (72,)])
def test_starts_that_decrease_give_empty_rows(width):
    arrays = operands([20] * 100, *width)
    arrays[0][:] = np.random.default_rng(1).permutation(arrays[0])
    np.testing.assert_array_equal(run(arrays), product(*arrays))


@pytest.mark.parametrize("width", [(), (3,), (72,)])
@pytest.mark.parametrize(
    ("array", "position", "value", "named"),
    [(1, 37, 50, "X"), (1, -1, -1, "X"), (0, -1, 2001, "Values|Columns"), (0, 0, -1, "Values|Col")],
)
def test_a_bad_index_is_reported(width, array, position, value, named):
    arrays = operands([20] * 100, *width)
    arrays[array][position] = value
    with pytest.raises(tensorir.KernelError, match=f"({named}).* out of bounds"):
        run(arrays)


def test_the_checked_copy_of_a_row_keeps_its_inner_sums():
    func = tensorir.parse("""
@T.prim_func
def main(P: T.Buffer((2,), "int32"), V: T.Buffer((4,)), X: T.Buffer((8,)), Y: T.Buffer((1,))):
    for p in range(P[0], P[1]):
        if X[0] * T.float32(p) < 4.0:
            for j in T.vectorized(8):
                Y[0] += V[p] * X[j]
""")
    ones = np.ones(8, "float32")
    assert tensorir.build(func).apply(np.int32([0, 6]), ones[:4], ones) == [32]
