"""A linear layer of m rows, 768 to 3072 features, weights out by in, float32."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer(("m", 768), "float32"),
    W: T.Buffer((3072, 768), "float32"),
    Y: T.Buffer(("m", 3072), "float32"),
):
    for i_, j_, r_ in T.grid(X.shape[0], 3072, 768):
        with T.block("dense"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                Y[i, j] = T.float32(0)
            Y[i, j] = Y[i, j] + X[i, r] * W[j, r]
