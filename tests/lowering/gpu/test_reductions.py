"""Reductions over loops that are bound to threads."""

import re

import numpy as np
import pytest
from lowering.gpu.programs import assert_right, block, kernel, on_gpu, source, threaded
from schedule.programs import SYMBOLIC
from support.gpu import assert_same_on_gpu, each_dialect, needs_cxx, needs_opencl, runner

import tensorir


def row_sums(n, dtype="float32", statement="B[vi] += A[vi, vk]", init="B[vi] = 3"):
    return kernel(block("B", statement, init, i=3, k="n"), n=n, A=f"3, n: {dtype}", B=f"3: {dtype}")


def across(sch, *counts, name="B"):
    i, k = sch.get_loops(name)
    sch.bind(i, "blockIdx.x")
    for loop, axis in zip(reversed(sch.split(k, [None, *counts])[1:]), "xyz", strict=False):
        sch.bind(loop, f"threadIdx.{axis}")


@each_dialect
@pytest.mark.parametrize("counts", [(32,), (8,), (7,), (48,), (200,), (3, 16), (2, 3, 5)])
def test_any_number_of_threads(target, counts):
    with on_gpu(row_sums(301), target) as sch:
        across(sch, *counts)
    assert ("__shfl_xor_sync" in source(sch)) == (counts != (7,))
    assert ("__shared__" in source(sch)) == (counts not in [(32,), (8,)])


@needs_opencl
def test_a_branch_with_a_barrier_ends_with_one_for_pocl():
    sums = block("B", "B[vi, vj] += A[vi, vj, vk]", "B[vi, vj] = 0", i=2, j=8, k=4)
    with on_gpu(kernel(sums, A="2, 8, 4: int32", B="2, 8: int32"), "opencl") as sch:
        i, j, k = sch.get_loops("B")
        sch.bind(k, "threadIdx.x")
        sch.bind(sch.split(i, [1, None])[0], "blockIdx.x")
        sch.blockize(k)
        sch.skew(sch.get_loops("B_o")[1], j, 2)
        assert re.search(r"barrier\(.*\);\s+}", tensorir.build(sch.mod, "opencl").get_source())


@each_dialect
@pytest.mark.parametrize("n", [0, 1, 70])
def test_a_symbolic_length(target, n):
    with on_gpu(row_sums(SYMBOLIC), target, n=n) as sch:
        across(sch, 32)


@each_dialect
@pytest.mark.parametrize(
    ("dtype", "statement"),
    [
        ("int8", "B[vi] = T.max(B[vi], A[vi, vk])"),
        ("int64", "B[vi] = B[vi] ^ A[vi, vk]"),
        ("float16", "B[vi] = B[vi] - A[vi, vk]"),
        ("float64", "B[vi] = T.min(A[vi, vk], B[vi])"),
    ],
)
def test_operators_and_types(target, dtype, statement):
    with on_gpu(row_sums(50, dtype, statement, None), target) as sch:
        across(sch, 16)


@each_dialect
@pytest.mark.parametrize("tags", ["xy", "yx"])
def test_several_results_in_a_block(target, tags):
    with on_gpu(row_sums(50), target) as sch:
        i, k = sch.get_loops("B")
        outer, inner = sch.split(k, [None, 8])
        sch.reorder(outer, inner, i)
        sch.bind(sch.add_unit_loop(outer), "blockIdx.x")
        sch.bind(inner, f"threadIdx.{tags[0]}")
        sch.bind(i, f"threadIdx.{tags[1]}")


@each_dialect
def test_each_thread_has_parts_of_several_results(target):
    with on_gpu(row_sums(64), target) as sch:
        i, k = sch.get_loops("B")
        sch.reorder(k, i)
        sch.bind(k, "threadIdx.x")
    assert "B_part[3];" in source(sch)


@each_dialect
def test_a_sum_without_a_block(target):
    assert_right(threaded("for k in tx(n):\n B[0] += A[k]", A="n", B="1"), target)


@each_dialect
def test_argmax_takes_the_first_of_equals(target):
    body = """
    is_new = Best[vi] < A[vi, vk] or (Best[vi] == A[vi, vk] and vk < At[vi])
    best = T.Select(is_new, A[vi, vk], Best[vi])
    at = T.Select(is_new, vk, At[vi])
    Best[vi] = best
    At[vi] = at
    """.replace("\n    ", "\n").strip()
    init = "Best[vi] = -99.0\n    At[vi] = -1"
    program = kernel(block("B", body, init, i=3, k="n"), n=100, A="3, n", Best="3", At="3: int32")
    with on_gpu(program, target) as sch:
        across(sch, 40)
    a = np.zeros((3, 100), "float32")
    a[:, [57, 18, 98]] = 1
    runner(sch, target)(a, np.empty(3, "float32"), at := np.empty(3, "int32"))
    assert at.tolist() == [18] * 3


@needs_cxx
def test_a_loop_that_both_reduces_and_moves_runs_serially():
    sch = tensorir.Schedule(program := row_sums(4))
    sch.bind(sch.fuse(*sch.get_loops("B")), "threadIdx.x")
    with pytest.warns(UserWarning, match="runs serially.*rfactor"):
        assert_same_on_gpu(program, sch)


@each_dialect
@pytest.mark.parametrize(
    "statement",
    [
        "if A[vi, vk] > 0.0:\n    B[vi] += A[vi, vk]",
        "if vk >= vi * 30:\n    B[vi] += A[vi, vk]",
        "if (vk ^ vi) & 1 == 1:\n    B[vi] += A[vi, vk]",
        "x = A[vi, vk]\nB[vi] += x * x",
        "for j in range(T.int32(A[vi, vk])):\n    B[vi] += 1.0",
    ],
)
def test_terms_that_may_be_left_out(target, statement):
    with on_gpu(row_sums(50, statement=statement), target) as sch:
        across(sch, 16)
    assert "shfl" in source(sch)


@needs_cxx
def test_the_warning_says_what_is_in_the_way():
    program = threaded("for k in tx(n):\n B[At[k] % 2] += A[k]", A="n", At="n: int32", B="2")
    with pytest.warns(UserWarning, match="Cannot reduce across threads"):
        assert_same_on_gpu(program, program)


@needs_cxx
def test_a_kernel_with_a_barrier_keeps_each_thread_s_sum_apart():
    text = """
    L = T.alloc_buffer((1,), "float32", scope="local")
    for b in bx(1):
        for i in tx(n):
            L[0] = 0.0
        T.tvm_storage_sync("shared")
        for i in tx(n):
            L[0] += A[i]
        for i in tx(n):
            B[i] = L[0]
    """
    runner(threaded(text, A="n", B="n"))(
        a := np.arange(8, dtype="float32"), b := np.ones(8, "float32")
    )
    np.testing.assert_array_equal(b, a)
