"""The most base pairs in each stretch of an RNA strand, whose bases are 0 to 3."""

from tensorir.script import tir as T

N = 1100


@T.prim_func
def main(
    Bases: T.Buffer((N,), "int32"),
    Pairs: T.Buffer((N, N), "int32"),
):
    for i in range(N):
        for j in range(N):
            Pairs[i, j] = 0
    for i in range(N - 1, -1, -1):
        for j in range(i + 2, N):
            best = Pairs[i + 1, j - 1]
            if Bases[i] + Bases[j] == 3:
                best += 1
            for k in range(i, j):
                best = max(best, Pairs[i, k] + Pairs[k + 1, j])
            Pairs[i, j] = best
