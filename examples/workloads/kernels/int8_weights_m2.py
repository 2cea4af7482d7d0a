"""A linear layer of two tokens on 8-bit weights, with a scale for each feature."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((2, 2048), "float32"),
    W: T.Buffer((5632, 2048), "int8"),
    Scale: T.Buffer((5632,), "float32"),
    Y: T.Buffer((2, 5632), "float32"),
):
    Dot = T.alloc_buffer((2, 5632), "float32")
    for i, j, k in T.grid(2, 5632, 2048):
        with T.block("dense"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Dot[vi, vj] = 0.0
            Dot[vi, vj] += X[vi, vk] * T.float32(W[vj, vk])
    for i, j in T.grid(2, 5632):
        with T.block("scale"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = Dot[vi, vj] * Scale[vj]
