"""GPT-2's GELU as it is exported, with pow(x, 3)."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((128, 3072), "float32"),
    Y: T.Buffer((128, 3072), "float32"),
):
    for i_, j_ in T.grid(128, 3072):
        with T.block("gelu"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = (
                0.5
                * X[i, j]
                * (1.0 + T.tanh(0.7978845608 * (X[i, j] + 0.044715 * T.pow(X[i, j], 3.0))))
            )
