"""Forty sweeps of a five-point stencil over two grids that outgrow the cache."""

from tensorir.script import tir as T

N = 2400
STEPS = 20


@T.prim_func
def main(
    A: T.Buffer((N, N), "float64"),
    B: T.Buffer((N, N), "float64"),
):
    for t in range(STEPS):  # noqa: B007
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                B[i, j] = 0.25 * (A[i, j - 1] + A[i, j + 1] + A[i + 1, j] + A[i - 1, j])
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                A[i, j] = 0.25 * (B[i, j - 1] + B[i, j + 1] + B[i + 1, j] + B[i - 1, j])
