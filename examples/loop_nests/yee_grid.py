"""Time steps of a staggered electromagnetic grid: three coupled stencils."""

from tensorir.script import tir as T

M = 1800
N = 2000
STEPS = 24


@T.prim_func
def main(
    Ex: T.Buffer((M, N), "float64"),
    Ey: T.Buffer((M, N), "float64"),
    Hz: T.Buffer((M, N), "float64"),
):
    for t in range(STEPS):  # noqa: B007
        for i in range(1, M):
            for j in range(N):
                Ey[i, j] = Ey[i, j] - 0.5 * (Hz[i, j] - Hz[i - 1, j])
        for i in range(M):
            for j in range(1, N):
                Ex[i, j] = Ex[i, j] - 0.5 * (Hz[i, j] - Hz[i, j - 1])
        for i in range(M - 1):
            for j in range(N - 1):
                Hz[i, j] = Hz[i, j] - 0.75 * (Ex[i, j + 1] - Ex[i, j] + Ey[i + 1, j] - Ey[i, j])
