"""A transition of DenseNet: batch norm, ReLU, a 1x1 convolution, and 2x2 average pooling."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((256, 56, 56), "float32"),
    Scale: T.Buffer((256,), "float32"),
    Shift: T.Buffer((256,), "float32"),
    W: T.Buffer((128, 256), "float32"),
    Y: T.Buffer((128, 28, 28), "float32"),
):
    Act = T.alloc_buffer((256, 56, 56), "float32")
    Conv = T.alloc_buffer((128, 56, 56), "float32")
    Sum = T.alloc_buffer((128, 28, 28), "float32")
    for c, h, w in T.grid(256, 56, 56):
        with T.block("activate"):
            vc, vh, vw = T.axis.remap("SSS", [c, h, w])
            Act[vc, vh, vw] = T.max(X[vc, vh, vw] * Scale[vc] + Shift[vc], 0.0)
    for o, h, w, c in T.grid(128, 56, 56, 256):
        with T.block("conv"):
            vo, vh, vw, vc = T.axis.remap("SSSR", [o, h, w, c])
            with T.init():
                Conv[vo, vh, vw] = 0.0
            Conv[vo, vh, vw] += Act[vc, vh, vw] * W[vo, vc]
    for o, h, w, r, s in T.grid(128, 28, 28, 2, 2):
        with T.block("pool"):
            vo, vh, vw, vr, vs = T.axis.remap("SSSRR", [o, h, w, r, s])
            with T.init():
                Sum[vo, vh, vw] = 0.0
            Sum[vo, vh, vw] += Conv[vo, vh * 2 + vr, vw * 2 + vs]
    for o, h, w in T.grid(128, 28, 28):
        with T.block("average"):
            vo, vh, vw = T.axis.remap("SSS", [o, h, w])
            Y[vo, vh, vw] = Sum[vo, vh, vw] * 0.25
