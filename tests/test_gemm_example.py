import gemm
import numpy as np
import pytest
from support import assert_round_trips

import tensorir

TARGETS = [
    "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell",
    "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512",
    "llvm -mtriple=aarch64-linux-gnu",
]


def assert_multiplies(kernel, m, n, k):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    c = np.full((m, n), np.nan, np.float32)
    kernel(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-4)


@pytest.mark.parametrize("step", gemm.STEPS)
@pytest.mark.parametrize("shape", [(96, 64, 32), (37, 45, 19)])
def test_each_step(step, shape):
    assert_multiplies(gemm.compiled(step, *shape), *shape)


@pytest.mark.parametrize("shape", [(1, 1, 1), (6, 16, 1), (5, 100, 2), (200, 3, 77)])
def test_the_tensorized_schedule_at_odd_shapes(shape):
    assert_multiplies(gemm.compiled(gemm.tensorize, *shape), *shape)


def test_the_tensorized_schedule_at_symbolic_sizes():
    sch = tensorir.Schedule(gemm.matmul("m", "n", "k"))
    gemm.tensorize(sch)
    kernel = tensorir.build(sch.mod)
    assert "check_bounds" not in tensorir.lower(sch.mod).script()
    for shape in (1, 1, 1), (13, 70, 9), (64, 64, 64):
        assert_multiplies(kernel, *shape)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_each_micro_kernel_keeps_its_tile_in_registers(target):
    sch = tensorir.Schedule(gemm.matmul(50, 70, 300))
    gemm.tensorize(sch, target)
    assert_round_trips(sch.mod)
    assert_multiplies(tensorir.build(sch.mod), 50, 70, 300)  # It is plain script, so runs anywhere.
    _, rows, columns = gemm.micro_kernel(target)
    registers = rows * columns * 32 // tensorir.Target(target).vector_bits
    assembly = tensorir.build(sch.mod, target).get_source("asm")
    loops = [
        text
        for text in assembly.split(".LBB")
        if text.count("fmla") + text.count("vfmadd") >= registers
    ]
    assert loops
    assert not any("%rsp" in text or "[sp" in text for text in loops[:1])
