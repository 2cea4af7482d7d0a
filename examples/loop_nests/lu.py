"""LU factorisation in place without pivoting, in dot-product order."""

from tensorir.script import tir as T

N = 900


@T.prim_func
def main(A: T.Buffer((N, N), "float64")):
    for i in range(N):
        for j in range(i):
            for k in range(j):
                A[i, j] = A[i, j] - A[i, k] * A[k, j]
            A[i, j] = A[i, j] / A[j, j]
        for j in range(i, N):
            for k in range(i):
                A[i, j] = A[i, j] - A[i, k] * A[k, j]
