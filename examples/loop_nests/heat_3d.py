"""Explicit steps of the heat equation in a cube, with a seven-point stencil."""

from tensorir.script import tir as T

N = 180
STEPS = 12


@T.prim_func
def main(
    U: T.Buffer((N, N, N), "float64"),
    V: T.Buffer((N, N, N), "float64"),
):
    for t in range(STEPS):  # noqa: B007
        for z in range(1, N - 1):
            for y in range(1, N - 1):
                for x in range(1, N - 1):
                    around = (
                        U[z - 1, y, x]
                        + U[z + 1, y, x]
                        + U[z, y - 1, x]
                        + U[z, y + 1, x]
                        + U[z, y, x - 1]
                        + U[z, y, x + 1]
                    )
                    V[z, y, x] = 0.4 * U[z, y, x] + 0.1 * around
        for z in range(1, N - 1):
            for y in range(1, N - 1):
                for x in range(1, N - 1):
                    around = (
                        V[z - 1, y, x]
                        + V[z + 1, y, x]
                        + V[z, y - 1, x]
                        + V[z, y + 1, x]
                        + V[z, y, x - 1]
                        + V[z, y, x + 1]
                    )
                    U[z, y, x] = 0.4 * V[z, y, x] + 0.1 * around
