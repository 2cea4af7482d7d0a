"""A linear layer of 12 tokens with a LoRA adapter of rank 16."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((12, 2048), "float32"),
    W: T.Buffer((2048, 2048), "float32"),
    Down: T.Buffer((16, 2048), "float32"),
    Up: T.Buffer((2048, 16), "float32"),
    Y: T.Buffer((12, 2048), "float32"),
):
    Base = T.alloc_buffer((12, 2048), "float32")
    Low = T.alloc_buffer((12, 16), "float32")
    Delta = T.alloc_buffer((12, 2048), "float32")
    for i, j, k in T.grid(12, 2048, 2048):
        with T.block("base"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Base[vi, vj] = 0.0
            Base[vi, vj] += X[vi, vk] * W[vj, vk]
    for i, r, k in T.grid(12, 16, 2048):
        with T.block("down"):
            vi, vr, vk = T.axis.remap("SSR", [i, r, k])
            with T.init():
                Low[vi, vr] = 0.0
            Low[vi, vr] += X[vi, vk] * Down[vr, vk]
    for i, j, r in T.grid(12, 2048, 16):
        with T.block("up"):
            vi, vj, vr = T.axis.remap("SSR", [i, j, r])
            with T.init():
                Delta[vi, vj] = 0.0
            Delta[vi, vj] += Low[vi, vr] * Up[vj, vr]
    for i, j in T.grid(12, 2048):
        with T.block("add"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = Base[vi, vj] + Delta[vi, vj] * 2.0
