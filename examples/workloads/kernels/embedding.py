"""An embedding lookup of 512 tokens (ids are the format's 0 to 255) plus positions."""

from tensorir.script import tir as T


@T.prim_func
def main(
    Ids: T.Buffer((512,), "uint32"),
    Table: T.Buffer((4096, 768), "float32"),
    P: T.Buffer((512, 768), "float32"),
    Y: T.Buffer((512, 768), "float32"),
):
    for i_, j_ in T.grid(512, 768):
        with T.block("gather"):
            i, j = T.axis.remap("SS", [i_, j_])
            Y[i, j] = Table[Ids[i], j] + P[i, j]
