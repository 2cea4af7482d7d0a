"""The argmax of 8 rows of 50257 logits."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((8, 50257), "float32"),
    Y: T.Buffer((8,), "int32"),
):
    Best = T.alloc_buffer((8,), "float32")
    for i_, k_ in T.grid(8, 50257):
        with T.block("argmax"):
            i, k = T.axis.remap("SR", [i_, k_])
            with T.init():
                Y[i] = -1
                Best[i] = T.min_value("float32")
            keep = Best[i] > X[i, k] or (Best[i] == X[i, k] and Y[i] < k)
            index = T.Select(keep, Y[i], k)
            value = T.Select(keep, Best[i], X[i, k])
            Y[i] = index
            Best[i] = value
