"""The cheapest route of two legs between each pair of places."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer(("m", "p"), "float32"),
    B: T.Buffer(("p", "n"), "float32"),
    C: T.Buffer(("m", "n"), "float32"),
):
    for i in range(A.shape[0]):
        for j in range(B.shape[1]):
            best = 1e30
            for k in range(A.shape[1]):
                best = min(best, A[i, k] + B[k, j])
            C[i, j] = best
