"""`raise_loops`, and other primitives on its result."""

import numpy as np
import pytest
from schedule.checks import accepted, blocks, loops, refused, temporaries, tile
from schedule.plain_loops import AWKWARD, kinds, program, raised
from support import assert_same_results
from support.fuzz.tiles import register_tiles

import tensorir
from tensorir import Schedule

PRODUCT = """
for i in range(n):
    for j in range(n):
        s = 0
        for k in range(n):
            s += A[i, k] * B[k, j]
        C[i, j] = s
"""
TRIANGLE = """
for i in range(n):
    for j in range(i + 1):
        for k in range(n):
            C[i, j] += A[i, k] * A[j, k]
"""


@pytest.mark.parametrize("title", AWKWARD)
def test_awkward_programs_keep_their_results(title):
    with raised(AWKWARD[title]):
        pass


def test_a_scalar_is_expanded_so_that_the_loops_can_be_distributed():
    with raised(PRODUCT) as sch:
        assert blocks(sch) == ["s", "s_1", "C"]
        assert temporaries(sch) == {"s": (None, None)}
        assert kinds(sch, "s_1") == "spatial spatial reduce"
        i, j, k = sch.get_loops("s_1")
        sch.reorder(k, j, i)


def test_a_backward_dependence_keeps_statements_in_one_block():
    with raised("for i in range(1, n):\n    X[i] = Y[i - 1]\n    Y[i] = X[i] + 1") as sch:
        (block,) = blocks(sch)
        assert kinds(sch, block) == "scan"
        (i,) = sch.get_loops(block)
        with refused(sch, "Y["):
            sch.parallel(i)


@pytest.mark.parametrize(("terms", "has_init"), [("3", True), ("n", False), ("0", False)])
def test_an_init_needs_a_reduction_with_a_term(terms, has_init):
    body = f"for i in range(4):\n    S[i] = 1\n    for k in range({terms}):\n        S[i] += k"
    with raised(body) as sch:
        assert ("T.init()" in sch.mod.script()) == has_init


@pytest.mark.parametrize(
    "loop", ["T.unroll(4)", "T.vectorized(4)", 'T.serial(4, annotations={"a": 1})']
)
def test_a_scheduled_nest_is_left_alone(loop):
    original = program(f"for i in {loop}:\n    S[i] = i")
    sch = Schedule(original)
    assert sch.raise_loops() == []
    tensorir.assert_structural_equal(sch.mod, original)


def test_raising_twice_changes_nothing():
    with raised(PRODUCT) as sch:
        once = sch.mod
        assert sch.raise_loops() == []
        tensorir.assert_structural_equal(sch.mod, once)


def test_a_new_block_does_not_take_an_old_name():
    with raised(AWKWARD["beside a block"]) as sch:
        assert blocks(sch) == ["X", "X_1"]


def test_prints_keep_their_order(capfd):
    original = program("""
        for i in range(n):
            print("row", i)
            X[i] = i
            for j in range(2):
                print(X[i] + j)
    """)
    sch = Schedule(original)
    sch.raise_loops()
    tensorir.build(sch.mod)(np.zeros(2, "int32"))
    assert capfd.readouterr().out == "row 0\n0\n1\nrow 1\n1\n2\n"


def test_a_failed_assert_leaves_the_same_results():
    sch = Schedule(program(AWKWARD["assert"]))
    sch.raise_loops()
    x, y, z = np.array([[0, 100, 0], [0, 0, 0], [0, 0, 0]], "int32")
    with pytest.raises(tensorir.TensorIRError, match="too large"):
        tensorir.build(sch.mod)(x, y, z)
    assert (y.tolist(), z.tolist()) == ([1, 1, 0], [2, 0, 0])


CALLS = tensorir.parse("""
@I.ir_module
class Module:
    @T.prim_func
    def shift(X: T.Buffer((5,), "int32"), Y: T.Buffer((5,), "int32")):
        for i in range(4):
            X[i] = X[i] + 1
            Y[i + 1] = X[i] * 2

    @T.prim_func
    def main(X: T.Buffer((5,), "int32"), Y: T.Buffer((5,), "int32")):
        for t in range(3):
            first = X[0]
            Module.shift(X, X)
            Y[t] = first + X[1]
""")


@pytest.mark.parametrize("name", ["main", "shift"])
def test_a_call_whose_arguments_alias(name):
    sch = Schedule(CALLS)
    sch.work_on("main")
    assert len(sch.raise_loops(name)) == 1
    assert_same_results(CALLS, sch)


def test_a_triangle_can_be_tiled_and_made_concurrent():
    with raised(TRIANGLE) as sch:
        assert "T.where(" in sch.mod.script()
        i0, _, _, _, j1, k1 = tile(sch, "C", 2, 4, 3)
        sch.reorder(k1, j1)
        sch.parallel(i0)
        sch.vectorize(j1)


@pytest.mark.parametrize("cache", ["cache_read", "cache_write"])
def test_a_triangle_can_be_cached(cache):
    with raised("for i in range(n):\n    for j in range(i):\n        B[i, j] = A[j, i]") as sch:
        copy = getattr(sch, cache)("B", 0, "local")
        move = sch.compute_at if cache == "cache_read" else sch.reverse_compute_at
        move(copy, sch.get_loops("B")[0])


def test_a_loop_that_carries_a_dependence_cannot_be_reordered():
    body = "for i in range(1, n):\n    for j in range(i):\n        A[i, j] = A[i - 1, j + 1]"
    with raised(body) as sch:
        i, j = sch.get_loops("A")
        with refused(sch, "A["):
            sch.reorder(j, i)


def test_a_consumer_can_move_back_into_the_nest():
    with raised(PRODUCT) as sch:
        i, _, _ = sch.get_loops("s_1")
        sch.reverse_compute_at("C", i)
        sch.parallel(i)


def test_a_product_can_be_tensorized():
    register_tiles()
    original = tensorir.parse("""
@T.prim_func
def main(A: T.Buffer((4, 6), "int32"), B: T.Buffer((6, 4), "int32"), C: T.Buffer((4, 4), "int32")):
    for i in range(4):
        for j in range(4):
            C[i, j] = 0
            for k in range(6):
                C[i, j] += A[i, k] * B[k, j]
""")
    with accepted(original) as sch:
        (block,) = sch.raise_loops()
        assert loops(sch, block) == "i:4 j:4 k:6"
        order = tile(sch, block, 2, 2, 2)
        sch.decompose_reduction(block, order[2])
        sch.tensorize(order[3], "fuzz_product_int32")
