"""A float32 matrix product with tiles in shared memory and in registers."""

import numpy as np
from running import run

import tensorir
from tensorir.script import tir as T


def matmul(m, n, k):
    @T.prim_func
    def gemm(
        A: T.Buffer((m, k), "float32"),
        B: T.Buffer((k, n), "float32"),
        C: T.Buffer((m, n), "float32"),
    ):
        for i, j, r in T.grid(m, n, k):
            with T.block("C"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    C[vi, vj] = T.float32(0)
                C[vi, vj] += A[vi, vk] * B[vk, vj]

    return gemm


def scheduled(m, n, k):
    """A block of 8 x 8 threads computes 64 x 64 results. Each thread computes four 4 x 4 tiles,
    spaced apart so that neighbouring threads read neighbouring words."""
    sch = tensorir.Schedule(matmul(m, n, k))
    sums = sch.cache_write("C", 0, "local")
    i, j, r = sch.get_loops("C")
    by, vy, ty, yi = sch.split(i, [None, 2, 8, 4])
    bx, vx, tx, xi = sch.split(j, [None, 2, 8, 4])
    k0, k1 = sch.split(r, [None, 16])
    sch.reorder(by, bx, vy, vx, ty, tx, k0, k1, yi, xi)
    sch.reverse_compute_at(sums, tx)
    sch.vectorize(sch.get_loops(sums)[-1])
    for loop, tag in zip(
        (by, bx, vy, vx, ty, tx),
        ("blockIdx.y", "blockIdx.x", "vthread.y", "vthread.x", "threadIdx.y", "threadIdx.x"),
        strict=True,
    ):
        sch.bind(loop, tag)

    for operand in 0, 1:
        shared = sch.cache_read("C", operand, "shared")
        local = sch.cache_read("C", operand, "local")
        sch.compute_at(local, k1)
        sch.vectorize(sch.get_loops(local)[-1])
        sch.compute_at(shared, k0)
        # The block's threads fetch the tile cooperatively, four floats at a time.
        _, y, x, lane = sch.split(sch.fuse(*sch.get_loops(shared)[-2:]), [None, 8, 8, 4])
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")
        sch.vectorize(lane)
        if operand == 0:  # A stride of 18 puts the four rows that a warp reads in different banks.
            sch.storage_align(shared, 0, axis=0, factor=16, offset=2)
    sch.decompose_reduction("C", k0)
    return sch


def check(run, target="cuda", m=100, n=128, k=72):
    kernel = tensorir.build(scheduled(m, n, k).mod, target)
    a, b = np.random.rand(m, k).astype("float32"), np.random.rand(k, n).astype("float32")
    c = np.empty((m, n), "float32")
    run(kernel, a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    return kernel


if __name__ == "__main__":
    print(check(run).get_source())
