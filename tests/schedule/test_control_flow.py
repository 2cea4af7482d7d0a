"""Steps on programs with `continue`, a final `return`, and values that are loaded from data."""

from textwrap import indent

import numpy as np
import pytest
from schedule.checks import accepted, refused, refused_unless
from schedule.programs import SYMBOLIC, alloc, block, kernel
from support import assert_same_results
from support.gpu import each_dialect, runner

import tensorir
from tensorir import Schedule

SKIPS = {
    "a guard": "if A[i, j] < 0.0:\n    continue",
    "an index": "if j >= i:\n    continue",
    "after a store": "if A[i, j] < 0.0:\n    B[i, j] = 5.0\n    continue",
    "in an else": "if A[i, j] < 0.0:\n    B[i, j] = 5.0\nelse:\n    continue",
    "nested": "if j > 2:\n    if A[i, j] < 0.0:\n        continue\n    B[i, j] = 5.0",
}


def skipping(skip):
    skip = skip.replace("\n", "\n    ")
    return kernel(
        f"""for i, j in T.grid(6, 8):
    {skip}
    with T.block("B"):
        vi, vj = T.axis.remap("SS", [i, j])
        B[vi, vj] += A[vi, vj]""",
        A="6, 8",
        B="6, 8",
    )


@pytest.mark.parametrize("skip", SKIPS.values(), ids=SKIPS)
@pytest.mark.parametrize("kind", ["parallel", "vectorize", "unroll"])
@pytest.mark.filterwarnings("error")
def test_a_loop_with_continue(skip, kind):
    with accepted(skipping(skip)) as sch:
        i, j = sch.get_loops("B")
        sch.reorder(j, i)
        getattr(sch, kind)(sch.split(sch.fuse(j, i), [None, 5])[1])
    assert "continue" not in tensorir.lower(sch.mod).script()


@each_dialect
@pytest.mark.parametrize("skip", SKIPS.values(), ids=SKIPS)
def test_continue_in_a_loop_over_threads(target, skip):
    sch = Schedule(func := skipping(skip))
    for loop, axis in zip(sch.get_loops("B"), ["blockIdx.x", "threadIdx.x"], strict=True):
        sch.bind(loop, axis)
    a, (wanted, got) = np.linspace(-1, 1, 48, dtype="f").reshape(6, 8), np.ones((2, 6, 8), "f")
    tensorir.interpret(func, a, wanted)
    runner(sch, target)(a, got)
    np.testing.assert_array_equal(got, wanted)


def test_break_still_fixes_the_order():
    sch = Schedule(skipping("if A[i, j] < 0.0:\n    break"))
    _, j = sch.get_loops("B")
    with refused(sch, 'left early by "break"'):
        sch.parallel(j)


