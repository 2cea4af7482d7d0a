"""An NCHW 3x3 convolution of 1x64x56x56 to 64 channels, stride 1, with bias and ReLU."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((1, 64, 56, 56), "float32"),
    W: T.Buffer((64, 64, 3, 3), "float32"),
    Bias: T.Buffer((64,), "float32"),
    Y: T.Buffer((1, 64, 56, 56), "float32"),
):
    Pad = T.alloc_buffer((1, 64, 58, 58), "float32")
    Conv = T.alloc_buffer((1, 64, 56, 56), "float32")
    for n_, c_, h_, w_ in T.grid(1, 64, 58, 58):
        with T.block("pad"):
            n, c, h, w = T.axis.remap("SSSS", [n_, c_, h_, w_])
            Pad[n, c, h, w] = T.if_then_else(
                h >= 1 and h < 57 and w >= 1 and w < 57, X[n, c, h - 1, w - 1], T.float32(0)
            )
    for n_, o_, h_, w_, c_, r_, s_ in T.grid(1, 64, 56, 56, 64, 3, 3):
        with T.block("conv"):
            n, o, h, w, c, r, s = T.axis.remap("SSSSRRR", [n_, o_, h_, w_, c_, r_, s_])
            with T.init():
                Conv[n, o, h, w] = T.float32(0)
            Conv[n, o, h, w] = Conv[n, o, h, w] + Pad[n, c, h + r, w + s] * W[o, c, r, s]
    for n_, o_, h_, w_ in T.grid(1, 64, 56, 56):
        with T.block("bias_relu"):
            n, o, h, w = T.axis.remap("SSSS", [n_, o_, h_, w_])
            Y[n, o, h, w] = T.max(Conv[n, o, h, w] + Bias[o], T.float32(0))
