"""`auto_schedule` on loops without blocks. scripts/fuzz_loops.py runs the fuzzer long."""

import loop_nests
import numpy as np
import pytest
from schedule.plain_loops import AWKWARD, assert_alike, program
from support import results
from support.fuzz.loop_runner import fuzz_loops, schedule

import tensorir
from tensorir.analysis.polyhedra import notation

TOY_MACHINE = 1  # a seed that `schedule` plans for tiny caches
SLOW_SEEDS = [n for n in range(6, 38) if n not in (7, 24)]  # Those two take seconds each.

# What the "Nests" section of `explain` must say.
REMARKS = {
    "jacobi_2d": ["skewed", "tiled", "wavefront", "vectorized j"],
    "gauss_seidel": ["wavefront", "carries a recurrence"],
    "symmetric_rank_k": ["tiled", "register tiles"],
    "mvt": ["fused X, Y", "partial sums"],
    "shortest_paths": ["k stays serial", "vectorized j"],
    "scaled_gemm": ["rectangular"],
    "mandelbrot": ["threads share row"],
}


def checked_remarks(name):
    """Schedule an example and compare it with its plain build. Returns what was done to its nests."""
    func = loop_nests.load(name, small=True)
    kernel = tensorir.build(schedule(func, TOY_MACHINE).mod)
    arguments = loop_nests.arguments(name, func)
    runs = (results(run, arguments) for run in (kernel, tensorir.build(func)))
    for got, wanted in zip(*runs, strict=True):
        # Sums may be reordered. No tolerance applies to integers.
        precision = {"float32": 1e-5, "float64": 1e-12}.get(np.asarray(wanted).dtype.name, 0)
        np.testing.assert_allclose(got, wanted, 0, precision * np.abs(wanted).max())
    return kernel.explain().partition("Nests:")[2].partition(":\n")[0] if name in REMARKS else ""


@pytest.mark.parametrize("name", REMARKS)
def test_an_example_is_scheduled_as_expected(name):
    said = checked_remarks(name)
    assert [words for words in REMARKS[name] if words not in said] == [], said


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in loop_nests.NAMES if name not in REMARKS])
def test_an_example_keeps_its_result(name):
    checked_remarks(name)


@pytest.mark.parametrize("quota", [1, 5_000])
def test_a_nest_that_exceeds_the_quota_stays_right(quota, monkeypatch):
    monkeypatch.setattr(notation, "QUOTA", quota)
    assert "keeps its place, as isl needs more than its quota" in checked_remarks("jacobi_2d")


@pytest.mark.parametrize(
    "title",
    [
        "a let that wraps, as a bound",
        "a swap",
        "a scalar that is live after the loop",
        "an argmin",
        "an int64 triangle",
        "an alias",
        "return",
        "odd names",
    ],
)
def test_an_awkward_program_keeps_its_result(title):
    original = program(AWKWARD[title])
    assert_alike(original, schedule(original["main"], TOY_MACHINE).mod, sizes=(0, 1, 2, 19))


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_SEEDS)]
)
def test_a_random_nest_keeps_its_result(seed):
    if failure := fuzz_loops(seed).failure:
        pytest.fail(f"{failure.cause}\n{failure.report}", pytrace=False)
