"""In-place relaxation: no loop is parallel until it is skewed."""

from tensorir.script import tir as T

N = 1200
STEPS = 40


@T.prim_func
def main(A: T.Buffer((N, N), "float64")):
    for t in range(STEPS):  # noqa: B007
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                A[i, j] = 0.25 * (A[i - 1, j] + A[i, j - 1] + A[i, j + 1] + A[i + 1, j])
