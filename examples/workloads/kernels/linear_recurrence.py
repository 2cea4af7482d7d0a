"""The gated linear recurrence of a state-space layer: 512 steps of 1536 channels."""

from tensorir.script import tir as T


@T.prim_func
def main(
    Gate: T.Buffer((512, 1536), "float32"),
    X: T.Buffer((512, 1536), "float32"),
    Y: T.Buffer((512, 1536), "float32"),
):
    for t, c in T.grid(512, 1536):
        with T.block("step"):
            vt = T.axis.scan(512, t)
            vc = T.axis.spatial(1536, c)
            Y[vt, vc] = T.if_then_else(vt == 0, 0.0, Y[vt - 1, vc]) * Gate[vt, vc] + X[vt, vc]
