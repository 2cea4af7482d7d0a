"""The pixel shuffle of a super-resolution network, by a factor of 2."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((64, 96, 96), "float32"),
    Y: T.Buffer((16, 192, 192), "float32"),
):
    for c, h, w in T.grid(16, 192, 192):
        with T.block("shuffle"):
            vc, vh, vw = T.axis.remap("SSS", [c, h, w])
            Y[vc, vh, vw] = X[vc * 4 + vh % 2 * 2 + vw % 2, vh // 2, vw // 2]
