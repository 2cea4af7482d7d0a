"""C = 1.5 A B + 1.25 C, with the scaling in the same row loop."""

from tensorir.script import tir as T

M = 600
N = 650
K = 700


@T.prim_func
def main(
    A: T.Buffer((M, K), "float64"),
    B: T.Buffer((K, N), "float64"),
    C: T.Buffer((M, N), "float64"),
):
    for i in range(M):
        for j in range(N):
            C[i, j] = C[i, j] * 1.25
        for k in range(K):
            for j in range(N):
                C[i, j] += 1.5 * A[i, k] * B[k, j]
