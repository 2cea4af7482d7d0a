"""Every kind of array, and the calling form that allocates."""

import array
import ctypes
import mmap
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.gpu import needs_opencl

import tensorir
from tensorir import ArgumentError

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "bfloat16", "float32", "float64"]
COPY = """
    @T.prim_func
    def copy_{0}(a: T.handle, b: T.handle):
        m, n, s, t, u, v = T.int64(), T.int64(), T.int64(), T.int64(), T.int64(), T.int64()
        A = T.match_buffer(a, (m, n), "{0}", strides=(s, t))
        B = T.match_buffer(b, (m, n), "{0}", strides=(u, v))
        for i, j in T.grid(m, n):
            B[i, j] = A[i, j]
"""
MODULE = """
@I.ir_module
class Module:
    @T.prim_func
    def main(a: T.handle, b: T.handle, factor: T.float32):
        n = T.int32()
        A = T.match_buffer(a, (n,), "float32")
        B = T.match_buffer(b, (n,), "float32")
        for i in range(n):
            B[i] = B[i] + A[i] * factor

    @T.prim_func
    def several(n: T.int32, b: T.handle, c: T.handle) -> T.int32:
        B = T.match_buffer(b, (n * 2 - 1,), "int32", align=256)
        C = T.match_buffer(c, (2, 3), "float32x2", strides=(4, 1))
        B[0] = 7
        C[1, 2] = T.Broadcast(T.float32(1), 2)
        return n + 1

    @T.prim_func
    def fill(b: T.handle):
        n = T.int32()
        B = T.match_buffer(b, (n,), "int32")
        for i in range(n):
            B[i] = i
""" + "".join(map(COPY.format, DTYPES))


@pytest.fixture(scope="module")
def kernel():
    return tensorir.build(tensorir.parse(MODULE))


class OldDLPack:
    def __init__(self, x):
        self.x = x

    def __dlpack__(self, stream=None):
        return self.x.__dlpack__()


@pytest.mark.parametrize(
    "make",
    [
        lambda: array.array("f", [0] * 4),
        lambda: (ctypes.c_float * 4)(),
        lambda: memoryview(bytearray(16)).cast("f"),
        lambda: memoryview(mmap.mmap(-1, 16)).cast("f"),
    ],
    ids=["array", "ctypes", "bytearray", "mmap"],
)
def test_an_output_with_the_buffer_protocol_is_written_in_place(kernel, make):
    b = make()
    for _ in range(2):
        kernel(np.arange(4, dtype="f"), b, 2)
    assert list(b) == [0, 4, 8, 12]


def test_an_array_from_before_dlpack_1_can_be_an_output(kernel):
    b = np.zeros(2, "f")
    kernel(OldDLPack(np.float32([1, 2])), OldDLPack(b), 3)
    assert b.tolist() == [3, 6]


class SharesIfAsked(OldDLPack):
    def __dlpack__(self, *, copy=None, **options):
        return self.x.__dlpack__(copy=copy is not False, **options)


class RefusesToShare(OldDLPack):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("only a copy")
        return self.x.copy().__dlpack__(**options)


class FlagsItsCopy(OldDLPack):
    def __dlpack__(self, *, copy=None, **options):
        return self.x.__dlpack__(copy=True, **options)


class OldAndCopies(OldDLPack):
    def __dlpack__(self, stream=None):
        return self.x.copy().__dlpack__()


class ReadOnly(OldDLPack):
    def __dlpack__(self, **options):
        return np.broadcast_to(self.x, self.x.shape).__dlpack__(**options)


class Immutable(bytes):
    """As in JAX, only its buffer says that it is read-only."""

    def __dlpack__(self, stream=None):
        raise AssertionError("the buffer protocol comes first")


def test_dlpack_is_asked_not_to_copy(kernel):
    b = np.zeros(2, "f")
    kernel(np.float32([1, 2]), SharesIfAsked(b), 3)
    assert b.tolist() == [3, 6]


@pytest.mark.parametrize("exporter", [RefusesToShare, FlagsItsCopy, OldAndCopies, ReadOnly])
def test_an_array_that_would_lose_writes_is_only_an_input(kernel, exporter):
    a = np.float32([1, 2])
    assert kernel.apply(exporter(a), 3).tolist() == [3, 6]
    with pytest.raises(ArgumentError, match='"B" expects a writable array'):
        kernel(np.ones(2, "f"), exporter(a), 3)


def test_the_buffer_protocol_is_preferred_to_dlpack(kernel):
    with pytest.raises(ArgumentError, match="expects dtype float32, but got uint8"):
        kernel.apply(Immutable(2), 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [0, 3])
