"""Diffusion along a rod, alternating between two arrays."""

from tensorir.script import tir as T


@T.prim_func
def main(
    U: T.Buffer(("n",), "float64"),
    V: T.Buffer(("n",), "float64"),
    steps: T.int32,
):
    n = U.shape[0]
    for t in range(steps):  # noqa: B007
        for i in range(1, n - 1):
            V[i] = 0.5 * U[i] + 0.25 * (U[i - 1] + U[i + 1])
        for i in range(1, n - 1):
            U[i] = 0.5 * V[i] + 0.25 * (V[i - 1] + V[i + 1])
