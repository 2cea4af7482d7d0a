"""Vector and masked access, views, and temporaries."""

import ctypes
import mmap
import re
import resource
import threading

import numpy as np
import pytest

import tensorir
from tensorir import BuildError, KernelError


def build(text, target="llvm"):
    return tensorir.build(tensorir.parse(text), target)


def before_a_hole(values):
    """A copy that ends where a page that cannot be touched begins."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.uint8)
    hole = ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(hole, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    array = memory[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize(
    ("dtype", "lanes"), [("float32", 8), ("int8", 24), ("bool", 3), ("float16", 6)]
)
def test_every_stride_reads_and_writes_only_its_lanes(dtype, lanes):
    strides = [1, -1, 2, 3, -2, 0]
    size = 3 * lanes
    ramps = [f"T.ramp({size - 1 - max(s, 0) * (lanes - 1)}, {s}, {lanes})" for s in strides]
    body = "".join(
        f"    B[T.ramp({k * lanes}, 1, {lanes})] = A[{ramp}]\n    C[{ramp}] = A[T.ramp({k}, 1, {lanes})]\n"
        for k, ramp in enumerate(ramps)
    )
    mod = tensorir.parse(f"""
@T.prim_func
def main(A: T.Buffer(({size},), "{dtype}"), B: T.Buffer(({6 * lanes},), "{dtype}"), C: T.Buffer(({size},), "{dtype}")):
{body}""")
    a = np.random.default_rng(0).integers(2 if dtype == "bool" else 100, size=size).astype(dtype)
    got = [before_a_hole(x) for x in (a, np.zeros(6 * lanes, dtype), np.zeros(size, dtype))]
    expected = [x.copy() for x in got]
    tensorir.build(mod)(*got)
    tensorir.interpret(mod, *expected)
    np.testing.assert_equal(got, expected)


def test_a_scatter_stores_its_lanes_in_order():
    kernel = build("""
@T.prim_func
def main(I: T.Buffer((8,), "int32"), A: T.Buffer((8,), "int32"), B: T.Buffer((8,), "int32")):
    B[I[T.ramp(0, 1, 8)]] = A[I[T.ramp(7, -1, 8)]] + T.ramp(0, 100, 8)
""")
    index, a, b = np.int32([3, 1, 3, 0, 7, 1, 1, 2]), np.arange(8, dtype="i"), np.zeros(8, "i")
    kernel(index, a, b)
    np.testing.assert_array_equal(b, [307, 601, 703, 201, 0, 0, 0, 400])


@pytest.mark.parametrize("dtype", ["float32", "int8", "float64"])
@pytest.mark.parametrize("index", ["T.ramp(0, 1, 8)", "T.ramp(7, -1, 8)", "T.ramp(0, 2, 8)"])
def test_masked_lanes_touch_no_memory(dtype, index):
    kernel = build(f"""
@T.prim_func
def main(a: T.handle, b: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n,), "{dtype}")
    B = T.match_buffer(b, (n,), "{dtype}")
    B.vstore([{index}], A.vload([{index}], predicate={index} < n) * T.{dtype}(2), predicate={index} < n)
""")
    a, b = before_a_hole(np.arange(1, 6).astype(dtype)), before_a_hole(np.zeros(5, dtype))
    kernel(a, b)
    np.testing.assert_array_equal(b, [2, 0, 6, 0, 10] if "2" in index else [2, 4, 6, 8, 10])


def test_the_arm_that_is_not_chosen_touches_no_memory():
    kernel = build("""
@T.prim_func
def main(A: T.Buffer((5,), "int32"), B: T.Buffer((64,), "int32")):
    for i in range(64):
        B[i] = T.Select(i < 5, A[i], -1) + T.Cast("int32", i < 5 and A[i] > 2) + T.Cast("int32", i >= 5 or A[i] > 3)
""")
    b = np.zeros(64, "i")
    kernel(before_a_hole(np.arange(5, dtype="i")), b)
    np.testing.assert_array_equal(b, [0, 1, 2, 4, 6] + [0] * 59)


def test_vector_elements_have_no_padding():
    kernel = build("""
@T.prim_func
def main(A: T.Buffer((4,), "float32x3"), B: T.Buffer((12,), "float32")):
    V = T.decl_buffer((4,), "float32x3", data=B.data)
    V[T.ramp(0, 2, 2)] = A[T.ramp(1, 1, 2)]
    V[1] = A[3]
    V[3] = T.Shuffle([A[T.ramp(3, -3, 2)], A[1]], [8, 3, 0])
""")
    a, b = np.arange(12, dtype="f").reshape(4, 3), np.zeros(12, "f")
    kernel(a, b)
    np.testing.assert_array_equal(b, [3, 4, 5, 9, 10, 11, 6, 7, 8, 5, 0, 9])


def test_an_array_may_start_at_any_byte():
    kernel = build("""
