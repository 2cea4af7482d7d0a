"""Assign each point to its nearest centre, then sum and count the points of each centre."""

from tensorir.script import tir as T

N = 100000
K = 64
D = 24


@T.prim_func
def main(
    Points: T.Buffer((N, D), "float64"),
    Centres: T.Buffer((K, D), "float64"),
    Label: T.Buffer((N,), "int32"),
    Sums: T.Buffer((K, D), "float64"),
    Counts: T.Buffer((K,), "int32"),
):
    for i in range(N):
        nearest = 0
        least = 1e30
        for c in range(K):
            distance = 0.0
            for k in range(D):
                step = Points[i, k] - Centres[c, k]
                distance += step * step
            if distance < least:
                least = distance
                nearest = c
        Label[i] = nearest
    for c in range(K):
        Counts[c] = 0
        for k in range(D):
            Sums[c, k] = 0.0
    for i in range(N):
        c = Label[i]
        Counts[c] += 1
        for k in range(D):
            Sums[c, k] += Points[i, k]
