"""The dominant eigenvector, by repeated products and normalisation."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer(("n", "n"), "float64"),
    X: T.Buffer(("n",), "float64"),
    steps: T.int32,
):
    n = X.shape[0]
    Y = T.alloc_buffer((n,), "float64")
    for t in range(steps):  # noqa: B007
        for i in T.parallel(n):
            s = 0.0
            for j in range(n):
                s += A[i, j] * X[j]
            Y[i] = s
        squares = 0.0
        for i in range(n):
            squares += Y[i] * Y[i]
        length = T.sqrt(squares)
        for i in range(n):
            X[i] = Y[i] / length
