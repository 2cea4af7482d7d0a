"""y = A^T (A x), reading each row of A twice."""

from tensorir.script import tir as T

M = 3000
N = 3200


@T.prim_func
def main(
    A: T.Buffer((M, N), "float64"),
    X: T.Buffer((N,), "float64"),
    Mid: T.Buffer((M,), "float64"),
    Y: T.Buffer((N,), "float64"),
):
    for j in range(N):
        Y[j] = 0.0
    for i in range(M):
        Mid[i] = 0.0
        for j in range(N):
            Mid[i] += A[i, j] * X[j]
        for j in range(N):
            Y[j] += A[i, j] * Mid[i]
