"""The patch embedding of ViT-B/16: 196 patches of an RGB image, to 768 features."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((3, 224, 224), "float32"),
    W: T.Buffer((768, 3, 16, 16), "float32"),
    Bias: T.Buffer((768,), "float32"),
    Y: T.Buffer((196, 768), "float32"),
):
    Conv = T.alloc_buffer((196, 768), "float32")
    for p, o, c, r, s in T.grid(196, 768, 3, 16, 16):
        with T.block("conv"):
            vp, vo, vc, vr, vs = T.axis.remap("SSRRR", [p, o, c, r, s])
            with T.init():
                Conv[vp, vo] = 0.0
            Conv[vp, vo] += X[vc, vp // 14 * 16 + vr, vp % 14 * 16 + vs] * W[vo, vc, vr, vs]
    for p, o in T.grid(196, 768):
        with T.block("bias"):
            vp, vo = T.axis.remap("SS", [p, o])
            Y[vp, vo] = Conv[vp, vo] + Bias[vo]
