"""Back substitution in place for many right-hand sides, a row at a time."""

from tensorir.script import tir as T

N = 1000
M = 900


@T.prim_func
def main(
    U: T.Buffer((N, N), "float64"),
    B: T.Buffer((N, M), "float64"),
):
    for i in range(N - 1, -1, -1):
        for k in range(i + 1, N):
            u = U[i, k]
            for j in range(M):
                B[i, j] -= u * B[k, j]
        for j in range(M):
            B[i, j] /= U[i, i]
