"""Products of a sparse matrix in CSR format, as plain loops. `auto_schedule` needs no hints."""

import numpy as np

import tensorir
from tensorir.script import tir as T


@T.prim_func
def spmv(
    Starts: T.Buffer(("m + 1",), "int32"),
    Columns: T.Buffer(("entries",), "int32"),
    Values: T.Buffer(("entries",), "float32"),
    X: T.Buffer(("n",), "float32"),
    Y: T.Buffer(("m",), "float32"),
):
    for i in range(len(Y)):
        total = 0.0
        for p in range(Starts[i], Starts[i + 1]):
            total += Values[p] * X[Columns[p]]
        Y[i] = total


@T.prim_func
def spmm(
    Starts: T.Buffer(("m + 1",), "int32"),
    Columns: T.Buffer(("entries",), "int32"),
    Values: T.Buffer(("entries",), "float32"),
    X: T.Buffer(("n", "width"), "float32"),
    Y: T.Buffer(("m", "width"), "float32"),
):
    rows, width = Y.shape
    for i in range(rows):
        for c in range(width):
            Y[i, c] = 0.0
        for p in range(Starts[i], Starts[i + 1]):
            for c in range(width):
                Y[i, c] += Values[p] * X[Columns[p], c]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    dense = (rng.random((300, 200)) * (rng.random((300, 200)) < 0.05)).astype("float32")
    rows, columns = dense.nonzero()
    starts = np.searchsorted(rows, np.arange(301)).astype("int32")
    matrix = starts, columns.astype("int32"), dense[rows, columns]
    for func, x in (spmv, rng.random(200, "float32")), (spmm, rng.random((200, 40), "float32")):
        kernel = tensorir.build(tensorir.auto_schedule(func).mod)
        np.testing.assert_allclose(kernel.apply(*matrix, x), dense @ x, rtol=1e-5)
        print(kernel.explain())
