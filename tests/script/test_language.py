"""What constructs mean: each beside its plain spelling, or run by the interpreter."""

import textwrap

import numpy as np
import pytest

import tensorir
from tensorir.ir import Allocate, Bind, Block, Call, Var
from tensorir.script import ir as I
from tensorir.script import tir as T

PARAMS = 'A: T.Buffer((8,), "float32"), N: T.Buffer((8,), "int32"), D: T.Buffer((8,), "float64"), U: T.Buffer((8,), "uint8"), n: T.int32'


def kernel(body, params=PARAMS, options=""):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return tensorir.parse(f"@T.prim_func({options})\ndef f({params}):\n{body}")["f"]


def result(body, options=""):
    array = np.arange(8, dtype="int32")
    tensorir.interpret(kernel(body, 'N: T.Buffer((8,), "int32")', options), array)
    return array.tolist()


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ("A[0] = n", 'A[0] = T.Cast("float32", n)'),
        ("A[0] += 1", "A[0] = A[0] + T.float32(1)"),
        ("D[0] = D[0] * 0.1", "D[0] = D[0] * T.float64(0.1)"),
        ("D[0] = T.cast(0.1, 'float64')", "D[0] = T.float64(0.1)"),
        ("U[0] = U[0] + 1", 'U[0] = T.Cast("uint8", T.Cast("int32", U[0]) + 1)'),
        ("U[0] = U[0] << 1", "U[0] = U[0] << T.uint8(1)"),
        ("N[0] = 1 <= n < 15", 'N[0] = T.Cast("int32", 1 <= n and n < 15)'),
        ("N[0] = n in (1, 2)", 'N[0] = T.Cast("int32", n == 1 or n == 2)'),
        ("N[0] = -2 ** 2 + 2 ** 3 ** 2 - 7 // -2 + 0x10 + 1_0", "N[0] = 538"),
        (
            "N[0] = n - 1 - n * 2 % 3 | n & 4 ^ 1",
            "N[0] = ((n - 1) - ((n * 2) % 3)) | ((n & 4) ^ 1)",
        ),
        ("if not n < 1 or n and n > 2: pass", "if (not (n < 1)) or (n != 0 and n > 2): pass"),
        ("N[0] = 1 if n > 0 else 2", "N[0] = T.if_then_else(n > 0, 1, 2)"),
        ("N[0] = abs(n)", "N[0] = T.Select(n >= 0, n, 0 - n)"),
        (
            "A[0] = max(T.abs(A[0]), 1, A[1] ** 2)",
            "A[0] = T.max(T.max(T.fabs(A[0]), 1.0), T.pow(A[1], 2.0))",
        ),
        ("A[0] = sum(A[i] for i in range(3))", "A[0] = A[0] + A[1] + A[2]"),
        ("A[0] = n.astype(A.dtype)", 'A[0] = T.Cast("float32", n)'),
        ("A[n:n + 4] = A[:4]", "A[T.Ramp(n, 1, 4)] = A[T.Ramp(0, 1, 4)]"),
        ("A[2 * n:2 * (n + 1)] = 0", "A[T.Ramp(2 * n, 1, 2)] = T.Broadcast(T.float32(0), 2)"),
        ("A[1::2] = A.vload([0], 'float32x4')", "A[T.Ramp(1, 2, 4)] = A[0:4]"),
        ("size = 2 * 2\nfor i in range(size): pass", "for i in T.serial(0, 4): T.evaluate(0)"),
        ("x = T.meta_var(A[0] + 1)\nA[1] = x * x", "A[1] = (A[0] + 1) * (A[0] + 1)"),
        ("for i in (1, 3): N[i] = i", "N[1] = 1\nN[3] = 3"),
        ("with T.LetStmt(n + 1) as x: N[0] = x", "x: T.int32 = n + 1\nN[0] = x"),
        ("x = T.int32()\nwith T.LetStmt(n, var=x): N[0] = x", "x = T.bind(n)\nN[0] = x"),
        (
            "t = T.env_thread('x')\nT.launch_thread(t, 8)\nN[t] = 0",
            "with T.launch_thread('x', 8) as t: N[t] = 0",
        ),
        ("T.func_attr({'tirx.noalias': T.bool(True)})", "T.func_attr({'tir.noalias': True})"),
        (
            "for i in range(1, 4, annotations={'a': 1}): pass",
            "for i in T.serial(1, 4, annotations={'a': 1}): pass",
        ),
        ("N[0] = T.reinterpret(A[0], dtype='int32')", "N[0] = T.reinterpret('int32', A[0])"),
        ("A[0] = T.exp(A[0], dtype='float32')", "A[0] = T.exp(A[0])"),
        (
            "t = T.env_thread('x', 'int64')\nT.launch_thread(t, 8)\nN[t] = 0",
            "with T.launch_thread('x', T.int64(8)) as t: N[t] = 0",
        ),
        (
            "for i in range(8):\n  with T.block(): v = T.axis.remap('S', [i], 'int64')",
            "for i in range(8):\n  with T.block(): v = T.axis.spatial(8, i, 'int64')",
        ),
        ("s = T.alloc_scalar('int32', 'shared')", "s = T.decl_buffer(1, 'int32', scope='shared')"),
        (
            "def m():\n  x = n + 1\n  return x\nN[0] = m() if n else 0",
            "x = n + 1\nN[0] = T.if_then_else(n != 0, x, 0)",
        ),
        ("T.ptx_legacy.mma('float32', n)", "T.ptx_mma('float32', n)"),
        (
            "for i in range(8):\n  with T.block():\n    v = T.axis.S(8, i)\n    T.where(v < 3)\n    A[v] = N[v]",
            "for i in range(8):\n  with T.sblock():\n    v = T.axis.remap('S', [i])\n    T.where(i < 3)\n    T.reads(N[v])\n    T.writes(A[v:v + 1])\n    A[v] = N[v]",
        ),
    ],
)
def test_spellings(written, plain):
    tensorir.assert_structural_equal(kernel(written), kernel(plain))


