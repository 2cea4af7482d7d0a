"""Shared and local memory: cooperative fetches, barriers, vectors, pipelines and reuse."""

import numpy as np
import pytest
from lowering.gpu.programs import assert_refused, assert_right, block, on_gpu, source, threaded
from schedule.programs import SYMBOLIC, chain, double, matmul
from support.gpu import each_dialect, needs_cxx, runner

import tensorir

BARRIER = "__syncthreads();"


def tiled(sch, scope="shared"):
    """A product by 4 x 4 threads, which fetch tiles of both operands together."""
    i, j, k = sch.get_loops("C")
    (by, ty), (bx, tx), (k0, k1) = (sch.split(loop, [None, 4]) for loop in (i, j, k))
    sch.reorder(by, bx, ty, tx, k0, k1)
    for loop, tag in (
        (by, "blockIdx.y"),
        (bx, "blockIdx.x"),
        (ty, "threadIdx.y"),
        (tx, "threadIdx.x"),
    ):
        sch.bind(loop, tag)
    fetches = []
    for operand in 0, 1:
        fetches.append(sch.cache_read("C", operand, scope))
        sch.compute_at(fetches[-1], k0)
        y, x = sch.get_loops(fetches[-1])[-2:]
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")
    return k0, fetches


def pipelined(sch, loop, stages, order=None, asynchronous=()):
    sch.annotate(loop, "software_pipeline_stage", stages)
    sch.annotate(loop, "software_pipeline_order", order or list(range(len(stages))))
    sch.annotate(loop, "software_pipeline_async_stages", list(asynchronous))


@each_dialect
@pytest.mark.parametrize(("n", "scope"), [(10, "shared"), (SYMBOLIC, "shared.dyn")])
def test_a_cooperative_fetch_needs_two_barriers(target, n, scope):
    with on_gpu(matmul(n), target, n=9) as sch:
        tiled(sch, scope)
    assert source(sch).count(BARRIER) == 2


@each_dialect
def test_a_fetch_that_is_not_bound_is_made_by_one_thread(target):
    with on_gpu(matmul(8), target) as sch:
        i, j, _ = sch.get_loops("C")
        sch.bind(i, "blockIdx.x")
        sch.bind(j, "threadIdx.x")
        sch.compute_at(sch.cache_read("C", 0, "shared"), j)
    assert "if (j == 0)" in source(sch)


@each_dialect
def test_shared_scratch_that_differs_by_thread_is_copied_for_each(target):
    text = """
    for i in tx(n):
        S = T.alloc_buffer((2,), "float32", scope="shared")
        S[0] = A[i]
        S[1] = S[0] + 1.0
        B[i] = S[0] * S[1]
    """
    assert_right(program := threaded(text, A="n", B="n"), target)
    assert "S[16];" in source(program) and BARRIER not in source(program)


@each_dialect
def test_a_global_temporary_that_each_thread_computes_for_itself_becomes_local(target):
    with on_gpu(chain(8, "C[vi, vj] = B[vi, 0] + B[vi, vj]"), target) as sch:
        i, j = sch.get_loops("C")
        sch.compute_at("B", j)
        sch.bind(i, "blockIdx.x")
        sch.bind(j, "threadIdx.x")
    assert "float B[" in source(sch)


@each_dialect
def test_kernels_pass_values_through_device_temporaries_under_a_host_loop(target):
    text = """
    Next = T.alloc_buffer((n,), "float32")
    for step in range(3):
        for i in bx(n):
            Next[i] = A[(i + 1) % n] + T.float32(step)
        for i in bx(n):
            A[i] = Next[i]
    """
    assert_right(program := threaded(text, n=SYMBOLIC, A="n"), target, n=5)
    assert "main_kernel_1(" in source(program)


@each_dialect
@pytest.mark.parametrize(
    "loop", ["for i in tx(n):", 'with T.launch_thread("threadIdx.x", n) as i:']
)
def test_threads_may_cooperate_as_they_do_in_cuda_c(target, loop):
    text = f"""
    S = T.alloc_buffer((n,), "float32", scope="shared")
    {loop}
        S[i] = A[i]
        for step in range(3):
            if i < 4 >> step:
                S[i] += S[i + (4 >> step)]
        B[i] = S[0]
    """
    a, b = np.arange(8, dtype="float32"), np.zeros(8, "float32")
    runner(threaded(text, A="n", B="n"), target)(a, b)
    assert (b == 28).all()


@each_dialect
def test_a_barrier_comes_out_from_under_a_condition_on_the_thread(target):
    text = """
    S = T.alloc_buffer((n,), "float32", scope="shared")
    with T.launch_thread("threadIdx.x", 12) as i:
        if i < n:
            x = A[i]
            for j in range(2):
                S[i] = x + T.float32(j)
                B[i] += S[7 - i]
    """
    a, b = np.arange(8, dtype="float32"), np.zeros(8, "float32")
    runner(threaded(text, A="n", B="n"), target)(a, b)
    np.testing.assert_array_equal(b, 2 * a[::-1] + 1)


