"""Change the basis of a tensor's last axis in place, through one reused row."""

from tensorir.script import tir as T

M = 90
N = 100
K = 160


@T.prim_func
def main(
    Field: T.Buffer((M, N, K), "float64"),
    Basis: T.Buffer((K, K), "float64"),
):
    Row = T.alloc_buffer((K,), "float64")
    for x in range(M):
        for y in range(N):
            for new in range(K):
                Row[new] = 0.0
                for old in range(K):
                    Row[new] += Field[x, y, old] * Basis[old, new]
            for new in range(K):
                Field[x, y, new] = Row[new]
