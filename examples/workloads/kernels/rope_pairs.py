"""Rotary embedding on interleaved pairs."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((9, 512, 64), "float32"),
    Cos: T.Buffer((512, 32), "float32"),
    Sin: T.Buffer((512, 32), "float32"),
    Y: T.Buffer((9, 512, 64), "float32"),
):
    for h_, i_, j_ in T.grid(9, 512, 64):
        with T.block("rope"):
            h, i, j = T.axis.remap("SSS", [h_, i_, j_])
            Y[h, i, j] = (
                X[h, i, j] * Cos[i, j // 2]
                + T.if_then_else(j % 2 == 0, -X[h, i, j + 1], X[h, i, j - 1]) * Sin[i, j // 2]
            )
