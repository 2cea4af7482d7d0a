"""The legality gate on views, pointers, strides and calls. Each kind is refused where it would
change a result, and accepted where the memory is really disjoint."""

from textwrap import dedent, indent

import numpy as np
import pytest
from schedule.checks import accepted, refused, refused_unless
from schedule.programs import alloc, block, kernel
from support.checks import assert_same_results, may_refuse

import tensorir
from tensorir import Schedule

SHIFT = block("B", "W[vi] = V[vi] + 1.0", i=8)


def alias(name, shape, data="A.data", dtype="float32", **layout):
    options = "".join(f", {key}={value}" for key, value in layout.items())
    return f'{name} = T.decl_buffer([{shape}], "{dtype}", data={data}{options})'


def module(helper, *statements, params='A: T.Buffer((8, 8), "float32")'):
    main = indent("\n".join(map(dedent, statements)), "    ")
    functions = f"@T.prim_func(private=True)\n{helper}\n@T.prim_func\ndef main({params}):\n{main}"
    return tensorir.parse(f"@I.ir_module\nclass M:\n{indent(functions, '    ')}")


def helper(body, size=8):
    row = f'T.Buffer(({size},), "float32")'
    return f"def f(V: {row}, W: {row}):\n{indent(body, '    ')}"


def step(sch, name, block="B", loop=0):
    getattr(sch, name)(sch.get_loops(block)[loop])


@pytest.mark.parametrize(
    ("declarations", "is_disjoint"),
    [
        ([alias("V", 8), alias("W", 8, elem_offset=8)], True),
        ([alias("V", 8), alias("W", 8, elem_offset=7)], False),
        ([alias("V", 8, strides=[2]), alias("W", 8, strides=[2], elem_offset=1)], True),
        ([alias("V", 8), alias("W", 8, strides=[-1], elem_offset=15)], True),
        ([alias("V", 8), alias("W", 8, strides=[-1], elem_offset=7)], False),
        ([alias("V", 8), alias("W", 8, strides=[0], elem_offset=9)], False),
        (["p = T.address_of(A[8])", alias("V", 8), alias("W", 8, "p")], True),
        (["p = T.address_of(A[1])", alias("V", 8), alias("W", 8, "p")], False),
        (['p = A.access_ptr("w", offset=8)', alias("V", 8), alias("W", 8, "p")], True),
        ([alias("V", 8, dtype="int16"), alias("W", 8, elem_offset=4)], True),
        ([alias("V", 8, dtype="int16"), alias("W", 8, elem_offset=3)], False),
        (
            [
                "p = T.Select(C[0] > 0.0, A.data, C.data)",
                alias("V", 8, "p"),
                alias("W", 8, elem_offset=8),
            ],
            True,
        ),
        (
            [
                "p = T.Select(C[0] > 0.0, A.data, C.data)",
                alias("V", 8, "p"),
                alias("W", 8, elem_offset=1),
            ],
            False,
        ),
    ],
)
def test_aliases_are_compared_by_address(declarations, is_disjoint):
    program = kernel(*declarations, SHIFT, A=16, C=16)
    if is_disjoint:
        with accepted(program) as sch:
            step(sch, "parallel")
    else:
        sch = Schedule(program)
        (i,) = sch.get_loops("B")
        with refused(sch, "iterations of parallel loop i"):
            sch.parallel(i)


@pytest.mark.parametrize(("stride", "is_disjoint"), [(4, True), (3, False)])
def test_an_alias_that_a_loop_moves(stride, is_disjoint):
    body = [alias("V", 4, elem_offset=f"r * {stride}"), block("B", "V[vi] = V[vi] * 2.0", i=4)]
    program = kernel("for r in range(4):\n" + indent("\n".join(body), "    "), A=16)
    with accepted(program) as sch:
        rows, columns = sch.get_loops("B")
        sch.vectorize(columns)
        with refused_unless(is_disjoint, sch, "share A["):
            sch.parallel(rows)


def test_a_temporary_whose_rows_overlap():
    program = kernel(
        'B = T.alloc_buffer([4, 4], "float32", strides=[2, 1])',
        block("B", "B[vi, vj] = A[vi, vj]", i=4, j=4),
        block("C", "C[vi, vj] = B[vi, vj]", i=4, j=4),
        A="4, 4", C="4, 4",
    )  # fmt: skip
    sch = Schedule(program)
    i, j = sch.get_loops("B")
    with refused(sch, "different elements of B may overlap"):
        sch.compute_inline("B")
    with refused(sch, "before an earlier write"):
        sch.reorder(j, i)
    with accepted(program) as sch:
        step(sch, "vectorize", loop=1)
    assert_same_results(
        program, tensorir.auto_schedule(program).mod, [*np.random.rand(2, 4, 4).astype("float32")]
    )


