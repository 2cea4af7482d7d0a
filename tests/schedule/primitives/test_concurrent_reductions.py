"""`parallel_reduction` and `vectorize_reduction`."""

import pytest
from schedule.checks import blocks, refused
from schedule.plain_loops import program, raised

from tensorir import Schedule

each_primitive = pytest.mark.parametrize("primitive", ["parallel_reduction", "vectorize_reduction"])


@each_primitive
@pytest.mark.parametrize(
    "update",
    [
        "S[0] += X[i]",
        "S[0] = T.max(S[0], X[i] - S[1])",
        "if X[i] > 0:\n        F[0] -= G[i]",
        "for j in range(i):\n        X[j] += A[i, j]",
    ],
    ids=["sum", "maximum", "conditional", "array"],
)
def test_a_reduction_gets_partial_results(primitive, update):
    with raised(f"for i in range(n):\n    {update}", sizes=(0, 1, 19)) as sch:
        loop = sch.get_loops(blocks(sch)[0])[0]
        getattr(sch, primitive)(loop)
        assert sch.get(loop).kind != "serial"


@each_primitive
@pytest.mark.parametrize(
    "update",
    [
        "S[0] = S[0] * 2 + X[i]",
        "S[0] += X[i]\n    X[i] = S[0] + S[1]\n    S[1] = X[i]",
        "S[X[i] % 4] += 1",
    ],
    ids=["recurrence", "prefix sum", "histogram"],
)
def test_other_dependences_are_refused(primitive, update):
    sch = Schedule(program(f"for i in range(n):\n    {update}"))
    (loop,) = sch.get_loops(sch.raise_loops()[0])
    with refused(sch, "S"):
        getattr(sch, primitive)(loop)


@each_primitive
def test_an_init_must_be_outside_the_loop(primitive):
    with raised(
        "for i in range(n):\n    X[i] = 1\n    for k in range(4):\n        X[i] += S[k]"
    ) as sch:
        _, k = sch.get_loops("X")
        with refused(sch, "X["):
            getattr(sch, primitive)(k)
        sch.decompose_reduction("X", k)
        getattr(sch, primitive)(k)


def test_threads_and_lanes_together():
    with raised("for i in range(n):\n    S[0] += X[i]", sizes=(0, 1, 8, 101)) as sch:
        outer, inner = sch.split(sch.get_loops("S")[0], [None, 8])
        with refused(sch, "S[0]"):
            sch.parallel(outer)
        sch.parallel_reduction(outer)
        sch.vectorize_reduction(inner)
