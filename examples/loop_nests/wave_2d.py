"""Leapfrog steps of the wave equation in a varying medium, shifting three time levels."""

from tensorir.script import tir as T

M = 1800
N = 2000
STEPS = 30


@T.prim_func
def main(
    Old: T.Buffer((M, N), "float32"),
    Now: T.Buffer((M, N), "float32"),
    Speed: T.Buffer((M, N), "float32"),
):
    New = T.alloc_buffer((M, N), "float32")
    for t in range(STEPS):  # noqa: B007
        for i in T.parallel(1, M - 1):
            for j in range(1, N - 1):
                curvature = (
                    Now[i - 1, j] + Now[i + 1, j] + Now[i, j - 1] + Now[i, j + 1] - 4.0 * Now[i, j]
                )
                c = Speed[i, j]
                New[i, j] = 2.0 * Now[i, j] - Old[i, j] + c * c * curvature
        for i in T.parallel(1, M - 1):
            for j in range(1, N - 1):
                Old[i, j] = Now[i, j]
                Now[i, j] = New[i, j]
