"""A softmax with one thread block per row, and cross-thread reductions for the maximum and sum."""

import numpy as np
from running import run

import tensorir
from tensorir.script import tir as T


@T.prim_func
def softmax(x: T.handle, y: T.handle):
    rows = T.int32()
    X = T.match_buffer(x, (rows, 1000), "float32")
    Y = T.match_buffer(y, (rows, 1000), "float32")
    Max = T.alloc_buffer((rows,), "float32")
    Sum = T.alloc_buffer((rows,), "float32")
    for i, k in T.grid(rows, 1000):
        with T.block("max"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Max[vi] = T.min_value("float32")
            Max[vi] = T.max(Max[vi], X[vi, vk])
    for i, k in T.grid(rows, 1000):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                Sum[vi] = T.float32(0)
            Sum[vi] += T.exp(X[vi, vk] - Max[vi])
    for i, j in T.grid(rows, 1000):
        with T.block("Y"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.exp(X[vi, vj] - Max[vi]) / Sum[vi]


def scheduled():
    sch = tensorir.Schedule(softmax)
    row, _ = sch.get_loops("Y")
    for reduction in "sum", "max":
        sch.compute_at(reduction, row)
        sch.set_scope(reduction, 0, "local")  # Every thread gets the result.
    for block in "max", "sum", "Y":
        _, thread = sch.split(sch.get_loops(block)[-1], [None, 128])
        sch.bind(thread, "threadIdx.x")
    sch.bind(row, "blockIdx.x")
    return sch


def check(run, target="cuda"):
    kernel = tensorir.build(scheduled().mod, target)
    x, y = np.random.randn(2, 7, 1000).astype("float32")
    run(kernel, x, y)
    powers = np.exp(x - x.max(1, keepdims=True))
    np.testing.assert_allclose(y, powers / powers.sum(1, keepdims=True), rtol=1e-5)
    return kernel


if __name__ == "__main__":
    print(check(run).get_source())
