"""The log-probabilities of 64 tokens over a vocabulary of 32000."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((64, 32000), "float32"),
    Y: T.Buffer((64, 32000), "float32"),
):
    Max = T.alloc_buffer((64,), "float32")
    Sum = T.alloc_buffer((64,), "float32")
    for i, k in T.grid(64, 32000):
        with T.block("max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], X[vi, vk])
    for i, k in T.grid(64, 32000):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] += T.exp(X[vi, vk] - Max[vi])
    for i, j in T.grid(64, 32000):
        with T.block("log"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] - Max[vi] - T.log(Sum[vi])
