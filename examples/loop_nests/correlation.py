"""Pearson's correlation between columns, through a standardised copy of the data."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer(("n", "m"), "float64"),
    R: T.Buffer(("m", "m"), "float64"),
):
    n = X.shape[0]
    m = X.shape[1]
    Z = T.alloc_buffer((n, m), "float64")
    for c in range(m):
        total = 0.0
        for r in range(n):
            total += X[r, c]
        mean = total / n
        squares = 0.0
        for r in range(n):
            squares += (X[r, c] - mean) * (X[r, c] - mean)
        scale = 1.0 / T.sqrt(squares) if squares > 0.0 else 0.0
        for r in range(n):
            Z[r, c] = (X[r, c] - mean) * scale
    for a in range(m):
        for b in range(a + 1):
            s = 0.0
            for r in range(n):
                s += Z[r, a] * Z[r, b]
            R[a, b] = s
            R[b, a] = s
