"""Two chained products, each zeroing its sum inside the nest."""

from tensorir.script import tir as T

M = 500
K = 600
L = 550
N = 640


@T.prim_func
def main(
    A: T.Buffer((M, K), "float64"),
    B: T.Buffer((K, L), "float64"),
    C: T.Buffer((L, N), "float64"),
    Mid: T.Buffer((M, L), "float64"),
    D: T.Buffer((M, N), "float64"),
):
    for i in range(M):
        for j in range(L):
            Mid[i, j] = 0.0
            for k in range(K):
                Mid[i, j] += A[i, k] * B[k, j]
    for i in range(M):
        for j in range(N):
            D[i, j] = 0.0
            for k in range(L):
                D[i, j] += Mid[i, k] * C[k, j]
