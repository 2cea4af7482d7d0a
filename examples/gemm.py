"""A float32 matrix multiplication, optimized one step at a time. `scripts/demo` times the steps.

Each function schedules the original program, and adds one optimization to the previous function's.
"""

import numpy as np

import tensorir
from tensorir import Schedule
from tensorir.script import tir as T


def matmul(m, n, k):
    @T.prim_func
    def main(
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

    return main


def unscheduled(sch: Schedule):
    """Three loops, as written."""


def blocking(sch: Schedule):
    """Work on 32 x 32 tiles of C, so that each tile's operands stay in the cache."""
    i, j, k = sch.get_loops("C")
    i0, i1 = sch.split(i, [None, 32])
    j0, j1 = sch.split(j, [None, 32])
    k0, k1 = sch.split(k, [None, 4])
    sch.reorder(i0, j0, k0, k1, i1, j1)


def vectorizing(sch: Schedule):
    """Compute each row of the tile as a vector."""
    blocking(sch)
    sch.vectorize(sch.get_loops("C")[-1])


def loop_order(sch: Schedule):
    """Do four reduction steps per row at a time, so that the row stays in registers."""
    vectorizing(sch)
    *_, k1, i1, _ = sch.get_loops("C")
    sch.reorder(i1, k1)
    sch.unroll(k1)


def packing(sch: Schedule):
    """Pack B into panels, so that a tile reads it contiguously."""
    loop_order(sch)
    packed = sch.cache_read("C", 1, "global")
    sch.transform_layout(packed, ("write", 0), lambda k, j: (j // 32, k, j % 32))
    sch.vectorize(sch.split(sch.get_loops(packed)[-1], [None, 32])[1])


def write_cache(sch: Schedule):
    """Accumulate in a small contiguous tile, and write C once."""
    packing(sch)
    _, j0, k0, *_ = sch.get_loops("C")
    tile = sch.cache_write("C", 0, "local")
    sch.reverse_compute_at(tile, j0)
    sch.vectorize(sch.get_loops(tile)[-1])
    sch.decompose_reduction("C", k0)


def threads(sch: Schedule):
    """Parallelize the loop over rows of tiles, and the packing."""
    write_cache(sch)
    sch.parallel(sch.get_loops("C_update")[0])
    sch.parallel(sch.get_loops("B_global")[0])


def micro_kernel(target="llvm"):
    """The name, rows and columns of the register tile that suits a target."""
    machine = tensorir.Target(target)
    if machine.arch == "aarch64":
        return "arm.gemm_f32_neon", 8, 12
    if "avx512f" in machine.features:
        return "x86.gemm_f32_avx512", 6, 64
    return "x86.gemm_f32_avx2", 6, 16


def tensorize(sch: Schedule, target="llvm"):
    """Compute each register tile with a micro-kernel, with both operands packed for it.

    A thread packs a few panels of B, which stay in its L2 cache while all of A streams past.
    """
    intrinsic, rows, columns = micro_kernel(target)
    panels = 2 if columns >= 64 else 4
    block = sch.get_block("C")
    sch.pad_einsum(block, [rows, columns * panels, 1])

    # Where an operand had to be padded, its packing does the padding too.
    a, b = (sch.cache_read(block, index, "global") for index in (0, 1))
    c = sch.cache_write(block, 0, "global")
    for padding in sch.get_producers(a) + sch.get_producers(b):
        sch.compute_inline(padding)
    for cropping in sch.get_consumers(c):
        sch.reverse_compute_inline(cropping)
    sch.transform_layout(block, ("read", 0), lambda i, k: (i // rows, k, i % rows))
    sch.transform_layout(block, ("read", 1), lambda k, j: (j // columns, k, j % columns))

    i, j, k = sch.get_loops(block)
    i0, i1 = sch.split(i, [None, rows])
    j0, j1, j2 = sch.split(j, [None, panels, columns])
    sch.reorder(j0, i0, j1, k, i1, j2)
    sch.compute_at(b, j0)
    sch.reverse_compute_at(c, j1)
    init = sch.decompose_reduction(block, k)
    sch.tensorize(k, intrinsic)

    for tile in init, c:
        row, column = sch.get_loops(tile)[-2:]
        sch.unroll(row)
        sch.vectorize(column)
    sch.annotate(row, "tir.prefetch_stores", True)
    sch.vectorize(sch.split(sch.get_loops(b)[-1], [None, columns])[1])
    row, step = sch.get_loops(a)
    panel, row = sch.split(row, [None, rows])
    steps, step = sch.split(step, [None, 4])
    sch.reorder(panel, steps, step, row)
    sch.unroll(step)
    sch.vectorize(row)
    sch.parallel(panel)
    sch.parallel(j0)


STEPS = [unscheduled, blocking, vectorizing, loop_order, packing, write_cache, threads, tensorize]


def compiled(step, m, n, k):
    sch = Schedule(matmul(m, n, k))
    step(sch)
    return tensorir.build(sch.mod)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.random((300, 200), np.float32), rng.random((200, 100), np.float32)
    c = np.empty((300, 100), np.float32)
    kernel = compiled(tensorize, 300, 100, 200)
    kernel(a, b, c)
    np.testing.assert_allclose(c, a @ b, rtol=1e-4)
    print("It agrees with numpy:", kernel.benchmark(a, b, c))
