"""Right-looking elimination without pivoting, which also updates the right-hand side."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer(("n", "n"), "float64"),
    B: T.Buffer(("n",), "float64"),
):
    n = A.shape[0]
    for k in range(n - 1):
        for i in range(k + 1, n):
            factor = A[i, k] / A[k, k]
            A[i, k] = factor
            for j in range(k + 1, n):
                A[i, j] -= factor * A[k, j]
            B[i] -= factor * B[k]
