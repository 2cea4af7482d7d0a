"""Pointers are checked before they are used, and lowering evaluates nothing a second time."""

import ctypes

import numpy as np
import pytest
from schedule.programs import SYMBOLIC, alloc, block, kernel
from schedule.test_verify import SHIFT, alias, helper, module
from support import assert_round_trips
from support.guarded import guarded

import tensorir
from tensorir import BuildError, KernelError

READ = "for i in range(4):\n    B[i] = V[i]"
PARAMS = 'A: T.Buffer((16,), "float32"), B: T.Buffer((4,), "float32"), K: T.Buffer((1,), "int32")'
MEMCPY = 'T.call_extern("handle", "memcpy", B.data, {}, T.int64({}))'
COPY = helper("for i in range(4):\n    W[i] = V[i]", size=4)


@pytest.mark.parametrize(
    ("statements", "good", "bad"),
    [
        ([alias("V", 4, elem_offset="K[0]"), READ], [0, 12], [-1, 13]),
        ([alias("V", 4, strides="[K[0]]", elem_offset=6), READ], [-2, 0, 3], [-3, 4, -(10**9)]),
        (["p = T.address_of(A[K[0]])", alias("V", 4, "p"), READ], [0, 12], [-1, 13]),
        (
            ["p = T.Select(K[0] < 0, B.data, T.address_of(A[K[0]]))", alias("V", 4, "p"), READ],
            [-1, 12],
            [10**6],
        ),
        (["M.f(T.address_of(A[K[0]]), B.data)"], [0, 12], [-1, 13, 10**9]),
        (['M.f(A.access_ptr("r", offset=K[0]), B.data)'], [0, 12], [-1, 13]),
        ([MEMCPY.format("T.address_of(A[K[0]])", 16)], [0, 12], [-1, 13]),
        ([MEMCPY.format("A.data", "K[0]")], [0, 16], [17]),
        (
            ['B[0] = T.call_extern("float32", "modff", A[0], T.address_of(B[K[0]]))'],
            [1, 3],
            [-1, 4],
        ),
    ],
)
def test_what_is_laid_over_a_pointer_must_fit(statements, good, bad):
    program = module(COPY, *statements, params=PARAMS)
    run = tensorir.build(program)
    lowered = tensorir.lower(program)
    assert tensorir.structural_equal(tensorir.parse(lowered.script()), lowered)
    for key in good + bad:
        arrays = np.arange(16, dtype="float32"), np.ones(4, "float32"), np.array([key], "int32")
        got, wanted = [*map(guarded, arrays)], [*map(np.copy, arrays)]
        if key in bad:
            with pytest.raises(KernelError, match="does not fit in the memory of"):
                run(*got)
            continue
        run(*got)
        if "call_extern" in statements[0]:
            tensorir.build(program, check_bounds=False)(*wanted)
        else:
            tensorir.interpret(program, *wanted)
        np.testing.assert_array_equal(got[1], wanted[1])


def test_an_empty_alias_may_start_anywhere():
    rows = "for r in range(2):\n    " + alias("V", "P[r + 1] - P[r]", elem_offset="P[r]")
    program = kernel(
        f"{rows}\n    for i in range(P[r + 1] - P[r]):\n        V[i] = 1.0", A=4, P="3: int32"
    )
    a = np.zeros(4, "float32")
    tensorir.build(program)(a, np.array([0, 4, 4], "int32"))
    assert a.all()


def test_an_allocation_with_a_negative_stride():
    def program(offset):
        turned = f'V = T.alloc_buffer([4], "float32", strides=[-1], elem_offset={offset})'
        return kernel(turned, "for i in range(4):\n    V[i] = A[i]", READ, A=4, B=4)

    a = np.arange(4, dtype="float32")
    np.testing.assert_array_equal(tensorir.build(program(3)).apply(a), a)
    with pytest.raises(BuildError, match="the layout of V does not fit"):
        tensorir.build(program(0))


def test_a_layout_is_evaluated_where_it_is_declared():
    change = "N[0] = 1\nfor i, j in T.grid(2, 2):\n    B[i, j] = V[i, j]"
    program = kernel(alias("V", "2, N[0]"), change, A=8, N="1: int32", B="2, 2")
    b = np.zeros((2, 2), "float32")
    tensorir.build(program)(np.arange(8, dtype="float32"), np.array([4], "int32"), b)
    assert b.tolist() == [[0, 1], [4, 5]]


DRAW = 'T.call_extern("int32", "rand")'


