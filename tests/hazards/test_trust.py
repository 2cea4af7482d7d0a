"""Where a proof leans on something else: on lowering, on the user's word, on a trial run."""

import numpy as np
import pytest
from schedule.checks import refused
from schedule.programs import alloc, block, kernel

import tensorir
from tensorir import Schedule, TensorIntrin


@pytest.mark.parametrize(
    ("size", "extra"), [("8", "T.prefetch(T.address_of(Tmp[j]))"), ("N[0]", "pass")]
)
def test_scratch_that_lowering_cannot_move_is_shared(size, extra):
    func = kernel(
        alloc("Tmp", size),
        f"""
        for i in range(8):
            for j in range(8):
                with T.block("in"):
                    Tmp[j] = A[i, j]
            for j in range(8):
                with T.block("out"):
                    {extra}
                    B[i, j] = Tmp[j]
        """,
        A="8, 8",
        B="8, 8",
        N="1: int32",
    )
    sch = Schedule(func)
    row = sch.get_loops("in")[0]
    with refused(sch, "share Tmp"):
        sch.parallel(row)


def test_a_loop_that_is_marked_independent_is_still_checked_for_new_races():
    func = kernel(
        alloc("X", "8"),
        block("B", "B[To[vi]] = A[vi]\nX[vi] = A[vi]", i=8),
        block("C", "C[vi] = X[vi]", i=8),
        block("S", "S[0] += X[vi]", "S[0] = 0.0", i=8),
        **{"A": "8", "To": "8: int32", "B": "8", "C": "8", "S": "1"},
    )
    sch = Schedule(func)
    (loop,) = sch.get_loops("B")
    with sch.unchecked():
        sch.parallel(loop)
    sch.reverse_compute_at("C", loop)
    with refused(sch, "share S[0]"):
        sch.reverse_compute_at("S", loop)


def test_an_intrinsic_is_tried_at_a_size_that_runs_its_vector_body():
    desc = kernel(block("B", "B[vi] = A[vi] * 2.0", i="n"), n="T.int32()", A="n", B="n")
    impl = kernel(
        "for i in range(n // 64):\n    B[i * 64:i * 64 + 64] = A[i * 64:i * 64 + 64] * 3.0",
        "for i in range(n // 64 * 64, n):\n    B[i] = A[i] * 2.0",
        **{"n": "T.int32()", "A": "n", "B": "n"},
    )
    TensorIntrin.register("test.wrong_body", desc, impl)
    sch = Schedule(desc.specialize({"n": 128}))
    (loop,) = sch.get_loops("B")
    with refused(sch, "differs from its description"):
        sch.tensorize(loop, "test.wrong_body")


FLAT = """
@T.prim_func
def impl(a: T.handle, b: T.handle):
    sa = T.int32()
    sb = T.int32()
    A = T.match_buffer(a, (4, 4), offset_factor=1, strides=[sa, 1])
    B = T.match_buffer(b, (4, 4), offset_factor=1, strides=[sb, 1])
    Flat = T.decl_buffer((3 * sb + 4,), data=B.data, elem_offset={offset})
    for i, j in T.grid(4, 4):
        Flat[i * {stride} + j] = A[i, j] * 2.0
"""


@pytest.mark.parametrize(
    ("offset", "stride"), [("B.elem_offset", "sb"), ("B.elem_offset", "4"), ("0", "sb")]
)
def test_an_intrinsic_is_tried_on_parts_of_larger_arrays(offset, stride):
    def doubling(n):
        return kernel(
            block("B", "B[vi, vj] = A[vi, vj] * 2.0", i=n, j=n), A=f"{n}, {n}", B=f"{n}, {n}"
        )

    name = f"test.flat.{offset}.{stride}"
    TensorIntrin.register(
        name, doubling(4), tensorir.parse(FLAT.format(offset=offset, stride=stride))
    )
    sch = Schedule(doubling(8))
    (i0, i1), (j0, j1) = (sch.split(loop, [None, 4]) for loop in sch.get_loops("B"))
    sch.reorder(i0, j0, i1, j1)
    if offset == "0" or stride == "4":
        with refused(sch, "differs from its description"):
            sch.tensorize(i1, name)
        return
    sch.tensorize(i1, name)
    a, b = np.random.default_rng(0).random((2, 8, 8), np.float32)
    tensorir.build(sch.mod)(a, b)
    np.testing.assert_array_equal(b, a * 2)


def test_a_block_that_writes_through_a_view_is_not_inlined():
    func = kernel(
        alloc("X", "8"),
        """
        with T.block("row"):
            View = T.match_buffer(X[0:8], (8,))
            for i in range(8):
                with T.block("View"):
                    v = T.axis.spatial(8, i)
                    View[v] = A[v]
        """,
        block("B", "B[vi] = X[vi]", i=8),
        A="8",
        B="8",
    )
    sch = Schedule(func)
    with refused(sch, "View is a view"):
        sch.compute_inline("View")


def test_a_reduction_does_not_follow_a_producer_that_writes_only_some_of_its_terms():
    func = kernel(
        """
        for i in range(8):
            for j in range(i + 1):
                with T.block("A"):
                    vi = T.axis.spatial(8, i)
                    vj = T.axis.spatial(8, j)
                    A[vi, vj] = 1.0
        """,
        block("S", "S[vi] += A[vi, vk]", "S[vi] = 0.0", i=8, k=8),
        A="8, 8",
        S="8",
    )
    sch = Schedule(func)
    row = sch.get_loops("A")[0]
    with refused(sch, "in its producer's loop"):
        sch.reverse_compute_at("S", row)
