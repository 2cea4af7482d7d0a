"""A depthwise 5x5 convolution of EfficientNet (NCHW, stride 2), with swish."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((144, 56, 56), "float32"),
    W: T.Buffer((144, 5, 5), "float32"),
    Y: T.Buffer((144, 28, 28), "float32"),
):
    Pad = T.alloc_buffer((144, 60, 60), "float32")
    Conv = T.alloc_buffer((144, 28, 28), "float32")
    for c, h, w in T.grid(144, 60, 60):
        with T.block("pad"):
            vc, vh, vw = T.axis.remap("SSS", [c, h, w])
            Pad[vc, vh, vw] = T.if_then_else(
                vh >= 2 and vh < 58 and vw >= 2 and vw < 58, X[vc, vh - 2, vw - 2], 0.0
            )
    for c, h, w, r, s in T.grid(144, 28, 28, 5, 5):
        with T.block("conv"):
            vc, vh, vw, vr, vs = T.axis.remap("SSSRR", [c, h, w, r, s])
            with T.init():
                Conv[vc, vh, vw] = 0.0
            Conv[vc, vh, vw] += Pad[vc, vh * 2 + vr, vw * 2 + vs] * W[vc, vr, vs]
    for c, h, w in T.grid(144, 28, 28):
        with T.block("swish"):
            vc, vh, vw = T.axis.remap("SSS", [c, h, w])
            Y[vc, vh, vw] = Conv[vc, vh, vw] * T.sigmoid(Conv[vc, vh, vw])