def test_strided_tensors_of_each_type(kernel, torch, dtype, rows):
    copy, kind = kernel[f"copy_{dtype}"], getattr(torch, dtype)
    a = torch.arange(2 * rows).reshape(2, rows).to(kind).T
    whole = torch.zeros((rows, 5), dtype=kind)
    for _ in range(2):
        copy(a, whole[:, 1::2])
    assert whole[:, 1::2].tolist() == a.tolist()
    assert not any(whole[:, ::2].flatten().tolist())
    made = copy.apply(a)
    assert (made.dtype, made.shape, made.tolist()) == (kind, a.shape, a.tolist())
    assert made.is_contiguous()


def test_tensors_that_cannot_be_shared_say_why(kernel, torch):
    b, weights = torch.zeros(2), torch.ones(2, requires_grad=True)
    with pytest.raises(ArgumentError, match="requires a gradient"):
        kernel(weights, b, 1)
    with pytest.raises(ArgumentError, match="resolve_neg"):
        kernel(torch.tensor([1j]).conj().imag, b[:1], 1)
    with pytest.raises(ArgumentError, match='"A" expects an array in CPU memory'):
        kernel(torch.ones(2, device="meta"), b, 1)
    with pytest.raises(ArgumentError, match="expects dtype float32, but got bfloat16"):
        kernel(b.bfloat16(), b, 1)
    with pytest.raises(ArgumentError, match="elements do not overlap"):
        kernel["copy_float32"](torch.ones(2, 2), b.expand(2, 2))
    with torch.no_grad():
        assert kernel.apply(weights, 2).tolist() == [2, 2]


@pytest.mark.parametrize("n", [0, 5])
def test_apply_allocates_zeros_of_the_size_that_the_inputs_give(kernel, n):
    a = np.arange(n, dtype="f")
    np.testing.assert_array_equal(kernel.apply(a, 2), 2 * a, strict=True)
    np.testing.assert_array_equal(kernel.apply(factor=3, A=a), 3 * a, strict=True)
    halves = np.ones((n, 2), ml_dtypes.bfloat16)
    np.testing.assert_array_equal(kernel["copy_bfloat16"].apply(halves), halves, strict=True)


def test_apply_returns_every_output_and_then_the_result(kernel):
    b, c, result = kernel["several"].apply(2)
    assert (b.tolist(), result) == ([7, 0, 0], 3)
    assert b.ctypes.data % 256 == 0
    assert (c.shape, c.strides, c.sum(), c[1, 2].sum()) == ((2, 3, 2), (32, 8, 4), 2, 2)


def test_apply_gives_tensors_their_declared_layout(kernel, torch):
    c = torch.zeros(2, 4, 2)[:, :3]
    b, same, _ = kernel["several"].apply(2, C=c)
    assert same is c
    assert (b.tolist(), b.data_ptr() % 256) == ([7, 0, 0], 0)
    assert kernel["several"].apply(2, B=b)[1].stride() == (8, 2, 1)


def test_apply_takes_an_output_by_name(kernel):
    b = np.float32([1, 1])
    assert kernel.apply(np.float32([1, 2]), 2, B=b) is b
    assert b.tolist() == [3, 5]


@pytest.mark.parametrize(
    ("name", "args", "keywords", "message"),
    [
        ("main", [np.ones(2, "f")], {}, r"inputs of main, \(A, factor\), but got 1 argument\n"),
        ("main", [np.ones(2, "f")] * 3, {}, "name it: B=x"),
        ("main", [np.ones(2), 1], {}, '"A" expects dtype float32'),
        ("main", [np.ones(2, "f"), 1], {"b": 1}, 'Did you mean "B"'),
        ("fill", [], {}, 'no input gives n, a size of the output "B"'),
        ("several", [0], {}, r"would have the shape \(-1,\)"),
    ],
)
def test_apply_refuses(kernel, name, args, keywords, message):
    with pytest.raises(ArgumentError, match=message):
        kernel[name].apply(*args, **keywords)


def test_apply_says_why_a_kernel_cannot_be_called():
    mod = tensorir.parse(MODULE)
    kernel = tensorir.build(tensorir.IRModule({"a": mod["fill"], "b": mod["main"]}))
    with pytest.raises(ArgumentError, match="must name one of: a, b"):
        kernel.apply()


@needs_opencl
def test_apply_on_a_device():
    sch = tensorir.Schedule(
        tensorir.parse("""
@T.prim_func
def main(a: T.handle, b: T.handle):
    n = T.int32()
    A = T.match_buffer(a, (n,), "float32")
    B = T.match_buffer(b, (n,), "float32")
    for i in T.thread_binding(n, "blockIdx.x"):
        B[i] = A[i] + 1.0
""")
    )
    assert tensorir.build(sch.mod, "opencl").apply(np.float32([1, 2])).tolist() == [2, 3]


def test_the_custom_operator_example(torch, capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/torch_operator.py"), run_name="__main__"
    )
    assert "match PyTorch" in capsys.readouterr().out