@pytest.mark.parametrize("check_bounds", [True, False])
@pytest.mark.parametrize(
    "statement",
    [
        f"H[{DRAW} % 4] += 1",
        f"H[0] = H[{DRAW} % H[7]]",
        f"H[0:4] = H[T.Ramp({DRAW} % H[7], 1, 4)]",
        f"{alias('V', 8, 'H.data', 'int32', strides=[0])}\nV[{DRAW} % 8] = 1",
        f"{alias('V', f'2, {DRAW} % 2 + 2', 'H.data', 'int32')}\nV[1, 0] = V[1, 1]",
        f"H[0] = T.int32(-1 < {DRAW} <= T.max_value('int32'))",
        f"H[0] = T.int32(0 < H[1] < {DRAW} < 2.5 < H[2])",
        f"T.assume({DRAW} >= 0)",
        f"T.prefetch(T.address_of(H[{DRAW}]))",
        f"if {DRAW} > 0 and False:\n    H[0] = 1",
        f"for i in range({DRAW} % 2):\n    if i > 5:\n        H[0] = 1",
        f'T.call_extern("handle", "memset", T.address_of(H[{DRAW} % H[7]]), 0, T.int64(4))',
    ],
)
def test_a_call_with_effects_runs_once(statement, check_bounds):
    libc = ctypes.CDLL(None)
    libc.srand(1)
    _, second = libc.rand(), libc.rand()
    run = tensorir.build(kernel(statement, H="8: int32"), check_bounds=check_bounds)
    libc.srand(1)
    run(np.full(8, 4, "int32"))
    assert libc.rand() == second


def test_a_private_temporary_stays_private_under_bounds_checks():
    rows = [
        block("in", "Row[vj] = A[i, vj]", j="n"),
        block("out", "B[i, vj] = Row[n - 1 - vj]", j="n"),
    ]
    nest = "for i in T.parallel(n):\n    " + "\n".join(rows).replace("\n", "\n    ")
    text = tensorir.lower(kernel(alloc("Row", 64), nest, n=SYMBOLIC, A="n, n", B="n, n")).script()
    assert "check_bounds" in text
    assert text.index("T.parallel") < text.index("Row =")


def test_a_parallel_loop_of_a_callee_with_aliased_arguments_runs_serially():
    body = SHIFT.replace("T.grid(8)", "T.parallel(8)")
    program = module(helper(body), "M.f(A.data, T.address_of(A[0, 1]))")
    a = np.zeros((8, 8), "float32")
    with pytest.warns(UserWarning, match="runs serially"):
        tensorir.build(program)(a)
    assert a.flat[:9].tolist() == [*range(9)]


def test_each_index_of_an_address_is_checked():
    program = module(
        COPY,
        "M.f(T.address_of(A[0, K[0]]), T.address_of(A[7, 0]))",
        params='A: T.Buffer((8, 8), "float32"), K: T.Buffer((1,), "int32")',
    )
    run, a = tensorir.build(program), np.zeros((8, 8), "float32")
    run(a, np.array([4], "int32"))
    with pytest.raises(KernelError, match="does not fit"):
        run(a, np.array([8], "int32"))  # A[1, 0], which is inside the array


def test_an_unrolled_alias_is_declared_once_in_each_copy():
    loop = f"for i in T.unroll(2):\n    {alias('V', 4)}\n    B[i] = V[i]"
    assert_round_trips(tensorir.lower(kernel(loop, A=4, B=2)))


@pytest.mark.parametrize("condition", ["r < 2", "K[0] > 0"])
def test_an_alias_that_does_not_fit_is_no_error_unless_it_is_reached(condition):
    body = f"{alias('V', 4, elem_offset='r')}\n        V[0] = 1.0"
    program = kernel(
        f"for r in range(2, 3):\n    if {condition}:\n        {body}", A=4, K="1: int32"
    )
    a = np.zeros(4, "float32")
    tensorir.build(program)(a, np.zeros(1, "int32"))
    assert not a.any()


def test_a_long_chain_of_selected_pointers_builds():
    lines = ["p0 = A.data"]
    lines += [f"p{n + 1} = T.Select(k > {n}, p{n}, p{n})" for n in range(40)]
    lines += ['V = T.decl_buffer((4,), "int32", data=p40)', "V[1] = 7"]
    head = '@T.prim_func\ndef main(A: T.Buffer((4,), "int32"), k: T.int32):'
    tensorir.build(tensorir.parse("\n    ".join([head, *lines])))(a := np.zeros(4, "int32"), 3)
    assert a.tolist() == [0, 7, 0, 0]
