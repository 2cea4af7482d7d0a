"""What the assembly looks like. Naming the CPU makes these the same on every host."""

import re

import numpy as np
import pytest

import tensorir
from tensorir import KernelError
from tensorir.codegen.llvm import jit
from tensorir.runtime import support_source

HASWELL = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
SKYLAKE = "llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512"
ARM = "llvm -mtriple=aarch64-linux-gnu"


def assembly(text, target):
    return tensorir.build(tensorir.parse(text), target).get_source("asm")


def loops(text):
    """The instructions of each loop that is a single block."""
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\t.*\1\n)", text, re.MULTILINE)
    return [body.splitlines() for _, body in blocks]


def tiled_gemm(rows, columns):
    def each(statement):
        tile = "acc[T.ramp({0}, 1, {1})]"
        return "; ".join(
            statement.format(r=r, acc=tile.format(r * columns, columns)) for r in range(rows)
        )

    return f"""
@T.prim_func
def main(A: T.Buffer((65536,), "float32"), B: T.Buffer((65536,), "float32"), C: T.Buffer((65536,), "float32")):
    for t in T.parallel(16):
        acc = T.decl_buffer(({rows * columns},), "float32", scope="local")
        {each(f"{{acc}} = T.broadcast(T.float32(0), {columns})")}
        for k in range(256):
            {each(f"{{acc}} = {{acc}} + A[t * 4096 + k * {rows} + {{r}}] * B[T.ramp(k * {columns}, 1, {columns})]")}
        {each(f"C[T.ramp(t * 1024 + {{r}} * {columns}, 1, {columns})] = {{acc}}")}
"""


@pytest.mark.parametrize(
    ("target", "rows", "columns", "fma", "count"),
    [
        (HASWELL, 6, 16, r"vfmadd.*ymm", 12),
        (HASWELL, 4, 24, r"vfmadd.*ymm", 12),
        (SKYLAKE, 12, 32, r"vfmadd.*zmm", 24),
        (ARM, 8, 12, r"fmla.*\.4s", 24),
    ],
)
def test_a_register_tile_stays_in_registers(target, rows, columns, fma, count):
    found = loops(assembly(tiled_gemm(rows, columns), target))
    loop = max(found, key=lambda lines: sum(bool(re.search(fma, line)) for line in lines))
    fmas = sum(bool(re.search(fma, line)) for line in loop)
    assert fmas and fmas % count == 0
    assert not [line for line in loop if re.search(r"%rsp|%rbp|\bsp\b|vmovaps\t%", line)]
    assert len(loop) < 2.2 * fmas


ELEMENTWISE = """
@T.prim_func
def main(A: T.Buffer((4096,), "float32"), B: T.Buffer((4096,), "float32")):
    for i in range(4096):
        B[i] = {}
"""


def test_a_plain_loop_is_vectorized_with_its_math_inline():
    text = assembly(
        ELEMENTWISE.format("T.exp(A[i]) + T.log(A[i]) + T.tanh(A[i]) + T.erf(A[i])"), HASWELL
    )
    assert re.search(r"vfmadd\w+ps.*ymm", text)
    assert not re.search(r"vfmadd\w+ss|expf|logf|tanhf|erff", text)


def test_relu_needs_no_comparison():
    text = assembly(ELEMENTWISE.format("T.max(A[i], T.float32(0))"), HASWELL)
    assert "vmaxps" in text
    assert "vcmp" not in text


@pytest.mark.parametrize("spec", [HASWELL, ARM])
@pytest.mark.parametrize("part", ["entry", "failure", "pool", "workspace"])
def test_the_native_runtime_compiles_for_either_host(spec, part):
    target = tensorir.Target(spec)
    assert "tensorir_" in jit.assembly(support_source(part, target.arch), target)


def test_code_for_another_machine_can_be_read_but_not_run():
    other = ARM if tensorir.Target().arch == "x86_64" else HASWELL
    kernel = tensorir.build(tensorir.parse(ELEMENTWISE.format("A[i] * A[i]")), other)
    assert "fmul" in kernel.get_source()
    with pytest.raises(KernelError, match="cannot run here: it is for"):
        kernel(np.zeros(4096, "f"), np.zeros(4096, "f"))


@pytest.mark.skipif(tensorir.Target().arch != "x86_64", reason="an x86 CPU")
def test_code_for_a_feature_that_the_host_lacks_does_not_run():
    lacking = "amx-tile" if "amx-tile" not in tensorir.Target().features else "xop"
    kernel = tensorir.build(tensorir.parse(ELEMENTWISE.format("A[i]")), f"llvm -mattr=+{lacking}")
    with pytest.raises(KernelError, match=f"cannot run here: it may use .*{lacking}"):
        kernel(np.zeros(4096, "f"), np.zeros(4096, "f"))


@pytest.mark.parametrize("width", [17, 33, 129])
@pytest.mark.parametrize(
    ("wide", "narrow"), [("int32", "int8"), ("int32", "int16"), ("int64", "int32")]
)
def test_a_narrowing_store_of_one_lane_writes_only_that_lane(width, wide, narrow):
    text = f"""
@T.prim_func
def main(A: T.Buffer(({width},), "{wide}"), B: T.Buffer(({width},), "{narrow}")):
    for j in T.vectorized(16):
        if j < 1:
            B[{width - 1} + j] = T.Cast("{narrow}", A[{width - 1} + j])
"""
    size = np.dtype(narrow).itemsize
    code = assembly(text, "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v4")
    (store,) = re.findall(rf"\t(\w+)\t.*, {(width - 1) * size}\(%\w+\)$", code, re.MULTILINE)
    widths = {1: ("movb", "vpextrb"), 2: ("movw", "vpextrw"), 4: ("movl", "vmovd", "vmovss")}
    assert store in widths[size]
