"""A = L L^T row by row, with a scalar sum and a branch for the diagonal."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer(("n", "n"), "float64"),
    L: T.Buffer(("n", "n"), "float64"),
):
    n = A.shape[0]
    for i in range(n):
        for j in range(i + 1):
            s = 0.0
            for k in range(j):
                s += L[i, k] * L[j, k]
            if i == j:
                L[i, j] = T.sqrt(A[i, i] - s)
            else:
                L[i, j] = (A[i, j] - s) / L[j, j]
