"""A signed 8-bit linear layer, requantised by a shift to 8 bits."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((256, 768), "int8"),
    W: T.Buffer((3072, 768), "int8"),
    Y: T.Buffer((256, 3072), "int8"),
):
    Acc = T.alloc_buffer((256, 3072), "int32")
    for i_, j_, k_ in T.grid(256, 3072, 768):
        with T.block("dense"):
            i, j, k = T.axis.remap("SSR", [i_, j_, k_])
            with T.init():
                Acc[i, j] = 0
            Acc[i, j] = Acc[i, j] + T.cast(X[i, k], "int32") * T.cast(W[j, k], "int32")
    for i_, j_ in T.grid(256, 3072):
        with T.block("requantize"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = T.cast(T.max(T.min(T.shift_right(Acc[i, j] + 2048, 12), 127), -128), "int8")
