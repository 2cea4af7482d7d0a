"""Blocks, control flow, views and calls."""

import numpy as np
import pytest

from tensorir import KernelError, interpret, parse
from tensorir.interpreter import can_interpret


def test_a_block_runs_as_written_whatever_it_claims():
    mod = parse("""
@T.prim_func
def main(A: T.Buffer((4, 4), "int32"), Out: T.Buffer((4,), "int32")):
    for i in T.thread_binding(4, thread="threadIdx.x"):
        for k in range(1, 5):
            with T.block("sum"):
                vi = T.axis.spatial(4, i)
                vk = T.axis.reduce(4, k - 1)
                T.where(k - 1 <= i and i > 0)
                T.reads()
                T.writes(Out[0])
                with T.init():
                    Out[vi] = 100
                Out[vi] = Out[vi] + A[vi, vk]
""")
    a, out = np.arange(16, dtype="int32").reshape(4, 4), np.full(4, -1, "int32")
    interpret(mod, a, out)
    assert out.tolist() == [-1, *(100 + np.tril(a).sum(axis=1)[1:])]


def test_jumps():
    mod = parse("""
@T.prim_func(s_tir=True)
def main(Out: T.Buffer((6,), "int32")) -> T.int32:
    for i in range(6):
        if i == 1:
            continue
        while Out[i] < 10:
            Out[i] = Out[i] + 1
            if Out[i] > i:
                break
        if i == 4:
            return i * 10
    return -1
""")
    out = np.zeros(6, "int32")
    assert interpret(mod, out) == 40
    assert out.tolist() == [1, 0, 3, 4, 5, 0]


def test_a_failed_assertion():
    mod = parse('@T.prim_func\ndef main(n: T.int32):\n    assert n > 0, "n must be positive"\n')
    assert interpret(mod, 1) is None
    with pytest.raises(KernelError, match="n must be positive"):
        interpret(mod, 0)


def test_a_view_takes_its_strides_and_offset_from_its_source():
    mod = parse("""
@T.prim_func
def main(A: T.Buffer((2, 4, 6), "int32")):
    row = T.int32()
    for i in range(2):
        with T.block("tile"):
            vi = T.axis.spatial(2, i)
            V = T.match_buffer(A[1, vi * 2 : vi * 2 + 2, 3:5], (2, 2), "int32", strides=[row, 1], offset_factor=1)
            V[0, 0] = V.elem_offset
            V[1, 1] = row
""")
    a = np.zeros((2, 4, 6), "int32")
    interpret(mod, a)
    assert not a[0].any()
    assert a[1, :, 3:5].tolist() == [[27, 0], [0, 6], [39, 0], [0, 6]]


def test_a_view_with_the_wrong_stride():
    mod = parse("""
@T.prim_func
def main(A: T.Buffer((4, 6), "int32")):
    with T.block("tile"):
        V = T.match_buffer(A[0:2, 0:2], (2, 2), "int32", strides=[2, 1])
        V[1, 1] = 0
""")
    with pytest.raises(KernelError, match="stride 2 on axis 0, but the stride of A is 6"):
        interpret(mod, np.zeros((4, 6), "int32"))


def test_an_alias_of_another_type():
    mod = parse("""
@T.prim_func
def main(A: T.Buffer((2, 2), "float32"), Out: T.Buffer((1,), "int32")):
    Bits = T.decl_buffer((3,), "int32", data=A.data, elem_offset=1)
    Out[0] = Bits[1]
    Bits[2] = 0x40000000
""")
    a, out = np.ones((2, 2), "float32"), np.zeros(1, "int32")
    interpret(mod, a, out)
    assert out[0] == 0x3F800000
    assert a.tolist() == [[1, 1], [1, 2]]


CALLS = """
@I.ir_module
class Module:
    @T.prim_func(private=True)
    def bump(Row: T.Buffer((2,), "int32"), by: T.int32) -> T.int32:
        Row[0] = Row[0] + by
        return Row[1]

    @T.prim_func
    def main(A: T.Buffer((3, 2), "int32")):
        A[0, 0:2] = T.broadcast(Module.bump(T.address_of(A[1, 0]), 10), 2)
        Module.bump(A.access_ptr("rw", offset=4), 20)
"""


def test_pointers_go_to_another_function_which_runs_once():
    a = np.arange(6, dtype="int32").reshape(3, 2)
    interpret(parse(CALLS), a)
    assert a.tolist() == [[3, 3], [12, 3], [24, 5]]


def test_a_function_apart_from_those_it_calls():
    mod = parse(CALLS)
    assert can_interpret(mod)
    assert not can_interpret(mod["main"])
    with pytest.raises(KernelError, match='calls "bump", which is not defined'):
        interpret(mod["main"], np.zeros((3, 2), "int32"))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ('T.call_extern("int32", "vendor_gemm", A.data)', "vendor_gemm"),
        ('T.tvm_call_packed("runtime.thing", 1)', "tvm_call_packed"),
    ],
)
def test_native_calls_are_refused_by_name_before_anything_runs(call, name):
    mod = parse(f"""
@T.prim_func
def main(A: T.Buffer((1,), "int32")):
    A[0] = 1
    T.evaluate({call})
""")
    a = np.zeros(1, "int32")
    assert not can_interpret(mod)
    with pytest.raises(KernelError, match=f"cannot run.*{name}"):
        interpret(mod, a)
    assert a[0] == 0
