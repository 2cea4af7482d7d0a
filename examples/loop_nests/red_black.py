"""Over-relaxation on the red cells of a chessboard, then on the black ones."""

from tensorir.script import tir as T

N = 2000
SWEEPS = 20


@T.prim_func
def main(U: T.Buffer((N, N), "float64")):
    for t in range(SWEEPS):  # noqa: B007
        for colour in range(2):
            for i in range(1, N - 1):
                for j in range(1 + (i + colour) % 2, N - 1, 2):
                    mean = 0.25 * (U[i - 1, j] + U[i + 1, j] + U[i, j - 1] + U[i, j + 1])
                    U[i, j] += 1.5 * (mean - U[i, j])