@each_dialect
def test_threads_meet_in_global_memory_behind_a_barrier(target):
    text = "for b in bx(1):\n for i in tx(n):\n  A[i] *= 2.0\n for i in tx(n):\n  B[i] = A[7 - i]"
    assert_right(program := threaded(text, A="n", B="n"), target)
    assert source(program).count(BARRIER) == 1


@each_dialect
def test_a_buffer_takes_the_place_of_one_that_is_done_with(target):
    steps = "".join(
        f"\n for i in tx(n):\n  {to}[i] = {was}[n - 1 - i] + 1.0"
        for was, to in zip("APQR", "PQRB", strict=True)
    )
    buffers = [f'{x} = T.alloc_buffer((n,), "float32", scope="shared")' for x in "PQR"]
    assert_right(
        program := threaded(*buffers, f"for b in bx(1):{steps}", n=64, A="n", B="n"), target
    )
    assert "arena[512]" in source(program)


@each_dialect
def test_a_buffer_fills_the_gap_between_two_live_ones(target):
    stores = (
        "P[i] = A[i]",
        "Q[i] = P[n - 1 - i] + 1.0",
        "R[i] = Q[n - 1 - i] * 2.0",
        "S[i] = R[n - 1 - i] + P[i]",
        "B[i] = S[n - 1 - i]",
    )
    steps = "".join(f"\n for i in tx(n):\n  {store}" for store in stores)
    buffers = [f'{x} = T.alloc_buffer((n,), "float32", scope="shared")' for x in "PQRS"]
    program = threaded(*buffers, f"for b in bx(1):{steps}", n=64, A="n", B="n")
    assert_right(program, target)
    assert "arena[768]" in source(program)


@each_dialect
@pytest.mark.parametrize("size", ["20000", "n"])
def test_shared_memory_that_is_large_or_of_any_size_is_dynamic(target, size):
    text = f"""
    S = T.alloc_buffer(({size},), "float32", scope="shared")
    for b in bx(1):
        for i in range({size}):
            S[i] = A[i]
        for i in range({size}):
            B[i] = S[{size} - 1 - i]
    """
    program = threaded(text, n=SYMBOLIC if size == "n" else size, A="n", B="n")
    assert_right(program, f"{target} -max_shared_memory_per_block=90000", n=37)
    assert "extern __shared__" in source(program)


@each_dialect
@pytest.mark.parametrize(("n", "is_wide"), [(16, True), (15, False), (SYMBOLIC, False)])
def test_vectors_are_loaded_whole_only_where_they_are_aligned(target, n, is_wide):
    with on_gpu(double(n), target) as sch:
        i, j = sch.get_loops("B")
        sch.bind(i, "blockIdx.x")
        sch.vectorize(sch.split(j, [None, 4])[1])
    assert ("uint4" in source(sch)) == ("vload4" in source(sch, "opencl")) == is_wide


@needs_cxx
def test_storage_align_removes_the_conflicts_of_a_transpose():
    def conflicts(offset):
        with on_gpu(
            program := threaded(
                block("B", "B[vi, vj] = A[vj, vi]", i=32, j=32), A="32, 32", B="32, 32"
            )
        ) as sch:
            copy = sch.cache_read("B", 0, "shared")
            sch.compute_at(copy, top := sch.add_unit_loop(sch.get_loops("B")[0]))
            sch.bind(top, "blockIdx.x")
            sch.storage_align(copy, 0, 0, 32, offset)
            for each in copy, "B":
                sch.bind(sch.get_loops(each)[-1], "threadIdx.x")
        return runner(sch)(*np.ones((2, 32, 32), "float32")).bank_conflicts

    assert (conflicts(0), conflicts(1)) == (32 * 31, 0)


@each_dialect
def test_virtual_threads_share_one_fetch(target):
    with on_gpu(matmul(8), target) as sch:
        i, j, k = sch.get_loops("C")
        v, t = sch.split(j, [2, 4])
        sch.reverse_compute_at(sch.cache_write("C", 0, "local"), t)
        for loop, tag in (i, "blockIdx.x"), (v, "vthread.x"), (t, "threadIdx.x"):
            sch.bind(loop, tag)
        sch.compute_at(sch.cache_read("C", 1, "shared"), k)
    text = source(sch)
    assert "C_local[2]" in text and text.index("B_shared[ax0] =") < text.index("j_0 = 0")


