"""A user's sampling steps as choices."""

import random

import pytest
from auto.tuning.kit import DOUBLE

import tensorir
from tensorir.auto.auto_schedule import make_space
from tensorir.auto.database import Record
from tensorir.auto.decisions import apply_space
from tensorir.auto.memo import Memo
from tensorir.auto.tuning.requests import Request, RequestedChoices
from tensorir.auto.tuning.search import Search

CHAIN = """
@T.prim_func
def main(A: T.Buffer((12, 8), "float32"), C: T.Buffer((12, 8), "float32")):
    B = T.alloc_buffer((12, 8), "float32")
    for i, j in T.grid(12, 8):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj] * 2.0
    for i, j in T.grid(12, 8):
        with T.block("C"):
            vi, vj = T.axis.remap("SS", [i, j])
            C[vi, vj] = B[vi, vj] + 1.0
"""

STEPS = {
    "categorical": lambda sch: sch.sample_categorical([1, 2, 3], [0.5, 0, 0.5]),
    "perfect": lambda sch: sch.sample_perfect_tile(sch.get_loops("C")[0], 3, 4),
    "partitioned": lambda sch: sch.sample_partitioned_tile(sch.get_loops("C")[0], 3, 1, 2),
    "location": lambda sch: sch.sample_compute_location("B"),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_search_reaches_what_sampling_does(step):
    mod = tensorir.parse(CHAIN)
    space = make_space(tensorir.Target(), (), None, step)
    search, requests, reached, drawn = Search(random.Random(0)), [Request()], set(), set()
    while requests:
        choices = RequestedChoices(requests[0])
        reached.add(str(apply_space(space, tensorir.Schedule(mod), choices).trace))
        search.observe(Record("", "", tuple(choices.decisions)))
        requests = search.propose(1, [])
    for seed in range(150 if len(reached) > 4 else 30):
        step(sch := tensorir.Schedule(mod, seed))
        drawn.add(str(sch.trace))
    assert reached == drawn


def test_remembered_steps_give_the_same_schedules():
    def steps(sch):
        i, _ = sch.get_loops("C")
        outer, _ = sch.split(i, [None, sch.sample_categorical([2, 3], [1, 1])])
        with pytest.raises(tensorir.ScheduleError, match="no longer exists"):
            sch.unroll(i)
        sch.compute_at("B", outer)
        width = int(sch.sample_categorical([2, 4], [1, 1]))
        sch.transform_layout("C", ("read", 0), lambda a, b: (b // width, a, b % width))

    space = make_space(tensorir.Target(), (), None, steps)
    start, memo, sizes = tensorir.Schedule(tensorir.parse(CHAIN)), Memo(), []
    for first, second in "00", "01", "10", "01":
        request = Request({"categorical#1": first, "categorical#2": second})
        fresh, cached = (
            apply_space(space, start, RequestedChoices(request), m) for m in (None, memo)
        )
        assert (str(cached.trace), cached.mod.script()) == (str(fresh.trace), fresh.mod.script())
        sizes.append(len(memo))
    assert sizes == [7, 9, 15, 15]


def test_auto_schedule_takes_the_likeliest_or_the_given_decision():
    def space(sch):
        assert int(sch.copy().sample_categorical([2, 4, 8], [0.3, 0.4, 0.3])) == 4
        assert int(sch.sample_categorical([2, 4, 8], [0.3, 0.7, 0], decision=2)) == 8
        i, j = sch.get_loops("B")
        assert [*map(int, sch.sample_perfect_tile(i, 2, decision=[2, 32]))] == [2, 32]
        sch.split(j, sch.sample_perfect_tile(j, 4))

    first, *others = (tensorir.auto_schedule(tensorir.parse(DOUBLE), space=space) for _ in "abcd")
    assert type(first) is tensorir.Schedule
    assert {str(sch.trace) for sch in others} == {str(first.trace)}
