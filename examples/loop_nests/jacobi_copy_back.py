"""Jacobi's method for Poisson's equation, copying the new grid back after each sweep."""

from tensorir.script import tir as T


@T.prim_func
def main(
    U: T.Buffer(("m", "n"), "float32"),
    F: T.Buffer(("m", "n"), "float32"),
    steps: T.int32,
):
    m = U.shape[0]
    n = U.shape[1]
    New = T.alloc_buffer((m, n), "float32")
    for t in range(steps):  # noqa: B007
        for i in range(1, m - 1):
            for j in range(1, n - 1):
                New[i, j] = 0.25 * (U[i - 1, j] + U[i + 1, j] + U[i, j - 1] + U[i, j + 1] - F[i, j])
        for i in range(1, m - 1):
            for j in range(1, n - 1):
                U[i, j] = New[i, j]