@pytest.mark.parametrize(
    "step",
    [
        lambda sch: sch.cache_write("B", 0, "local"),
        lambda sch: sch.cache_write("C", 0, "local"),
        lambda sch: sch.cache_read("B", 0, "local"),
        lambda sch: sch.compute_inline("P"),
        lambda sch: sch.reverse_compute_at("C", *sch.get_loops("P")),
        lambda sch: sch.merge(*sch.get_loops("B"), *sch.get_loops("C")),
        lambda sch: sch.transform_layout("P", "P", lambda i: (i // 3, i % 3), pad_value=0),
    ],
)
def test_a_final_return(step):
    body = [
        alloc("P", 8),
        block("P", "P[vi] = A[vi] + 1.0", i=8),
        block("B", "B[vi] = P[vi] * 2.0", i=8),
        block("C", "C[vi] = P[vi] * 3.0", i=8),
        "return B[3] + P[4]",
    ]
    head = "def main(A: T.Buffer((8,)), B: T.Buffer((8,)), C: T.Buffer((8,))) -> T.float32:"
    mod = tensorir.parse("\n".join(["@T.prim_func", head, indent("\n".join(body), "    ")]))
    with accepted(mod) as sch:
        step(sch)
    a, b, c = np.arange(24, dtype="float32").reshape(3, 8)
    assert tensorir.build(sch.mod)(a, b, c) == 8 + 5


def appending(statement, before="", n=8):
    return kernel(
        before,
        block("append", statement, i="n"),
        n=n,
        New="n",
        At="2: int32",
        Out=64,
        Log="64: int32",
    )


@pytest.mark.parametrize("n", [8, SYMBOLIC])
@pytest.mark.parametrize(
    ("statement", "before"),
    [
        ("Out[At[0] + vi] = New[vi]", ""),
        ("Out[At[1] * 3 + At[0] + vi] += New[vi]", ""),
        ("Out[start + vi] = New[vi]", "start = At[0]"),
        ("start = At[0] * 2\nOut[start + 9 - vi] = New[vi]", ""),
        ('Out[T.Cast("int64", At[0]) + vi * 2] = New[vi]', "At[0] = At[1] + 1"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_offset_that_does_not_change_in_the_loop(n, statement, before):
    sch = Schedule(func := appending(statement, before, n))
    sch.parallel(*sch.get_loops("append"))
    arguments = [np.arange(8, dtype="f"), np.int32([5, 2]), np.ones(64, "f"), np.ones(64, "int32")]
    assert_same_results(func, sch, arguments)


@pytest.mark.parametrize(
    "statement",
    [
        "Out[At[vi % 2] + vi] = New[vi]",
        "Out[At[0] + vi] = Out[At[1] + vi] + 1.0",
        "Out[At[0] + vi] = Out[At[0] + vi + 1] + 1.0",
        "Out[At[0] * vi] = New[vi]",
        "start = Log[vi]\nOut[start + vi] = New[vi]",
        "Log[Log[0] + vi] = vi",
        'Out[T.call_extern("int32", "rand") % 2 + vi] = New[vi]',
        "Out[(At[0] + vi) % 3] = New[vi]",
        "Out[At[0] + vi * 1073741824] = New[vi]",  # It wraps around to the same element.
    ],
)
def test_an_offset_that_may_collide(statement):
    sch = Schedule(appending(statement))
    (loop,) = sch.get_loops("append")
    with refused(sch, "share"):
        sch.parallel(loop)


@pytest.mark.parametrize("is_same_condition", [True, False])
def test_a_temporary_under_a_condition_on_data_is_private(is_same_condition):
    second = "" if is_same_condition else "\n    if A[i] < 0.5:"
    text = f"""for i in range(8):
    if A[i] > 0.0:
        Row[0] = A[i] * 2.0{second}
        with T.block("B"):
            B[i] = Row[0]"""
    sch = Schedule(
        func := kernel(alloc("Row", 1), "Row[0] = 0.0" * (not is_same_condition), text, A=8, B=8)
    )
    (loop,) = sch.get_loops("B")
    with refused_unless(is_same_condition, sch, "share Row"):
        sch.parallel(loop)
    assert_same_results(func, sch)


def test_the_hint_for_a_histogram_does_not_suggest_a_race():
    sch = Schedule(kernel(block("H", "H[K[vi]] += 1", i=64), K="64: int32", H="8: int32"))
    with pytest.raises(tensorir.ScheduleError) as caught:
        sch.bind(*sch.get_loops("H"), "blockIdx.x")
    assert "lose updates" in caught.value.hint and "unchecked" not in str(caught.value)


@pytest.mark.parametrize(
    "template",
    [
        "if U[0] > U[1]:\n    U[0] = U[1]\n{loops}",
        "x = T.meta_var(U[0])\nif x > U[1]:\n    U[0] = U[1]\n{shared}",
        'if U[0] > U[1]:\n    with T.block("set"):\n        V = T.match_buffer(U[0:2], (2,))\n'
        "        V[0] = V[1]\n{loops}",
        'with T.block("outer"):\n    p = T.axis.opaque(4, U[0])\n    U[0] += 1\n{bound}',
    ],
)
def test_a_value_loaded_before_a_store_is_not_the_invariant_one(template):
    def nest(written, read):
        update = f"A[{written}, vi + 1, vj] = A[{read}, vi, vj + 1] + 1"
        return indent(block("shift", update, i=4, j=4), "    ")

    parts = {"loops": ("U[0]", "U[1]"), "shared": ("x", "U[1]"), "bound": ("p + 1", "U[0]")}
    text = template.format(**{name: nest(*rows) for name, rows in parts.items()})
    sch = Schedule(kernel(text, A="5, 5, 5: int32", U="2: int32"))
    i, j = sch.get_loops("shift")
    with refused(sch, "before it is written"):
        sch.reorder(j, i)


def test_an_alias_at_an_unknown_offset_is_not_invariant():
    body = """D = T.decl_buffer((16,), "int32", data=T.address_of(Bytes[Off[vi]]))
D[vi] = vi"""
    sch = Schedule(kernel(block("D", body, i=16), Bytes="256: uint8", Off="16: int32"))
    (loop,) = sch.get_loops("D")
    with refused(sch, "share"):
        sch.parallel(loop)
