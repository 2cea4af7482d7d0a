"""Loops without blocks, auto-scheduled for GPUs and for the simulated NPU."""

from functools import partial

import loop_nests
import numpy as np
import pytest
from schedule.plain_loops import AWKWARD, program
from support import random_arguments, results
from support.checks import assert_arguments_equal
from support.fuzz.loop_runner import fuzz_loops
from support.gpu import needs_cxx, needs_opencl

import tensorir

NORMALIZE = """
s = 0
for i in range(n):
    s += X[i]
r = s // 3
for i in range(n):
    Y[i] = X[i] - r"""
WAVEFRONT = """
for i in range(1, n):
    for j in range(1, n):
        A[i, j] += A[i - 1, j] ^ A[i, j - 1]"""
SCRATCH_ROW = """
W = T.alloc_buffer((n,), "int32")
for i in range(n):
    for j in range(n):
        W[j] = A[i, j] + 1
    for j in range(n):
        A[i, j] = W[n - 1 - j]"""

EARLY_EXIT = SCRATCH_ROW + "\n    if A[i, 0] > 3:\n        break"


def checked(body, target):
    original = program(body)
    sch = tensorir.auto_schedule(original, target)
    kernel = tensorir.build(sch.mod, target)
    for n in 0, 1, 19:
        arguments = random_arguments(original, sizes={"n": n}, whole=True)
        got = results(kernel.emulate if target == "cuda" else kernel, arguments)
        expected = results(partial(tensorir.interpret, original), arguments)
        assert_arguments_equal(original, got, expected, f"at n = {n}, the kernel")
    return sch.mod.script()


@needs_cxx
@pytest.mark.slow
@pytest.mark.parametrize("name", ["jacobi_2d", "two_products"])
def test_an_example_in_the_emulator(name):
    func = loop_nests.load(name, small=True)
    kernel = tensorir.build(tensorir.auto_schedule(func, "cuda").mod, "cuda")
    assert "threadIdx.x" in kernel.get_source()
    arguments = loop_nests.arguments(name, func)
    runs = (results(run, arguments) for run in (kernel.emulate, tensorir.build(func)))
    for got, wanted in zip(*runs, strict=True):
        np.testing.assert_allclose(got, wanted, 0, 1e-5 * np.abs(wanted).max())


@needs_cxx
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (WAVEFRONT, "skewed into a wavefront"),
        (SCRATCH_ROW, "threadIdx.x"),
        (EARLY_EXIT, "one thread"),
    ],
    ids=["wavefront", "scratch row", "early exit"],
)
def test_a_nest_on_a_gpu(body, words):
    assert words in checked(body, "cuda")


@needs_opencl
@pytest.mark.slow
@pytest.mark.parametrize("seed", [290, 296, 300, 538, 587])
def test_a_random_nest_on_opencl(seed):
    if failure := fuzz_loops(seed, target="opencl").failure:
        pytest.fail(f"{failure.cause}\n{failure.report}", pytrace=False)


@pytest.mark.parametrize(
    "body",
    [NORMALIZE, AWKWARD["an alias"], AWKWARD["one scalar in two nests"]],
    ids=["a loaded let", "an alias", "a scalar variable"],
)
def test_on_the_npu(body):
    checked(body, "npu")


def test_a_product_of_three_loops_runs_on_the_cube():
    func = tensorir.parse("""
@T.prim_func
def main(A: T.Buffer((40, 50), "float16"), B: T.Buffer((50, 30), "float16"), C: T.Buffer((40, 30))):
    for i in range(40):
        for j in range(30):
            s = 0.0
            for k in range(50):
                s += T.float32(A[i, k]) * T.float32(B[k, j])
            C[i, j] = max(s, 0.0)
""")
    kernel = tensorir.build(tensorir.auto_schedule(func, "npu").mod, "npu")
    a, b, c = random_arguments(func, whole=True)
    kernel(a, b, c)
    np.testing.assert_array_equal(c, np.maximum(np.float32(a) @ np.float32(b), 0))
    assert '"cube"' in kernel.get_source()
