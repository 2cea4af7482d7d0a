"""A rank-two update of A, then x = beta A^T y + z and w = alpha A x."""

from tensorir.script import tir as T

N = 4000


@T.prim_func
def main(
    alpha: T.float64,
    beta: T.float64,
    A: T.Buffer((N, N), "float64"),
    U: T.Buffer((2, N), "float64"),
    V: T.Buffer((2, N), "float64"),
    Y: T.Buffer((N,), "float64"),
    Z: T.Buffer((N,), "float64"),
    X: T.Buffer((N,), "float64"),
    W: T.Buffer((N,), "float64"),
):
    for i in range(N):
        for j in range(N):
            A[i, j] += U[0, i] * V[0, j] + U[1, i] * V[1, j]
    for j in range(N):
        s = 0.0
        for i in range(N):
            s += A[i, j] * Y[i]
        X[j] = beta * s + Z[j]
    for i in range(N):
        s = 0.0
        for j in range(N):
            s += A[i, j] * X[j]
        W[i] = alpha * s
