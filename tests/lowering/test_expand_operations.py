"""Fixed-point products, on every target."""

from functools import partial

import numpy as np
import pytest
from schedule.programs import block, kernel
from support import assert_round_trips
from support.gpu import each_dialect, runner

import tensorir

COUNT = 64
PLAIN = "T.q_multiply_shift(X[vi], Y[vi], 31, S[vi])"
PER_AXIS = (
    "T.q_multiply_shift_per_axis(X[vi], Y[vi], T.max(S[vi], 0), T.max(-S[vi], 0), 31, True, True)"
)


def requantize(call):
    layouts = dict.fromkeys("XYSZ", f"{COUNT}: int32")
    return kernel(block("Z", f"Z[vi] = {call}", i=COUNT), **layouts)


def assert_rounds_to_nearest(run):
    rng = np.random.default_rng(0)
    ranges = (-(2**24), 2**24), (2**30, 2**31), (-9, 4)
    x, y, s = (rng.integers(*limits, COUNT, "int32") for limits in ranges)
    x[:2], y[:2], s[:2] = (3, -3), 2**30, 0  # ties
    run(x, y, s, z := np.zeros(COUNT, "int32"))
    exact = [
        (int(a) * int(b) * 2 ** (9 + int(c)) + 2**39) >> 40 for a, b, c in zip(x, y, s, strict=True)
    ]
    assert z.tolist() == exact and exact[:2] == [2, -1]


@pytest.mark.parametrize("call", [PLAIN, PER_AXIS])
def test_on_a_cpu(call):
    func = requantize(call)
    assert_round_trips(func)
    assert_rounds_to_nearest(partial(tensorir.interpret, func))
    vectorized = tensorir.build(tensorir.auto_schedule(func).mod)
    assert "x i64>" in vectorized.get_source()
    assert_rounds_to_nearest(vectorized)


@each_dialect
def test_on_a_gpu(target):
    assert_rounds_to_nearest(runner(tensorir.auto_schedule(requantize(PLAIN), target), target))


@pytest.mark.parametrize(
    "call", ["T.q_multiply_shift(X[vi], 1, 31)", "T.q_multiply_shift(0.5, 1, 31, 0)"]
)
def test_wrong_arguments(call):
    with pytest.raises(tensorir.BuildError, match="takes 4 integers"):
        tensorir.build(requantize(call))
    with pytest.raises(tensorir.KernelError, match="takes 4 integers"):
        tensorir.interpret(requantize(call), *np.zeros((4, COUNT), "int32"))
