"""Alternating-direction diffusion: a tridiagonal solve along each row, then each column."""

from tensorir.script import tir as T

N = 1000
STEPS = 8


@T.prim_func
def main(
    U: T.Buffer((N, N), "float64"),
    r: T.float64,
):
    Half = T.alloc_buffer((N, N), "float64")
    Upper = T.alloc_buffer((N,), "float64")
    Right = T.alloc_buffer((N,), "float64")
    for i in range(N):
        Half[i, 0] = U[i, 0]
        Half[i, N - 1] = U[i, N - 1]
    for t in range(STEPS):  # noqa: B007
        for i in range(1, N - 1):
            Upper[0] = 0.0
            Right[0] = U[i, 0]
            for j in range(1, N - 1):
                pivot = 1.0 + 2.0 * r - r * Upper[j - 1]
                source = U[i, j] + r * (U[i - 1, j] - 2.0 * U[i, j] + U[i + 1, j])
                Upper[j] = r / pivot
                Right[j] = (source + r * Right[j - 1]) / pivot
            for j in range(N - 2, 0, -1):
                Half[i, j] = Right[j] + Upper[j] * Half[i, j + 1]
        for j in range(1, N - 1):
            Upper[0] = 0.0
            Right[0] = U[0, j]
            for i in range(1, N - 1):
                pivot = 1.0 + 2.0 * r - r * Upper[i - 1]
                source = Half[i, j] + r * (Half[i, j - 1] - 2.0 * Half[i, j] + Half[i, j + 1])
                Upper[i] = r / pivot
                Right[i] = (source + r * Right[i - 1]) / pivot
            for i in range(N - 2, 0, -1):
                U[i, j] = Right[i] + Upper[i] * U[i + 1, j]
