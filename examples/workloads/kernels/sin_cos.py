"""Rotary tables: the sine plus the cosine of position times frequency."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((2048, 64), "float32"),
    Y: T.Buffer((2048, 64), "float32"),
):
    for i_, j_ in T.grid(2048, 64):
        with T.block("trig"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = T.sin(X[i, j] * 100.0) + T.cos(X[i, j] * 100.0)
