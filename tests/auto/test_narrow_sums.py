"""A float16 sum is accumulated in float32, or else keeps its order."""

import numpy as np
import pytest
from schedule.programs import block, kernel
from support.gpu import needs_cxx, runner

import tensorir
from tensorir import auto_schedule

N = 2304  # In float16, a sum of ones stops at 2048.
each_target = pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=needs_cxx)])


def run(func, target, *arguments):
    sch = auto_schedule(func, target)
    (tensorir.build(sch.mod) if target == "llvm" else runner(sch, target))(*arguments)


def masked_sum(update, init="S[vi] = 0.0"):
    text = block("S", f"{update}\n# vi", init, i=2, k=N)
    return kernel(text, A=f"2, {N}: float16", M=f"{N}: bool", S="2: float16")


def arguments():
    return np.ones((2, N), "float16"), np.arange(N) % 64 > 0, np.zeros(2, "float16")


ADD = "S[vi] += A[vi, vk]"
WIDENED = {
    "if": (f"if M[vk]:\n    {ADD}",),
    "if, onto the old value": ("if M[vk]:\n    x = A[vi, vk]\n    S[vi] += x", None),
    "else": (f"if M[vk]:\n    {ADD}\nelse:\n    S[vi] -= A[vi, vk] - A[vi, 0]",),
    "continue": (f"if not M[vk]:\n    continue\n{ADD}",),
    "where": (f"T.where(M[k])\n{ADD}", None),
    "a selected term": ("S[vi] += T.if_then_else(M[vk], A[vi, vk], T.float16(0))",),
}


@each_target
@pytest.mark.parametrize("name", WIDENED)
@pytest.mark.filterwarnings("error")
def test_a_conditional_sum_is_rounded_once(name, target):
    a, mask, total = arguments()
    run(masked_sum(*WIDENED[name]), target, a, mask, total)
    np.testing.assert_array_equal(total, np.float16(mask.sum()))


@each_target
def test_an_update_that_is_not_recognised_keeps_its_order(target):
    a, mask, total = arguments()
    update = "S[vi] = T.if_then_else(M[vk], S[vi] + A[vi, vk], S[vi])"
    run(masked_sum(update), target, a, mask, total)
    np.testing.assert_array_equal(total, 2048)


@each_target
@pytest.mark.filterwarnings("ignore:.*runs serially")
def test_a_sum_whose_output_index_has_every_iterator(target):
    text = block("S", "S[vi + vj] += A[vj, vi]", i=24, j=24)
    func = kernel(text, A="24, 24: float16", S="47: float16")
    a, total = np.ones((24, 24), "float16"), np.full(47, 2048, "float16")
    run(func, target, a, total)
    np.testing.assert_array_equal(total, np.float16(2048 + np.convolve(*np.ones((2, 24)))))


def test_a_scatter_of_rows_does_not_copy_its_table():
    text = block("S", "S[At[vi], vj] += A[vi, vj]", i=4, j=32)
    func = kernel(text, A="4, 32: float16", At="4: int32", S="100, 32: float16")
    assert "widen_accumulator" not in str(auto_schedule(func).trace)


def test_a_sum_through_a_view_keeps_its_order():
    update = 'V = T.match_buffer(S[vi], (), "float16")\nV[()] += A[vi, vk]'
    a, mask, total = arguments()
    run(masked_sum(update, None), "llvm", a, mask, total)
    np.testing.assert_array_equal(total, 2048)
