"""C += S B, where only the lower triangle of the symmetric S is stored."""

from tensorir.script import tir as T

M = 800
N = 900


@T.prim_func
def main(
    S: T.Buffer((M, M), "float32"),
    B: T.Buffer((M, N), "float32"),
    C: T.Buffer((M, N), "float32"),
):
    for i in range(M):
        for k in range(i):
            s = S[i, k]
            for j in range(N):
                C[i, j] += s * B[k, j]
                C[k, j] += s * B[i, j]
        for j in range(N):
            C[i, j] += S[i, i] * B[i, j]
