"""A linear layer of 1 rows, 768 to 50257 features, weights out by in, float32."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((1, 768), "float32"),
    W: T.Buffer((50257, 768), "float32"),
    Y: T.Buffer((1, 50257), "float32"),
):
    for i_, j_, r_ in T.grid(1, 50257, 768):
        with T.block("dense"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                Y[i, j] = T.float32(0)
            Y[i, j] = Y[i, j] + X[i, r] * W[j, r]
