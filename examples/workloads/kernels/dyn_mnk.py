"""A linear layer of m rows, k to n features, weights in by out, float32."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer(("m", "k"), "float32"),
    W: T.Buffer(("k", "n"), "float32"),
    Y: T.Buffer(("m", "n"), "float32"),
):
    for i_, j_, r_ in T.grid(X.shape[0], Y.shape[1], X.shape[1]):
        with T.block("dense"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                Y[i, j] = T.float32(0)
            Y[i, j] = Y[i, j] + X[i, r] * W[r, j]
