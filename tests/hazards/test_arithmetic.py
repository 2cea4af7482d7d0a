"""Rewrites that hold for real numbers or small integers, but not for the machine's."""

import numpy as np
from schedule.programs import alloc, block, kernel
from support import assert_matches_numpy, assert_same_results

from tensorir import Schedule
from tensorir.script import tir as T


def test_comparison_with_negative_term():
    """Dividing a comparison through by a common factor is wrong when the leftover term can be
    negative, as is moving a parity or a negative scale.
    """

    @T.prim_func
    def main(Out: T.Buffer((6, 3), "int32")):
        for i, j in T.grid(6, 3):
            with T.block("table"):
                vi, vj = T.axis.remap("SS", [i, j])
                Out[vi, vj] = (
                    T.Select(vi * 3 - vj < 9, 1000, 0)
                    + T.min(vi * -3, -6) * 10
                    + (vj - vi % 2) // 2
                )

    def reference(Out):
        i, j = np.indices((6, 3))
        Out[:] = np.where(i * 3 - j < 9, 1000, 0) + np.minimum(i * -3, -6) * 10 + (j - i % 2) // 2

    sch = Schedule(main)
    i, j = sch.get_loops(sch.get_block("table"))
    sch.split(sch.fuse(i, j), factors=[None, 4])
    assert_matches_numpy(sch.mod, reference)


def test_float_rounding_trick_survives_inline():
    """Adding and then subtracting a large constant rounds a float to an integer, and cancelling
    the pair after inlining removes the rounding.
    """

    @T.prim_func
    def main(Src: T.Buffer((12,), "float32"), Out: T.Buffer((12,), "float32")):
        Big = T.alloc_buffer((12,), "float32")
        for i in range(12):
            with T.block("lift"):
                vi = T.axis.spatial(12, i)
                Big[vi] = Src[vi] + T.float32(12582912)
        for i in range(12):
            with T.block("drop"):
                vi = T.axis.spatial(12, i)
                Out[vi] = Big[vi] - T.float32(12582912)

    def prepare(Src, Out):
        Src *= 9

    def reference(Src, Out):
        Out[:] = np.rint(Src)

    sch = Schedule(main)
    sch.compute_inline(sch.get_block("lift"))
    assert_matches_numpy(sch.mod, reference, prepare)


def test_floor_division_all_signs():
    """Floor division and its remainder must round down for every combination of signs, in vector
    lanes too.
    """

    @T.prim_func
    def main(
        Num: T.Buffer((16,), "int32"),
        Den: T.Buffer((16,), "int32"),
        Quot: T.Buffer((16,), "int32"),
        Rem: T.Buffer((16,), "int32"),
        Fixed: T.Buffer((16,), "int32"),
    ):
        for i in range(16):
            with T.block("divide"):
                vi = T.axis.spatial(16, i)
                Quot[vi] = Num[vi] // Den[vi]
                Rem[vi] = Num[vi] % Den[vi]
                Fixed[vi] = Num[vi] // -3 * 100 + Num[vi] % -4 * 10 + (vi - 9) // 5

    def prepare(Num, Den, Quot, Rem, Fixed):
        Den[:] = [3, -3, 7, -7, 1, -1, 2, -2] * 2

    def reference(Num, Den, Quot, Rem, Fixed):
        Quot[:] = Num // Den
        Rem[:] = Num % Den
        Fixed[:] = Num // -3 * 100 + Num % -4 * 10 + (np.arange(16) - 9) // 5

    sch = Schedule(main)
    (i,) = sch.get_loops(sch.get_block("divide"))
    _, inner = sch.split(i, factors=[None, 4])
    sch.vectorize(inner)
    assert_matches_numpy(sch.mod, reference, prepare)


def test_int64_products_of_small_indices():
    """Narrowing index arithmetic to 32 bits must not reach values that were widened on purpose."""

    @T.prim_func
    def main(Base: T.Buffer((10,), "int64"), Out: T.Buffer((10,), "int64")):
        for i in range(10):
            with T.block("hash"):
                vi = T.axis.spatial(10, i)
                Out[vi] = (T.Cast("int64", vi) * T.int64(3000000019) + Base[vi]) // T.int64(
                    7
                ) + Base[T.Cast("int64", vi) * T.int64(3000000019) % T.int64(10)]

    def reference(Base, Out):
        big = np.arange(10, dtype=np.int64) * 3000000019
        Out[:] = (big + Base) // 7 + Base[big % 10]

    sch = Schedule(main)
    (i,) = sch.get_loops(sch.get_block("hash"))
    sch.split(i, factors=[None, 4])
    assert_matches_numpy(sch.mod, reference)


