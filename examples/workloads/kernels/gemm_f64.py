"""A linear layer of 512 rows, 512 to 512 features, weights in by out, float64."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((512, 512), "float64"),
    W: T.Buffer((512, 512), "float64"),
    Y: T.Buffer((512, 512), "float64"),
):
    for i_, j_, r_ in T.grid(512, 512, 512):
        with T.block("dense"):
            i, j, r = T.axis.remap("SSR", [i_, j_, r_])
            with T.init():
                Y[i, j] = T.float64(0)
            Y[i, j] = Y[i, j] + X[i, r] * W[r, j]
