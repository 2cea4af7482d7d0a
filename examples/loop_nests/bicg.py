"""The two products of a biconjugate gradient step, A p and A^T r, in one pass over A."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer(("m", "n"), "float64"),
    P: T.Buffer(("n",), "float64"),
    R: T.Buffer(("m",), "float64"),
    Ap: T.Buffer(("m",), "float64"),
    Atr: T.Buffer(("n",), "float64"),
):
    m = A.shape[0]
    n = A.shape[1]
    for j in range(n):
        Atr[j] = 0.0
    for i in range(m):
        dot = 0.0
        r = R[i]
        for j in range(n):
            a = A[i, j]
            dot += a * P[j]
            Atr[j] += a * r
        Ap[i] = dot
