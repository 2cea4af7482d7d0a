"""The second convolution of Whisper-tiny: 384 channels, width 3, stride 2."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((384, 3000), "float32"),
    W: T.Buffer((384, 384, 3), "float32"),
    Y: T.Buffer((384, 1500), "float32"),
):
    Pad = T.alloc_buffer((384, 3002), "float32")
    for c, x in T.grid(384, 3002):
        with T.block("pad"):
            vc, vx = T.axis.remap("SS", [c, x])
            Pad[vc, vx] = T.if_then_else(vx >= 1 and vx < 3001, X[vc, vx - 1], 0.0)
    for o, x, c, r in T.grid(384, 1500, 384, 3):
        with T.block("conv"):
            vo, vx, vc, vr = T.axis.remap("SSRR", [o, x, c, r])
            with T.init():
                Y[vo, vx] = 0.0
            Y[vo, vx] += Pad[vc, vx * 2 + vr] * W[vo, vc, vr]
