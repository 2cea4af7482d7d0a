"""The squared distances of 750 frames to EnCodec's 1024 codes."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((750, 128), "float32"),
    Code: T.Buffer((1024, 128), "float32"),
    Y: T.Buffer((750, 1024), "float32"),
):
    Frames = T.alloc_buffer((750,), "float32")
    Codes = T.alloc_buffer((1024,), "float32")
    Dot = T.alloc_buffer((750, 1024), "float32")
    for i, k in T.grid(750, 128):
        with T.block("frames"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Frames[vi] = 0.0
            Frames[vi] += X[vi, vk] * X[vi, vk]
    for j, k in T.grid(1024, 128):
        with T.block("codes"):
            vj, vk = T.axis.remap("SR", [j, k])
            with T.init():
                Codes[vj] = 0.0
            Codes[vj] += Code[vj, vk] * Code[vj, vk]
    for i, j, k in T.grid(750, 1024, 128):
        with T.block("dot"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Dot[vi, vj] = 0.0
            Dot[vi, vj] += X[vi, vk] * Code[vj, vk]
    for i, j in T.grid(750, 1024):
        with T.block("distance"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = Frames[vi] - 2.0 * Dot[vi, vj] + Codes[vj]