def test_nan_min_max_operand_order():
    """Whether min and max pass a NaN on or drop it, the answer must not depend on which operand
    holds it.
    """

    @T.prim_func
    def main(
        Left: T.Buffer((8,), "float32"),
        Right: T.Buffer((8,), "float32"),
        Agree: T.Buffer((8,), "int32"),
    ):
        Fwd = T.alloc_buffer((8, 2), "float32")
        Rev = T.alloc_buffer((8, 2), "float32")
        for i in range(8):
            with T.block("both"):
                vi = T.axis.spatial(8, i)
                Fwd[vi, 0] = T.max(Left[vi], Right[vi])
                Rev[vi, 0] = T.max(Right[vi], Left[vi])
                Fwd[vi, 1] = T.min(Left[vi], Right[vi])
                Rev[vi, 1] = T.min(Right[vi], Left[vi])
        for i in range(8):
            with T.block("check"):
                vi = T.axis.spatial(8, i)
                Agree[vi] = (
                    T.Select(Fwd[vi, 0] < T.float32(9), 1, 0)
                    - T.Select(Rev[vi, 0] < T.float32(9), 1, 0)
                    + T.Select(Fwd[vi, 1] < T.float32(9), 2, 0)
                    - T.Select(Rev[vi, 1] < T.float32(9), 2, 0)
                )

    def prepare(Left, Right, Agree):
        Left[2] = Right[5] = np.nan

    def reference(Left, Right, Agree):
        Agree[:] = 0

    sch = Schedule(main)
    assert_matches_numpy(sch.mod, reference, prepare)


def test_nan_negated_comparison():
    """Rewriting a negated less-than as greater-or-equal, or a self-comparison as a constant, is
    wrong for NaN.
    """

    @T.prim_func
    def main(
        Left: T.Buffer((8,), "float32"),
        Right: T.Buffer((8,), "float32"),
        NotLess: T.Buffer((8,), "int32"),
        Same: T.Buffer((8,), "int32"),
    ):
        for i in range(8):
            with T.block("compare"):
                vi = T.axis.spatial(8, i)
                NotLess[vi] = T.Select(not (Left[vi] < Right[vi]), 1, 0)
                Same[vi] = T.Select(Left[vi] == Left[vi], 1, 0)

    def prepare(Left, Right, NotLess, Same):
        Left[1] = Left[4] = Right[4] = Right[6] = np.nan

    def reference(Left, Right, NotLess, Same):
        NotLess[:] = ~(Left < Right)
        Same[:] = Left == Left

    sch = Schedule(main)
    assert_matches_numpy(sch.mod, reference, prepare)


def test_narrowing_casts_survive_inline():
    """A round trip through a narrower type changes values, so the casts must stay when their
    blocks are inlined.
    """

    @T.prim_func
    def main(
        Whole: T.Buffer((12,), "int32"),
        Real: T.Buffer((12,), "float32"),
        Out: T.Buffer((12,), "float32"),
    ):
        Byte = T.alloc_buffer((12,), "int8")
        Half = T.alloc_buffer((12,), "float16")
        for i in range(12):
            with T.block("to_byte"):
                vi = T.axis.spatial(12, i)
                Byte[vi] = T.Cast("int8", Whole[vi] * 37 + vi * 50)
        for i in range(12):
            with T.block("to_half"):
                vi = T.axis.spatial(12, i)
                Half[vi] = T.Cast("float16", Real[vi])
        for i in range(12):
            with T.block("widen"):
                vi = T.axis.spatial(12, i)
                Out[vi] = T.Cast("float32", T.Cast("int32", Byte[vi])) + (
                    T.Cast("float32", Half[vi]) - Real[vi]
                ) * T.float32(4096)

    def reference(Whole, Real, Out):
        Out[:] = (Whole * 37 + np.arange(12) * 50).astype(np.int8) + (
            Real.astype(np.float16).astype(np.float32) - Real
        ) * 4096

    sch = Schedule(main)
    sch.compute_inline(sch.get_block("to_byte"))
    sch.compute_inline(sch.get_block("to_half"))
    assert_matches_numpy(sch.mod, reference)


def test_copies_of_a_let_expression_have_their_own_values():
    stages = (
        block("P", "P[vi] = T.Let(x * x, where={x: A[vi] - 0.5})", i=8),
        block("B", "B[vi] = P[vi] * P[7 - vi] - P[vi]", i=8),
    )
    func = kernel("x = T.float32()", alloc("P", 8), *stages, A=8, B=8)
    sch = Schedule(func)
    sch.compute_inline("P")
    assert_same_results(func, sch)