@pytest.mark.parametrize(("start", "is_disjoint"), [(8, True), (1, False)])
def test_views_of_one_array_are_padded_only_if_disjoint(start, is_disjoint):
    views = (
        f"V = T.match_buffer(A[vr, 0:8], [8])\nW = T.match_buffer(A[vr, {start}:{start + 8}], [8])"
    )
    program = kernel(block("rows", f"{views}\n{SHIFT}\n# vr", r=2), A="2, 16")
    if is_disjoint:
        with accepted(program) as sch:
            sch.pad_einsum("B", [3])
    else:
        with refused(sch := Schedule(program), "while it is in the cache"):
            sch.pad_einsum("B", [3])


RAND = 'T.float32(T.call_extern("int32", "rand"))'


def test_a_call_with_effects_keeps_its_order_and_count():
    noise = block("B", f"B[vi, vj] = {RAND}", i=4, j=4)
    program = kernel(alloc("B", "4, 4"), noise, block("C", "C[vi] = B[vi, 0]", i=4), C=4)
    sch = Schedule(program)
    (i, j), (outer,) = sch.get_loops("B"), sch.get_loops("C")
    for take in sch.parallel, sch.vectorize, lambda loop: sch.reorder(j, loop):
        with refused(sch, "calls rand, which may have effects"):
            take(i)
    with refused(sch, "a different number of times", "calls rand"):
        sch.compute_at("B", outer)
    sch.split(sch.fuse(i, j), [None, 3])
    sch.cache_write("B", 0, "local")


@pytest.mark.parametrize(
    "call", ['call_extern("float32", "sinf"', 'call_pure_extern("float32", "j0f"']
)
def test_a_call_without_effects_is_scheduled(call):
    sch = Schedule(kernel(block("B", f"B[vi] = T.{call}, A[vi])", i=8), A=8, B=8))
    before = tensorir.build(sch.mod)
    step(sch, "parallel")
    a = np.arange(8, dtype="float32")
    np.testing.assert_array_equal(tensorir.build(sch.mod).apply(a), before.apply(a))


@pytest.mark.parametrize(("count", "is_disjoint"), [(32, True), (33, False)])
def test_memcpy_touches_the_bytes_that_it_is_told_to(count, is_disjoint):
    ends = "T.address_of(B[vi, 0]), T.address_of(A[vi, 0])"
    copy = f'T.call_extern("handle", "memcpy", {ends}, T.int64({count}))\n# vi'
    sch = Schedule(kernel(block("B", copy, i=4), A="5, 8", B="5, 8"))
    (i,) = sch.get_loops("B")
    with refused_unless(is_disjoint, sch, "share B"):
        sch.parallel(i)


def test_a_pointer_that_was_stored_may_be_any_loaded_one():
    stored = [alloc("P", 1, "handle"), "P[0] = A.data", "p = P[0]", alias("V", 9, "p")]
    sch = Schedule(kernel(*stored, block("B", "A[vi + 1] = V[vi]", i=8), A=9))
    (i,) = sch.get_loops("B")
    with refused(sch, "might share A"):
        sch.vectorize(i)


@pytest.mark.parametrize(("source", "is_disjoint"), [("vi", True), ("7 - vi", False)])
def test_a_call_touches_what_its_callee_does(source, is_disjoint):
    call = f"M.f(T.address_of(A[{source}, 0]), T.address_of(A[vi, 0]))\n# vi"
    program = module(helper(SHIFT), block("rows", call, i=8))
    with accepted(program) as sch:
        (i,) = sch.get_loops("rows")
        with refused_unless(is_disjoint, sch, "share A"):
            sch.parallel(i)


@pytest.mark.parametrize(
    ("second", "is_legal"),
    [("A.data", True), ("T.address_of(A[1, 0])", True), ("T.address_of(A[0, 1])", False)],
)
def test_a_callee_knows_which_parameters_its_callers_alias(second, is_legal):
    with accepted(module(helper(SHIFT), f"M.f(A.data, {second})")) as sch:
        sch.work_on("f")
        (i,) = sch.get_loops("B")
        with refused_unless(is_legal, sch, "might share"):
            sch.vectorize(i)


def test_the_layout_of_a_callee_s_parameter_is_fixed():
    sch = Schedule(module(helper(SHIFT), "M.f(A.data, T.address_of(A[1, 0]))"))
    sch.work_on("f")
    with refused(sch, "the callers of f pass the old layout"):
        sch.transform_layout("B", ("read", 0), lambda i: (7 - i,))


