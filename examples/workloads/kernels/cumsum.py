"""A running sum along 256 rows of 4096."""

from tensorir.script import tir as T


@T.prim_func
def main(
    X: T.Buffer((256, 4096), "float32"),
    Y: T.Buffer((256, 4096), "float32"),
):
    for i_, j_ in T.grid(256, 4096):
        with T.block("scan"):
            i = T.axis.spatial(256, i_)
            j = T.axis.scan(4096, j_)
            Y[i, j] = T.if_then_else(j == 0, T.float32(0), Y[i, j - 1]) + X[i, j]
