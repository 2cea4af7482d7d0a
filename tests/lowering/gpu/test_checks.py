"""A thread whose assert or bounds check fails reports it, and skips the guarded code."""

import numpy as np
import pytest
from lowering.gpu.programs import assert_right, source, threaded
from support.gpu import each_dialect, needs_cxx, runner

import tensorir


def test_many_asserts_do_not_nest():
    asserts = "".join(f'\n assert A[i] != {k}, "no"' for k in range(1000))
    text = source(threaded(f"for i in tx(4):{asserts}\n A[i] = 1", A="4: int32"))
    assert text.count("tir_fail(tir_status") == 1000 and "\n      " not in text


@each_dialect
@pytest.mark.parametrize(
    ("index", "message"), [(-(2**30), "negative"), (2**30, "large"), (0, "zero"), (1, "one")]
)
def test_the_first_assert_that_fails_skips_the_rest(target, index, message):
    program = threaded(
        """
        for i in tx(2):
            assert Index[i] >= 0, "negative"
            assert Index[i] < 4, "large"
            x = A[Index[i]]
            Row = T.decl_buffer((1,), "int32", data=T.address_of(A[A[Index[i]]]))
            assert x != 0, "zero"
            B[i] = x
            assert Row[0] != 1, "one"
            B[i] += Row[0]
        """,
        Index="2: int32", A="4: int32", B="2: int32",
    )  # fmt: skip
    run = runner(program, target, check_bounds=False)
    a, b = np.arange(4, dtype="int32"), np.zeros(2, "int32")
    run(np.int32([2, 3]), a, b)
    assert b.tolist() == [4, 6]
    with pytest.raises(tensorir.KernelError, match=message):
        run(np.int32([2, index]), a, b)


@each_dialect
def test_nested_gathers_grow_linearly(target):
    index = "A[" * 24 + "i" + "]" * 24
    program = threaded(f"for i in tx(4):\n B[i] = {index}", A="4: int32", B="4: int32")
    assert len(source(program, target)) < 10_000
    run, b = runner(program, target), np.zeros(4, "int32")
    run(np.int32([1, 2, 3, 3]), b)
    assert b.tolist() == [3] * 4
    with pytest.raises(tensorir.KernelError, match="out of bounds"):
        run(np.int32([1, 2, 3, 4]), b)


@each_dialect
def test_many_continues(target):
    skips = "".join(f"\n if A[i, {k}] > 18.0:\n  continue" for k in range(40))
    assert_right(threaded(f"for i in tx(8):{skips}\n B[i] = 1.0", A="8, 40", B="8"), target)


@needs_cxx
def test_a_call_in_an_assert_runs_once():
    count = 'T.call_extern("int32", "atomicAdd", T.address_of(A[0]), 1)'
    program = threaded(
        f'for i in tx(1):\n assert {count} >= 0, "no"\n B[0] = 1', A="1: int32", B="1"
    )
    runner(program)(a := np.zeros(1, "int32"), np.zeros(1, "float32"))
    assert a[0] == 1
