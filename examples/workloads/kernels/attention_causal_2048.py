"""Causal attention of 4 heads of 64 over 2048 tokens."""

from tensorir.script import tir as T


@T.prim_func
def main(
    Q: T.Buffer((4, 2048, 64), "float32"),
    K: T.Buffer((4, 2048, 64), "float32"),
    V: T.Buffer((4, 2048, 64), "float32"),
    Y: T.Buffer((4, 2048, 64), "float32"),
):
    Score = T.alloc_buffer((4, 2048, 2048), "float32")
    Masked = T.alloc_buffer((4, 2048, 2048), "float32")
    Max = T.alloc_buffer((4, 2048), "float32")
    Exp = T.alloc_buffer((4, 2048, 2048), "float32")
    Sum = T.alloc_buffer((4, 2048), "float32")
    Prob = T.alloc_buffer((4, 2048, 2048), "float32")
    for h_, i_, j_, k_ in T.grid(4, 2048, 2048, 64):
        with T.block("score"):
            h, i, j, k = T.axis.remap("SSSR", [h_, i_, j_, k_])
            with T.init():
                Score[h, i, j] = T.float32(0)
            Score[h, i, j] = Score[h, i, j] + Q[h, i, k] * K[h, j, k]
    for h_, i_, j_ in T.grid(4, 2048, 2048):
        with T.block("mask"):
            h, i, j = T.axis.remap("SSS", [h_, i_, j_])
            Masked[h, i, j] = T.if_then_else(j <= i, Score[h, i, j] * 0.125, T.min_value("float32"))
    for h_, i_, j_ in T.grid(4, 2048, 2048):
        with T.block("max"):
            h, i, j = T.axis.remap("SSR", [h_, i_, j_])
            with T.init():
                Max[h, i] = T.min_value("float32")
            Max[h, i] = T.max(Max[h, i], Masked[h, i, j])
    for h_, i_, j_ in T.grid(4, 2048, 2048):
        with T.block("exp"):
            h, i, j = T.axis.remap("SSS", [h_, i_, j_])
            Exp[h, i, j] = T.exp(Masked[h, i, j] - Max[h, i])
    for h_, i_, j_ in T.grid(4, 2048, 2048):
        with T.block("sum"):
            h, i, j = T.axis.remap("SSR", [h_, i_, j_])
            with T.init():
                Sum[h, i] = T.float32(0)
            Sum[h, i] = Sum[h, i] + Exp[h, i, j]
    for h_, i_, j_ in T.grid(4, 2048, 2048):
        with T.block("prob"):
            h, i, j = T.axis.remap("SSS", [h_, i_, j_])
            Prob[h, i, j] = Exp[h, i, j] / Sum[h, i]
    for h_, i_, k_, j_ in T.grid(4, 2048, 64, 2048):
        with T.block("context"):
            h, i, k, j = T.axis.remap("SSSR", [h_, i_, k_, j_])
            with T.init():
                Y[h, i, k] = T.float32(0)
            Y[h, i, k] = Y[h, i, k] + Prob[h, i, j] * V[h, j, k]