@T.prim_func
def main(A: T.Buffer((64,), "float64"), B: T.Buffer((64,), "float64")):
    for i in range(4):
        B[T.ramp(i * 16, 1, 16)] = A[T.ramp(i * 16, 1, 16)] + 1.0
""")
    a, b = (np.zeros(515, np.uint8)[3:].view(np.float64) for _ in range(2))
    a[:] = np.arange(64)
    kernel(a, b)
    np.testing.assert_array_equal(b, a + 1)


def test_an_index_may_pass_two_to_the_31():
    kernel = build("""
@T.prim_func
def main(A: T.Buffer((T.int64(2147483700),), "int8")):
    for i in range(T.int64(2147483690), T.int64(2147483700)):
        A[i] = T.int8(7)
""")
    a = np.frombuffer(mmap.mmap(-1, 2147483700), np.int8)  # Untouched pages cost nothing.
    kernel(a)
    np.testing.assert_array_equal(a[-12:], [0, 0] + [7] * 10)


SCRATCH = """
@T.prim_func
def main(A: T.Buffer((2,), "int64"), n: T.int64, m: T.int64):
    outer = T.decl_buffer((n,), "int64")
    for i in range(n):
        outer[i] = i
    for r in T.parallel(2):
        inner = T.decl_buffer((m,), "int64")
        for i in range(n):
            inner[i] = outer[n - 1 - i]
        assert A[r] >= 0, "negative"
        A[r] = inner[A[r]]
"""


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def test_temporaries_are_reused_even_after_a_failure(monkeypatch):
    monkeypatch.setenv("TENSORIR_NUM_THREADS", "1")
    kernel, n = build(SCRATCH), 100_000
    a = np.int64([1, 5])
    kernel(a, n, n)
    np.testing.assert_array_equal(a, [n - 2, n - 6])
    before = page_faults()
    for _ in range(50):
        kernel(a, n, n)
        with pytest.raises(KernelError, match="negative"):
            kernel(np.int64([0, -1]), n, n)
    assert page_faults() - before < 1000  # Fresh memory would take 400 a call.


@pytest.mark.parametrize("m", [2**38, 2**61, 2**63 - 1])
def test_a_temporary_that_cannot_be_had_is_a_kernel_error(m):
    with pytest.raises(KernelError, match=r'could not allocate .* bytes for "inner"'):
        build(SCRATCH)(np.int64([0, 0]), 4, m)


def test_an_absurd_constant_size_is_a_build_error():
    with pytest.raises(BuildError, match="inner"):
        build(
            SCRATCH.replace("(m,)", "(T.int64(1000000000000),)").replace(
                "inner[A[r]]", "inner[A[r] * m]"
            )
        )


def test_many_temporaries_fit_a_small_stack():
    step = """
    t{0} = T.decl_buffer((4096,), "int32")
    for i in range(4096):
        t{0}[i] = A[4095 - i] + 1
    for i in range(4096):
        A[i] = t{0}[i]"""
    kernel = build(
        '@T.prim_func\ndef main(A: T.Buffer((4096,), "int32")):'
        + "".join(map(step.format, range(24)))
    )
    assert sum(map(int, re.findall(r"alloca \[(\d+) x i8\]", kernel.get_source()))) <= 128 << 10
    a = np.arange(4096, dtype="i")
    usual = threading.stack_size(256 << 10)
    try:
        thread = threading.Thread(target=kernel, args=(a,))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    np.testing.assert_array_equal(a, np.arange(4096) + 24)


@pytest.mark.parametrize("source", ["the program", "the optimiser"])
def test_shuffles_of_a_wide_load_take_the_right_lanes(source, monkeypatch):
    if source == "the optimiser":  # Its own shuffles have no fence.
        monkeypatch.setattr("tensorir.codegen.llvm.writer.Value.fenced", lambda value: value)
    rows = [[first + 6 * part for part in range(4)] for first in range(6)]
    parts = [", ".join(f"T.Shuffle([v], [{lane}] * 4) * X[0:4]" for lane in row) for row in rows]
    stores = "".join(
        f"    B[{n}, :] = T.Shuffle([{p}], list(range(16)))\n" for n, p in enumerate(parts)
    )
    mod = tensorir.parse(
        '@T.prim_func\ndef main(A: T.Buffer((24,), "int32"), X: T.Buffer((4,), "int32"), '
        f'B: T.Buffer((6, 16), "int32")):\n    v = A[0:24]\n{stores}'
    )
    b = np.zeros((6, 16), "int32")
    target = "llvm -mattr=-avx512f" if tensorir.Target().arch == "x86_64" else "llvm"
    tensorir.build(mod, target)(np.arange(24, dtype="int32"), np.ones(4, "int32"), b)
    assert (b == np.repeat(rows, 4, axis=1)).all()