@pytest.mark.parametrize(
    "bounds", ["1, 8, 3", "7, 0, -2", "N[7], -1, -N[3]", "N[1], 8, N[3]", "5, 2", "2, 5"]
)
def test_loop_steps(bounds):
    start, stop, *step = (int(b.replace("N[", "").replace("]", "")) for b in bounds.split(","))
    out = np.zeros(9, "int32")
    params = 'N: T.Buffer((8,), "int32"), Out: T.Buffer((9,), "int32")'
    func = kernel(f"for i in range({bounds}):\n  Out[8] += 1\n  Out[i] = Out[8]", params)
    tensorir.interpret(func, np.arange(8, dtype="int32"), out)
    visited = sorted(np.flatnonzero(out[:8]), key=lambda i: out[i])
    assert visited == list(range(start, stop, *step))


def test_an_assignment_reads_every_value_before_it_writes():
    assert result("N[0], N[1] = N[1], N[0]")[:2] == [1, 0]
    assert result("N[0] = N[1] = N[0] + 5")[:2] == [5, 5]
    assert result("pair = (N[0], N[1])\nN[0] = 9\nN[1] = pair[0]")[:2] == [9, 0]


SHADOWING = "x = N[1]\nif N[1] > 0:\n  x = x + 1\n  N[2] = x * 2\nN[0] = x"


@pytest.mark.filterwarnings("ignore:this defines a new x")
def test_a_name_is_a_let_in_classic_and_a_scalar_in_s_tir():
    assert result(SHADOWING)[:3] == [1, 1, 4]
    assert result(SHADOWING, "s_tir=True")[:3] == [2, 1, 4]


def test_a_scalar_that_never_changes_is_a_let():
    func = kernel("x = N[0] + 1\ny: T.int32 = 0\ny += x", options="s_tir=True")
    assert isinstance(func.body[0], Bind) and func.body[0].var.is_data
    assert isinstance(func.body[1], Allocate)


def test_the_dialect_is_chosen_per_function():
    body = (
        "(A: T.Buffer((1,))):\n    B = T.alloc_buffer((1,))\n    with T.{}():\n        A[0] = 0\n"
    )
    mod = tensorir.parse(
        f"@T.prim_func\ndef old{body.format('block')}@T.prim_func\ndef new{body.format('sblock')}"
    )
    assert mod["old"].body[0].alloc_buffers
    assert isinstance(mod["new"].body[0].body[0], Allocate)


def test_the_root_block():
    assert not isinstance(kernel("A[0] = 0").body[0], Block)
    [implicit] = kernel("for i in range(8):\n  with T.block('b'): A[i] = 0").body
    assert (implicit.name_hint, implicit.writes) == ("root", ())
    assert len(implicit.body[0].body[0].writes) == 1
    [written] = kernel("with T.block('mine'):\n  T.reads(A[0])").body
    assert (written.name_hint, len(written.reads)) == ("mine", 1)


def test_symbolic_sizes_are_shared_by_name():
    strings = kernel("m = T.int64()", 'A: T.Buffer(("m", "k")), B: T.Buffer(("m * 2",))')
    handles = kernel(
        "m, k = T.int64(), T.int32()\nA = T.match_buffer(a, (m, k))\nB = T.match_buffer(b, (m * 2,))",
        "a: T.handle, b: T.handle",
    )
    tensorir.assert_structural_equal(strings, handles)
    assert strings.specialize({"m": 3, "k": 2}).params[1].shape == (6,)


