"""Modified Gram-Schmidt: the columns of Q are made orthonormal in place."""

from tensorir.script import tir as T

M = 700
N = 450


@T.prim_func
def main(
    Q: T.Buffer((M, N), "float64"),
    R: T.Buffer((N, N), "float64"),
):
    for c in range(N):
        squares = 0.0
        for r in range(M):
            squares += Q[r, c] * Q[r, c]
        length = T.sqrt(squares)
        R[c, c] = length
        for r in range(M):
            Q[r, c] /= length
        for later in range(c + 1, N):
            dot = 0.0
            for r in range(M):
                dot += Q[r, c] * Q[r, later]
            R[c, later] = dot
            for r in range(M):
                Q[r, later] -= dot * Q[r, c]
