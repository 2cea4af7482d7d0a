"""Mistral's sliding-window attention: 1024 tokens, of which each sees 256."""

from tensorir.script import tir as T


@T.prim_func
def main(
    Q: T.Buffer((4, 1024, 128), "float32"),
    K: T.Buffer((4, 1024, 128), "float32"),
    V: T.Buffer((4, 1024, 128), "float32"),
    Y: T.Buffer((4, 1024, 128), "float32"),
):
    Score = T.alloc_buffer((4, 1024, 1024), "float32")
    Logit = T.alloc_buffer((4, 1024, 1024), "float32")
    Max = T.alloc_buffer((4, 1024), "float32")
    Exp = T.alloc_buffer((4, 1024, 1024), "float32")
    Sum = T.alloc_buffer((4, 1024), "float32")
    Total = T.alloc_buffer((4, 1024, 128), "float32")
    for h, i, j, d in T.grid(4, 1024, 1024, 128):
        with T.block("score"):
            vh, vi, vj, vd = T.axis.remap("SSSR", [h, i, j, d])
            with T.init():
                Score[vh, vi, vj] = 0.0
            Score[vh, vi, vj] += Q[vh, vi, vd] * K[vh, vj, vd]
    for h, i, j in T.grid(4, 1024, 1024):
        with T.block("logit"):
            vh, vi, vj = T.axis.remap("SSS", [h, i, j])
            Logit[vh, vi, vj] = T.if_then_else(
                vj <= vi and vi - vj < 256, Score[vh, vi, vj] * 0.09, -1e9
            )
    for h, i, j in T.grid(4, 1024, 1024):
        with T.block("max"):
            vh, vi, vj = T.axis.remap("SSR", [h, i, j])
            with T.init():
                Max[vh, vi] = T.min_value("float32")
            Max[vh, vi] = T.max(Max[vh, vi], Logit[vh, vi, vj])
    for h, i, j in T.grid(4, 1024, 1024):
        with T.block("exp"):
            vh, vi, vj = T.axis.remap("SSS", [h, i, j])
            Exp[vh, vi, vj] = T.exp(Logit[vh, vi, vj] - Max[vh, vi])
    for h, i, j in T.grid(4, 1024, 1024):
        with T.block("sum"):
            vh, vi, vj = T.axis.remap("SSR", [h, i, j])
            with T.init():
                Sum[vh, vi] = 0.0
            Sum[vh, vi] += Exp[vh, vi, vj]
    for h, i, d, j in T.grid(4, 1024, 128, 1024):
        with T.block("context"):
            vh, vi, vd, vj = T.axis.remap("SSSR", [h, i, d, j])
            with T.init():
                Total[vh, vi, vd] = 0.0
            Total[vh, vi, vd] += Exp[vh, vi, vj] * V[vh, vj, vd]
    for h, i, d in T.grid(4, 1024, 128):
        with T.block("divide"):
            vh, vi, vd = T.axis.remap("SSS", [h, i, d])
            Y[vh, vi, vd] = Total[vh, vi, vd] / Sum[vh, vi]
