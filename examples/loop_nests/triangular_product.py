"""B = A^T B in place, A unit lower triangular."""

from tensorir.script import tir as T

M = 600
N = 700


@T.prim_func
def main(
    A: T.Buffer((M, M), "float64"),
    B: T.Buffer((M, N), "float64"),
):
    for i in range(M):
        for j in range(N):
            for k in range(i + 1, M):
                B[i, j] += A[k, i] * B[k, j]
