"""Adds two vectors of any length, with four elements per thread."""

import numpy as np
from running import run

import tensorir
from tensorir.script import tir as T


@T.prim_func
def add(a: T.handle, b: T.handle, c: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n,), "float32")
    B = T.match_buffer(b, (n,), "float32")
    C = T.match_buffer(c, (n,), "float32")
    for i in range(n):
        with T.block("C"):
            vi = T.axis.spatial(n, i)
            C[vi] = A[vi] + B[vi]


def scheduled():
    sch = tensorir.Schedule(add)
    block, thread, lane = sch.split(sch.get_loops("C")[0], [None, 128, 4])
    sch.bind(block, "blockIdx.x")
    sch.bind(thread, "threadIdx.x")
    sch.vectorize(lane)
    return sch


def check(run, target="cuda"):
    kernel = tensorir.build(scheduled().mod, target)
    for n in 1, 512, 10_003:
        a, b, c = np.random.rand(3, n).astype("float32")
        run(kernel, a, b, c)
        np.testing.assert_array_equal(c, a + b)
    return kernel


if __name__ == "__main__":
    print(check(run).get_source())
