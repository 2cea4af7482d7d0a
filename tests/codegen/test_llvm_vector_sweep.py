"""A small native part of scripts/sweep_vectors.py, and proof that the sweep sees faults."""

import os
from dataclasses import replace

import pytest
from support.sweep import Kernel, Sweep, kernels_for, runner
from support.tools import needs_programs

from tensorir.codegen.llvm.jit import joined_object_code

pytestmark = needs_programs("cc", install="apt-get install gcc")

PAIRS = [
    ("int32", "int8"),
    ("int64", "uint32"),
    ("int16", "bool"),
    ("float32", "bfloat16"),
    ("float64", "int16"),
    ("uint8", "float16"),
]
COPY = Kernel("copy", "\n    for j in range(4):\n        {cast}", 4, 4)


def test_vector_casts_match_numpy_and_stay_inside_their_arrays():
    sweep = Sweep("host")
    for pair in PAIRS:
        kernels = [kernel for kernel in kernels_for(*pair, 128) if kernel.width == 16]
        sweep.add(*pair, [kernel for kernel in kernels if kernel.length in (None, 1, 9, 15)])
    report = sweep.run()
    assert report.cases > 100 * len(PAIRS)
    assert report.failures == []


@pytest.mark.parametrize(
    ("statement", "verdict"),
    [
        ("B[row, j] = A[row, j] + 1", "row 0, element 0"),
        ("B[row, j // 2] = A[row, j // 2]", "row 0, element 2"),
        ("B[row, j] = A[row, j]; B[row % 2, n] = 0", "row 1, element 0"),
        ('B[row, j] = A[row, j] + T.Cast("int32", A[row, j + n] == 12345)', "arrays' end"),
        ('B[row, j] = A[row, j] + T.Cast("int32", A[row, j - n] == 12345)', "arrays' start"),
    ],
)
def test_a_faulty_kernel_fails_alone(statement, verdict):
    sweep = Sweep("host")
    faulty = replace(COPY, form="faulty", loops=COPY.loops.format(cast=statement))
    sweep.add("int32", "int32", [COPY, faulty, COPY])
    (failure,) = sweep.run().failures
    assert "faulty" in failure and verdict in failure


def exiting_on_multiplication(texts, *arguments):
    if " fmul " in texts[0]:
        os._exit(1)
    return joined_object_code(texts, *arguments)


def test_a_kernel_that_crashes_llvm_fails_alone(monkeypatch):
    monkeypatch.setattr(runner.jit, "joined_object_code", exiting_on_multiplication)
    sweep = Sweep("host")
    loops = COPY.loops.format(cast="B[row, j] = A[row, j] * A[row, j]")
    sweep.add("float32", "float32", [COPY, replace(COPY, form="square", loops=loops), COPY])
    report = sweep.run()
    assert report.failures == ["float32 to float32, square, width 4, n=4: LLVM crashed"]
    assert (report.cases, report.kernels) == (3, 2)


@needs_programs(
    "aarch64-linux-gnu-gcc",
    "qemu-aarch64",
    install="apt-get install qemu-user gcc-aarch64-linux-gnu",
)
def test_three_int64_lanes_stored_as_bytes_do_not_abort_llvm_on_arm():
    kernels = [kernel for kernel in kernels_for("int64", "int8", 128) if kernel.length in (3, 7)]
    # Only LLVM sees that this mask is all true, and it then makes a plain store.
    loops = "\n    for j in T.vectorized(3):\n        if (A[row, j] | 1) != 0: {cast}"
    sweep = Sweep("aarch64")
    sweep.add("int64", "int8", [*kernels, Kernel("always true mask", loops, 4, 3)])
    assert sweep.run().failures == []
