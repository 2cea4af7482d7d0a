"""Stable Diffusion's group normalisation of 320 channels in 32 groups, with SiLU."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((320, 64, 64), "float32"),
    Gamma: T.Buffer((320,), "float32"),
    Beta: T.Buffer((320,), "float32"),
    Y: T.Buffer((320, 64, 64), "float32"),
):
    Sum = T.alloc_buffer((32,), "float32")
    Var = T.alloc_buffer((32,), "float32")
    Norm = T.alloc_buffer((320, 64, 64), "float32")
    for g, c, h, w in T.grid(32, 10, 64, 64):
        with T.block("sum"):
            vg, vc, vh, vw = T.axis.remap("SRRR", [g, c, h, w])
            with T.init():
                Sum[vg] = 0.0
            Sum[vg] += X[vg * 10 + vc, vh, vw]
    for g, c, h, w in T.grid(32, 10, 64, 64):
        with T.block("variance"):
            vg, vc, vh, vw = T.axis.remap("SRRR", [g, c, h, w])
            with T.init():
                Var[vg] = 0.0
            Var[vg] += (X[vg * 10 + vc, vh, vw] - Sum[vg] / 40960.0) * (
                X[vg * 10 + vc, vh, vw] - Sum[vg] / 40960.0
            )
    for c, h, w in T.grid(320, 64, 64):
        with T.block("normalize"):
            vc, vh, vw = T.axis.remap("SSS", [c, h, w])
            Norm[vc, vh, vw] = (X[vc, vh, vw] - Sum[vc // 10] / 40960.0) * T.rsqrt(
                Var[vc // 10] / 40960.0 + 1e-5
            ) * Gamma[vc] + Beta[vc]
    for c, h, w in T.grid(320, 64, 64):
        with T.block("silu"):
            vc, vh, vw = T.axis.remap("SSS", [c, h, w])
            Y[vc, vh, vw] = Norm[vc, vh, vw] * T.sigmoid(Norm[vc, vh, vw])