@each_dialect
@pytest.mark.parametrize("n", [3, 18, SYMBOLIC])
@pytest.mark.parametrize(
    ("stages", "order", "asynchronous", "cells"),
    [([0, 0, 1], None, [], 32), ([0, 0, 1], [1, 2, 0], [], 16), ([0, 1, 3], None, [0, 1], 64)],
)
@pytest.mark.slow
def test_pipelines(target, n, stages, order, asynchronous, cells):
    with on_gpu(matmul(4 if n == 3 else n), target, n=6) as sch:
        pipelined(sch, tiled(sch)[0], stages, order, asynchronous)
    if n == 18:
        assert f"A_shared[{cells}];" in source(sch)
        assert ("cp.async" in source(sch)) == bool(asynchronous)


@needs_cxx
def test_double_buffering_needs_one_barrier_a_step():
    with on_gpu(matmul(16)) as sch:
        for fetch in tiled(sch)[1]:
            sch.annotate(fetch, "double_buffer_scope", 0)
    assert "A_shared[32];" in source(sch) and source(sch).count(BARRIER) == 2  # and one at the end


@each_dialect
def test_a_pipeline_inside_another_counts_as_three_parts(target):
    with on_gpu(matmul(12), target) as sch:
        k0, _ = tiled(sch)
        k1 = sch.get_loops("C")[-1]
        for operand in 0, 1:
            sch.compute_at(sch.cache_read("C", operand, "local"), k1)
        pipelined(sch, k1, [0, 0, 1])
        pipelined(sch, k0, [0, 0, 0, 1, 1], [0, 1, 3, 2, 4])
    assert "A_shared_local[2];" in source(sch)


@pytest.mark.parametrize(
    ("stages", "order", "cause"),
    [
        ([0, 1], None, "has 3 parts, but 2 stages"),
        ([1, 0, 0], None, "part 2 would overtake part 0 on A_shared"),
        ([0, 0, 0], [2, 1, 0], "would overtake"),
        ([0, 0, 1], [0, 0, 1], "each number from 0 to 2 once"),
        ([0, 0, -1], None, "a stage must be from 0"),
        (["a", 0, 1], None, "list of integers"),
    ],
)
def test_a_pipeline_that_is_wrong(stages, order, cause):
    sch = tensorir.Schedule(matmul(16))
    pipelined(sch, tiled(sch)[0], stages, order)
    assert_refused(sch, cause)


@needs_cxx
def test_a_loop_of_one_iteration_keeps_its_order():
    with on_gpu(matmul(4)) as sch:
        pipelined(sch, tiled(sch)[0], [1, 0, 0], [2, 1, 0])


@each_dialect
def test_an_array_that_threads_pass_values_through_is_read_again(target):
    steps = "B[i] = A[i]", "B[i + 1] += A[i]", "C[i] = 2.0 * B[i]"
    text = "for b in bx(1):" + "".join(f"\n for i in tx(n):\n  {step}" for step in steps)
    assert_right(program := threaded(text, n=64, A="n", B="n + 1", C="n"), target)
    assert "float* B" in source(program)


def test_a_copy_whose_source_is_overwritten_is_not_asynchronous():
    def text(target):
        notes = '{"software_pipeline_stage": [0, 0, 1], "software_pipeline_async_stages": [0]}'
        return source(
            threaded(
                f"""
        S = T.alloc_buffer((8,), "float32", scope="shared")
        for b in bx(1):
            for k in T.serial(4, annotations={notes}):
                for i in tx(8):
                    S[i] = A[k, i]
                for i in tx(8):
                    {target}[k, i] = 0.0
                for i in tx(8):
                    B[k, i] = S[7 - i]
        """,
                A="4, 8",
                B="4, 8",
                C="4, 8",
            )
        )

    assert "cp.async" in text("C") and "cp.async" not in text("A")


@each_dialect
def test_a_statement_reads_before_any_thread_writes(target):
    text = """
    S = T.alloc_buffer((n,), "float32", scope="shared")
    for b in bx(1):
        for i in tx(n):
            S[i] = A[i]
            for step in range(6):
                if i >= 1 << step:
                    S[i] += S[i - (1 << step)]
            B[i] = S[i] + 0.0 * S[n - 1]
    """
    runner(threaded(text, n=64, A="n", B="n"), target)(a := np.ones(64, "float32"), b := a * 0)
    np.testing.assert_array_equal(b, np.cumsum(a))


@each_dialect
def test_a_fetch_through_registers_counts_as_two_parts(target):
    with on_gpu(matmul(10), target) as sch:
        k0, fetches = tiled(sch)
        for fetch in fetches:
            sch.annotate(fetch, "tir.manifest_shared_memory_local_stage", 1)
        pipelined(sch, k0, [0, 0, 0, 0, 1], [0, 3, 1, 4, 2])
    assert "A_shared_local[0] = A[" in source(sch) and "A_shared[16];" in source(sch)
