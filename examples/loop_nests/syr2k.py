"""The upper triangle of C = alpha (A B^T + B A^T) + beta C, as dot products."""

from tensorir.script import tir as T

N = 900
K = 800


@T.prim_func
def main(
    alpha: T.float64,
    beta: T.float64,
    A: T.Buffer((N, K), "float64"),
    B: T.Buffer((N, K), "float64"),
    C: T.Buffer((N, N), "float64"),
):
    for i in range(N):
        for j in range(i, N):
            s = 0.0
            for k in range(K):
                s += A[i, k] * B[j, k] + B[i, k] * A[j, k]
            C[i, j] = alpha * s + beta * C[i, j]