def test_aliasing_is_passed_down_a_chain_of_calls():
    inner = helper(SHIFT).replace("def f", "def g")
    both = f"{inner}\n@T.prim_func(private=True)\n{helper('M.g(V.data, W.data)')}"
    sch = Schedule(module(both, "M.f(A.data, T.address_of(A[0, 1]))"))
    sch.work_on("g")
    with refused(sch, "while it is in the cache"):
        sch.cache_read("B", 0, "local")


def test_bounds_and_predicates_are_uses():
    loop = """
    for i, j in T.grid(4, N[0]):
        with T.block("B"):
            vi, vj = T.axis.remap("SR", [i, j])
            T.where(N[1] > 0)
            with T.init():
                A[vi] = 0.0
            A[vi] += 1.0
            N[{}] = 0
    """
    for written in 0, 1:
        sch = Schedule(kernel(loop.format(written), A=4, N="3: int32"))
        i, _ = sch.get_loops("B")
        with refused(sch, "read N, which changes"):
            sch.decompose_reduction("B", i)
    sch = Schedule(kernel(loop.format(2), A=4, N="3: int32"))
    sch.split(sch.get_loops("B")[1], [None, 2])


def test_transform_layout_moves_a_prefetch():
    use = block("C", "T.prefetch(T.address_of(B[vi]))\nC[vi] = B[vi]", i=8)
    with accepted(kernel(alloc("B", 8), block("B", "B[vi] = A[vi]", i=8), use, A=8, C=8)) as sch:
        sch.transform_layout("B", ("write", 0), lambda i: (i % 2, i // 2))
    assert "T.address_of(B[vi % 2, vi // 2])" in sch.mod.script()


@pytest.mark.parametrize(
    ("init", "update", "cause"),
    [
        (
            "S[vi, 1] = A[vi, 0]\n    S[vi, 0] = 0.0",
            "S[vi, 0] += A[vi, vk] * V[vi, 1]",
            "terms read",
        ),
        ("S[vi, 0] = 9.0\n    V[vi, 0] = 0.5", "S[vi, 0] = T.min(S[vi, 0], A[vi, vk])", "twice"),
        ("S[vi, 0] = 0.0", "S[vi, 0] += A[vi, vk] * V[vi, 0]", "terms read"),
        ("S[vi, 0] = 9.0\n    S[vi, 1] = -9.0", "S[vi, 0] = T.min(S[vi, 0], A[vi, vk])", None),
        ("S[vi, 0] = A[vi, 1]", "S[vi, 0] += A[vi, vk] * V[vi, 1]", None),
    ],
)
def test_rfactor_needs_terms_that_the_block_does_not_write(init, update, cause):
    nest = block("S", update, init, i=4, k=8)
    with accepted(kernel(alias("V", "4, 2", "S.data"), nest, A="4, 8", S="4, 2")) as sch:
        _, inner = sch.split(sch.get_loops("S")[1], [2, 4])
        if cause is None:
            sch.rfactor(inner, 0)
        else:
            with refused(sch, cause):
                sch.rfactor(inner, 0)


@pytest.mark.parametrize(
    "store", ["if S[vi] > 0.0:\n    C[vi] = 1.0\n# vi", "C[vi * 2 + T.int32(S[vi] > 0.0)] = 1.0"]
)
def test_a_consumer_whose_stores_depend_on_data_never_sees_partial_results(store):
    total = block("S", "S[vi] += A[vi, vk]", "S[vi] = 0.0", i=4, k=8)
    sch = Schedule(kernel(alloc("S", 4), total, block("C", store, i=4), A="4, 8", C=8))
    i, k = sch.get_loops("S")
    with refused(sch, "reverse_compute_at"):
        sch.reverse_compute_at("C", k)
    sch.reverse_compute_at("C", i)


def test_a_producer_never_gets_instances_outside_its_output():
    choice = "if vi % 3 != 1:\n    B[vi] = A[vi]\nelse:\n    B[vi] = 2.0"
    use = block("C", f"{alias('V', 8, 'B.data')}\nC[vi] = V[vi]", i=8)
    with accepted(kernel(alloc("B", 8), block("B", choice, i=8), use, A=8, C=8)) as sch:
        _, middle, inner = sch.split(sch.get_loops("B")[0], [4, 2, 1])
        sch.skew(middle, inner, 2)
        with may_refuse(sch):
            sch.compute_at("B", sch.get_loops("C")[0])


def test_a_store_is_not_inlined_above_the_alias_that_it_writes():
    body = [alloc("B", 8), alloc("Arena", 8), block("B", "B[vi] = A[vi]", i=8)]
    body += [alias("V", 8, "Arena.data"), block("V", "V[vi] = B[vi] + 1.0", i=8), "A[0] = V[0]"]
    sch = Schedule(kernel('with T.block("outer"):\n' + indent("\n".join(body), "    "), A=8))
    with refused(sch, "V would be used where it is not defined"):
        sch.reverse_compute_inline("V")
