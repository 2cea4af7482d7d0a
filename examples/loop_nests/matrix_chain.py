"""The cheapest order for a chain of matrix products, by increasing length of chain."""

from tensorir.script import tir as T

N = 900


@T.prim_func
def main(
    Size: T.Buffer((N + 1,), "int32"),
    Cost: T.Buffer((N, N), "int32"),
):
    for i in range(N):
        Cost[i, i] = 0
    for length in range(1, N):
        for i in range(N - length):
            j = i + length
            Cost[i, j] = 2**30
            for k in range(i, j):
                cost = Cost[i, k] + Cost[k + 1, j] + Size[i] * Size[k + 1] * Size[j + 1]
                if cost < Cost[i, j]:
                    Cost[i, j] = cost
