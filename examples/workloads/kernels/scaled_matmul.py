"""A product with its scale inside the sum, as scores are often written."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer((512, 512), "float32"),
    B: T.Buffer((512, 512), "float32"),
    Y: T.Buffer((512, 512), "float32"),
):
    for i_, j_, k_ in T.grid(512, 512, 512):
        with T.block("dense"):
            i, j, k = T.axis.remap("SSR", [i_, j_, k_])
            with T.init():
                Y[i, j] = T.float32(0)
            Y[i, j] = Y[i, j] + A[i, k] * B[j, k] * T.float32(0.125)
