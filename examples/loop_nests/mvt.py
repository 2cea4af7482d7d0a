"""Add A u to one vector and A^T v to another, with the second product down the columns."""

from tensorir.script import tir as T

N = 5000


@T.prim_func
def main(
    A: T.Buffer((N, N), "float32"),
    U: T.Buffer((N,), "float32"),
    V: T.Buffer((N,), "float32"),
    X: T.Buffer((N,), "float32"),
    Y: T.Buffer((N,), "float32"),
):
    for row in range(N):
        for col in range(N):
            X[row] += A[row, col] * U[col]
    for col in range(N):
        for row in range(N):
            Y[col] += A[row, col] * V[row]