def test_offset_factor_makes_the_offset_a_variable():
    func = kernel("A = T.match_buffer(a, (4,), offset_factor=2)", "a: T.handle, b: T.handle")
    assert isinstance(func.params[0].elem_offset, Var)
    assert isinstance(func.params[1], Var)


def test_a_let_expression_defines_data():
    value = kernel("x = T.int32()\nN[0] = T.Let(x * x, where={x: n})").body[0].value
    assert value.var.is_data and not value.body.is_index


def test_llvm_calls_lose_their_count_in_classic_only():
    line = "A[0] = T.call_llvm_pure_intrin('float32', 'llvm.x', T.uint32(1), A[0])"
    assert len(kernel(line).body[0].value.args) == 2
    assert len(kernel(line, options="s_tir=True").body[0].value.args) == 3


def test_tvm_builtins_are_opaque_calls():
    func = kernel(
        """
        N[0] = T.tvm_struct_get(A.data, 0, 5, "int32")
        T.call_ffi_kernel("k", A.data, launch_params=["threadIdx.x"])
        with T.attr(T.comm_reducer(lambda x, y: x + y, [T.float32(0)]), "reduce_scope", 0):
            T.tvm_thread_allreduce(T.uint32(1), A[0], T.bool(True), A[1], n)
        """
    )
    call = func.body[0].value
    assert isinstance(call, Call) and (call.op, call.dtype) == ("tvm_struct_get", "int32")
    tensorir.assert_structural_equal(func, tensorir.parse(func.script())["f"])


@pytest.mark.parametrize(("imports", "first"), [("tirx as T", 2), ("tir as T, tirx", 1)])
@pytest.mark.filterwarnings("ignore:this defines a new x")
def test_without_blocks_the_import_line_tells_the_dialect(imports, first):
    head = f"from tvm.script import {imports}\n@T.prim_func\ndef f(N: T.Buffer(8, 'int32')):\n"
    array = np.arange(8, dtype="int32")
    tensorir.interpret(tensorir.parse(head + textwrap.indent(SHADOWING, "  ")), array)
    assert array[0] == first


@pytest.mark.parametrize(
    ("body", "expected"),
    [("if N[0] > 0:\n  return 0\nreturn N[1] + 0.5", 1.5), ("return 7", 7), ("return 0", None)],
)
def test_an_omitted_return_type_is_inferred(body, expected):
    func = kernel(body, 'N: T.Buffer((8,), "int32")')
    assert tensorir.interpret(func, np.arange(8, dtype="int32")) == expected
    tensorir.assert_structural_equal(func, tensorir.parse(func.script())["f"])


def test_a_view_of_symbolic_size_must_match_its_region():
    text = """
@T.prim_func
def f(A: T.Buffer(("n", 4), "int32"), B: T.Buffer(("n",), "int32")):
    with T.block("column"):
        V = T.match_buffer(A[0 : len(A), 1], {})
        for i in range(len(A)):
            B[i] = V[{}]
"""
    with pytest.raises(tensorir.ScriptError, match="omit only leading axes"):
        tensorir.parse(text.format("(len(A),)", "i"))
    with pytest.raises(tensorir.ScriptError, match=r"has n elements, not n \+ 1"):
        tensorir.parse(text.format("(len(A) + 1, 1)", "i, 0"))
    a, b = np.arange(12, dtype="int32").reshape(3, 4), np.zeros(3, "int32")
    tensorir.build(tensorir.parse(text.format("(len(A), 1)", "i, 0")))(a, b)
    assert b.tolist() == [1, 5, 9]


def test_a_caller_sees_an_inferred_return_type():
    @I.ir_module
    class Module:
        @T.prim_func
        def first(A: T.Buffer((2,), "float32")):
            return A[0]

        @T.prim_func
        def main(A: T.Buffer((2,), "float32")):
            A[1] = Module.first(A) * 2.0

    callee = '@T.prim_func\ndef first(A: T.Buffer((2,), "float32")):\n    return A[0]\n'
    caller = '@T.prim_func\ndef main(A: T.Buffer((2,), "float32")):\n    A[1] = first(A) * 2.0\n'
    for mod in Module, tensorir.parse(callee + caller), tensorir.parse(Module.script()):
        tensorir.build(mod)(a := np.float32([1.25, 0]))
        assert a[1] == 2.5
    with pytest.raises(tensorir.ScriptError, match="before its return type has been inferred"):
        tensorir.parse(caller + callee)
