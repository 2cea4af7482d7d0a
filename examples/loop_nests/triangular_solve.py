"""Solve L U x = b by forward and back substitution, with both factors in one matrix."""

from tensorir.script import tir as T


@T.prim_func
def main(
    LU: T.Buffer(("n", "n"), "float64"),
    B: T.Buffer(("n",), "float64"),
    X: T.Buffer(("n",), "float64"),
):
    n = B.shape[0]
    Y = T.alloc_buffer((n,), "float64")
    for i in range(n):
        s = B[i]
        for j in range(i):
            s -= LU[i, j] * Y[j]
        Y[i] = s
    for i in range(n - 1, -1, -1):
        s = Y[i]
        for j in range(i + 1, n):
            s -= LU[i, j] * X[j]
        X[i] = s / LU[i, i]
