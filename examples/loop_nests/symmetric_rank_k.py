"""The lower triangle of C += A A^T."""

from tensorir.script import tir as T

N = 800
K = 700


@T.prim_func
def main(
    A: T.Buffer((N, K), "float64"),
    C: T.Buffer((N, N), "float64"),
):
    for i in range(N):
        for k in range(K):
            for j in range(i + 1):
                C[i, j] += A[i, k] * A[j, k]
