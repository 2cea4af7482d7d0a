"""One step of an LSTM of 512 units for a batch of 8: the new hidden state."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((8, 1024), "float32"),
    W: T.Buffer((2048, 1024), "float32"),
    Cell: T.Buffer((8, 512), "float32"),
    Y: T.Buffer((8, 512), "float32"),
):
    Gate = T.alloc_buffer((8, 2048), "float32")
    State = T.alloc_buffer((8, 512), "float32")
    for i, j, k in T.grid(8, 2048, 1024):
        with T.block("gates"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                Gate[vi, vj] = 0.0
            Gate[vi, vj] += X[vi, vk] * W[vj, vk]
    for i, j in T.grid(8, 512):
        with T.block("state"):
            vi, vj = T.axis.remap("SS", [i, j])
            State[vi, vj] = T.sigmoid(Gate[vi, vj + 512]) * Cell[vi, vj] + T.sigmoid(
                Gate[vi, vj]
            ) * T.tanh(Gate[vi, vj + 1024])
    for i, j in T.grid(8, 512):
        with T.block("hidden"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.sigmoid(Gate[vi, vj + 1536]) * T.tanh(State[vi, vj])
