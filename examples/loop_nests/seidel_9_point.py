"""In-place relaxation with the compact nine-point Laplacian."""

from tensorir.script import tir as T

N = 1000


@T.prim_func
def main(
    U: T.Buffer((N, N), "float64"),
    sweeps: T.int32,
):
    for t in range(sweeps):  # noqa: B007
        for i in range(1, N - 1):
            for j in range(1, N - 1):
                edges = U[i - 1, j] + U[i + 1, j] + U[i, j - 1] + U[i, j + 1]
                corners = U[i - 1, j - 1] + U[i - 1, j + 1] + U[i + 1, j - 1] + U[i + 1, j + 1]
                U[i, j] = 0.2 * edges + 0.05 * corners
