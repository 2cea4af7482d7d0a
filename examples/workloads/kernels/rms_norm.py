"""Llama's RMS normalisation of 512 tokens."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((512, 4096), "float32"),
    Gain: T.Buffer((4096,), "float32"),
    Y: T.Buffer((512, 4096), "float32"),
):
    Sum = T.alloc_buffer((512,), "float32")
    for i, k in T.grid(512, 4096):
        with T.block("squares"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = 0.0
            Sum[vi] += X[vi, vk] * X[vi, vk]
    for i, j in T.grid(512, 4096):
        with T.block("scale"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[vi, vj] * T.rsqrt(Sum[vi] / 4096.0 + 1e-6) * Gain[vj]
