"""A bilinear layer, bi,oij,bj->bo, as one product of three."""

from tensorir.script import tir as T


@T.prim_func
def main(
    A: T.Buffer((64, 128), "float32"),
    W: T.Buffer((64, 128, 128), "float32"),
    B: T.Buffer((64, 128), "float32"),
    Y: T.Buffer((64, 64), "float32"),
):
    for b_, o_, i_, j_ in T.grid(64, 64, 128, 128):
        with T.block("bilinear"):
            b, o, i, j = T.axis.remap("SSRR", [b_, o_, i_, j_])
            with T.init():
                Y[b, o] = T.float32(0)
            Y[b, o] = Y[b, o] + A[b, i] * W[o, i, j] * B[b, j]
