"""The legality gate on calls: what they write, when they run, and what their pointers reach."""

import numpy as np
import pytest
from schedule.checks import accepted, refused, refused_unless
from schedule.programs import alloc, block, kernel
from schedule.test_verify import alias, helper, module, step
from support.checks import may_refuse

import tensorir
from tensorir import Schedule

ROW = 'T.Buffer((8,), "float32")'
DRAW = 'T.call_extern("int32", "rand")'


def test_a_load_after_a_call_sees_what_the_call_wrote():
    writer = f"def f(V: {ROW}) -> T.float32:\n    V[0] = 3.0\n    return T.float32(1)"
    use = block("B", "B[vi] = M.f(Tmp.data) + Tmp[0]", i=8)
    program = module(writer, alloc("Tmp", 8), use, params=f"B: {ROW}")
    assert tensorir.build(program).apply().tolist() == [4] * 8


def test_a_callee_that_writes_part_of_a_view_leaves_the_rest():
    body = """V = T.match_buffer(A[vi, 0:8], [8])
T.reads()
T.writes(A[vi, 0:8])
M.f(V.data)
# vi"""
    program = module(f"def f(V: {ROW}):\n    V[2] = 1.0", block("B", body, i=8))
    with refused(sch := Schedule(program), "copied back without having been written"):
        sch.cache_write("B", 0, "local")


def test_an_index_with_effects_is_not_inlined_twice():
    square = block("B", "B[vi] = A[vi] * A[vi]", i=8)
    use = block("C", f"C[vi] = B[{DRAW} % 8]", i=8)
    with refused(sch := Schedule(kernel(alloc("B", 8), square, use, A=8, C=8)), "rand"):
        sch.compute_inline("B")


def test_a_callee_may_load_a_pointer_that_its_caller_stored():
    shift = "p = P[0]\n" + alias("V", 9, "p") + "\n" + block("B", "W[vi + 1] = V[vi]", i=8)
    callee = 'def f(P: T.Buffer((1,), "handle"), W: T.Buffer((9,), "float32")):\n    '
    callee += shift.replace("\n", "\n    ")
    sch = Schedule(module(callee, alloc("P", 1, "handle"), "P[0] = A.data", "M.f(P.data, A.data)"))
    sch.work_on("f")
    (i,) = sch.get_loops("B")
    with refused(sch, "might share"):
        sch.vectorize(i)


def test_a_callee_reaches_beyond_the_element_behind_a_bare_handle():
    callee = f"def f(p: T.handle):\n    {alias('V', 8, 'p')}\n    V[4] += 1.0"
    calls = block("B", "M.f(T.address_of(A[0, vi]))\n# vi", i=8)
    sch = Schedule(module(callee, calls))
    (i,) = sch.get_loops("B")
    with refused(sch, "might share A"):
        sch.parallel(i)


@pytest.mark.parametrize(("stride", "is_injective"), [(4, True), (2, False)])
def test_a_callee_s_rows_overlap_if_its_caller_passes_a_short_stride(stride, is_injective):
    fill = block("B", "V[vi, vj] = T.float32(vi * 4 + vj)", i=4, j=4).replace("\n", "\n    ")
    view = 'V = T.match_buffer(p, [4, 4], "float32", strides=[s, 1])'
    callee = f"def f(p: T.handle, s: T.int32):\n    {view}\n    {fill}"
    with accepted(module(callee, f"M.f(A.data, {stride})")) as sch:
        sch.work_on("f")
        i, j = sch.get_loops("B")
        with refused_unless(is_injective, sch, "V"):
            sch.reorder(j, i)


@pytest.mark.parametrize(
    "program",
    [
        module(
            helper("W[0] = V[0]"),
            alloc("Tmp", 8),
            'T.call_extern("handle", "memset", Tmp.data, 0, T.int64(32))',
            block("B", "A[0, vi] = Tmp[vi]", i=8),
        ),
        module(helper(block("B", "W[vi] = V[vi] + 1.0", i=8)), "M.f(A.data, A.data)"),
        module(
            helper("W[0] = V[0]"),
            "p = T.Select(A[0, 0] > 0.0, A.data, T.address_of(A[1, 0]))",
            alias("V", 8, "p"),
            block("B", "A[7, vi] = V[vi]", i=8),
        ),
    ],
    ids=["memset", "in place", "selected pointer"],
)
def test_check_has_no_complaint_about_correct_calls_and_pointers(program):
    assert tensorir.check(program) == []


def test_a_temporary_behind_a_selected_pointer_is_not_made_private():
    body = [
        "p = T.Select(A[vi, 0] > 0.0, X.data, Y.data)",
        alias("V", 1, "p"),
        "X[0] = A[vi, 1]",
        "Y[0] = A[vi, 2]",
        "A[vi, 3] = V[0]",
    ]
    program = kernel(alloc("X", 1), alloc("Y", 1), block("B", "\n".join(body), i=8), A="8, 4")
    with accepted(program) as sch, may_refuse(sch):
        step(sch, "parallel")


@pytest.mark.parametrize(("target", "is_disjoint"), [("1 - t % 2", True), ("t % 2", False)])
def test_buffers_that_swap_roles_in_each_step(target, is_disjoint):
    pointers = [f"{p} = T.address_of(A[{row}, 0])" for p, row in (("p", "t % 2"), ("q", target))]
    body = [*pointers, alias("V", 9, "p"), alias("W", 9, "q")]
    body.append(block("B", "W[vi + 1] = V[vi] + V[vi + 1]", i=8))
    steps = "for t in range(3):\n    " + "\n".join(body).replace("\n", "\n    ")
    with accepted(kernel(steps, A="2, 9")) as sch:
        i = sch.get_loops("B")[-1]
        with refused_unless(is_disjoint, sch, "share A"):
            sch.parallel(i)


def test_an_offset_that_an_outer_loop_loads_is_fixed_inside_it():
    body = [alias("V", 4, elem_offset="K[r]"), block("B", "V[vi] += 1.0", i=4)]
    rows = "for r in range(2):\n    " + "\n".join(body).replace("\n", "\n    ")
    sch = Schedule(kernel(rows, A=8, K="2: int32"))
    r, i = sch.get_loops("B")
    with refused(sch, "might share A"):
        sch.parallel(r)
    sch.vectorize(i)
    a = np.zeros(8, "float32")
    tensorir.build(sch.mod)(a, np.array([1, 3], "int32"))
    assert a.tolist() == [0, 1, 1, 2, 2, 1, 1, 0]


def test_reorder_keeps_the_order_of_the_calls_in_an_inner_bound():
    nest = f"for i, j in T.grid(3, 4):\n    for k in range({DRAW} % 4):\n        "
    nest += 'with T.block("B"):\n            A[i, j] += 1.0'
    sch = Schedule(kernel(nest, A="3, 4"))
    i, j, k = sch.get_loops("B")
    with refused(sch, "rand"):
        sch.reorder(j, i, k)
