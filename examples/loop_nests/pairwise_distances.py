"""The Euclidean distance between each pair of rows."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer(("n", "d"), "float64"),
    D: T.Buffer(("n", "n"), "float64"),
):
    n = X.shape[0]
    for i in range(n):
        for j in range(n):
            squares = 0.0
            for k in range(X.shape[1]):
                step = X[i, k] - X[j, k]
                squares += step * step
            D[i, j] = T.sqrt(squares)
