"""All-pairs shortest paths in place: the outer loop must stay outermost."""

from tensorir.script import tir as T

N = 700


@T.prim_func
def main(D: T.Buffer((N, N), "int32")):
    for k in range(N):
        for i in range(N):
            for j in range(N):
                D[i, j] = T.min(D[i, j], D[i, k] + D[k, j])
