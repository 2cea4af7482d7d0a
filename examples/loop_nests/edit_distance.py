"""Levenshtein's distance between two sequences, with the whole table as a temporary."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer(("m",), "int32"),
    B: T.Buffer(("n",), "int32"),
    Distance: T.Buffer((1,), "int32"),
):
    m = A.shape[0]
    n = B.shape[0]
    D = T.alloc_buffer((m + 1, n + 1), "int32")
    for i in range(m + 1):
        D[i, 0] = i
    for j in range(n + 1):
        D[0, j] = j
    for i in range(1, m + 1):
        for j in range(1, n + 1):
            cost = 0 if A[i - 1] == B[j - 1] else 1
            D[i, j] = min(D[i - 1, j] + 1, D[i, j - 1] + 1, D[i - 1, j - 1] + cost)
    Distance[0] = D[m, n]
