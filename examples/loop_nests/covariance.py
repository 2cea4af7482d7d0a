"""Centre the columns in place, then the symmetric covariance matrix."""

from tensorir.script import tir as T

N = 800
M = 600


@T.prim_func
def main(
    Data: T.Buffer((N, M), "float64"),
    Mean: T.Buffer((M,), "float64"),
    Cov: T.Buffer((M, M), "float64"),
):
    for j in range(M):
        Mean[j] = 0.0
        for i in range(N):
            Mean[j] += Data[i, j]
        Mean[j] = Mean[j] / float(N)
    for i in range(N):
        for j in range(M):
            Data[i, j] = Data[i, j] - Mean[j]
    for i in range(M):
        for j in range(i, M):
            Cov[i, j] = 0.0
            for k in range(N):
                Cov[i, j] += Data[k, i] * Data[k, j]
            Cov[i, j] = Cov[i, j] / float(N - 1)
            Cov[j, i] = Cov[i, j]
