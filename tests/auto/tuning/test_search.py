"""The search, the cost model and the final, on times that are made up."""

import math
import random

import numpy as np
import pytest
from auto.tuning import kit
from support.random_search import RandomSearch

import tensorir
from tensorir.auto.database import Record
from tensorir.auto.tuning import final_round
from tensorir.auto.tuning.cost_model import CostModel
from tensorir.auto.tuning.history import Trial
from tensorir.auto.tuning.requests import Request, RequestedChoices
from tensorir.auto.tuning.search import Search

pytestmark = kit.TUNING

SIZES = [2**n for n in range(7)]
BEST = {"a": 8, "b": 32, "c": 8, "d": 2, "e": 8, "f": 16}


def landscape(choices):
    """The analytical model believes in 8 throughout, and is right half of the time."""
    costs = {size: 1 + 0.1 * abs(math.log2(size / 8)) for size in SIZES}
    return math.prod(
        1 + 0.2 * abs(math.log2(choices.choose(name, costs) / best)) for name, best in BEST.items()
    )


def branching(choices):
    """Seven ways through, with later choices that depend on earlier ones."""
    if choices.choose("packs", {False: 1.0, True: 50.0}):
        return choices.choose("depth", {1: 1.0, 2: 1.0, 3: 90.0})
    rows = choices.choose("rows", {4: 1.0, 6: 2.0})
    return rows * choices.choose("columns", {rows * 10: 1.0, rows * 11: 2.0})


def record(space, request):
    choices = RequestedChoices(request)
    seconds = space(choices)
    program = " ".join(decision.option for decision in choices.decisions)
    return Record(program, "", tuple(choices.decisions), {}, seconds)


def explore(strategy, space, trials, seed=0):
    search, records, requests = strategy(random.Random(seed)), [], [Request()]
    while requests and len(records) < trials:
        for request in requests:
            records.append(record(space, request))
            search.observe(records[-1])
        requests = search.propose(8, records)
    return search, records


def test_search_beats_random_sampling():
    def best(strategy, seed):
        return min(r.seconds for r in explore(strategy, landscape, 64, seed)[1])

    found, drawn = ([best(strategy, n) for n in range(2)] for strategy in (Search, RandomSearch))
    assert max(found) <= 1.2 < min(drawn)


@pytest.mark.parametrize("strategy", [Search, RandomSearch])
def test_a_small_space_is_gone_through(strategy):
    search, records = explore(strategy, branching, 100)
    assert search.is_exhausted
    assert {r.seconds for r in records} == {1, 2, 3, 160, 176, 360, 396}
    assert len(records) < 16


def test_a_size_that_is_ruled_out_becomes_the_nearest():
    assert record(branching, Request({"rows": "6", "columns": "70"})).program == "False 6 66"


def test_the_model_learns_from_a_program_s_features():
    rng = random.Random(0)

    def sample():
        features = {"traffic": rng.random(), "noise": rng.random()}
        return Record("", "", (), features, 1 + features["traffic"])

    seen, unseen = ([sample() for _ in range(40)] for _ in "ab")
    predicted = CostModel(seen, sees_programs=True).predict(unseen)
    assert np.corrcoef(predicted, [r.seconds for r in unseen])[0, 1] > 0.9
    assert not CostModel(seen, sees_programs=False).is_trained


@pytest.mark.parametrize("seed", [38, 81])
def test_the_model_learns_from_sparse_features_and_uneven_weights(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(40, 30)).round(1) * (rng.random((40, 30)) < rng.random(30))
    times = np.exp(rng.exponential(1, 40))
    seen = [
        Record("", "", (), {str(n): value for n, value in enumerate(row)}, seconds)
        for row, seconds in zip(rows, times, strict=True)
    ]
    assert CostModel(seen, sees_programs=True).is_trained


def test_noise_seldom_unseats_the_model_s_choice():
    rng = np.random.default_rng(0)

    def wins(ratio):
        noise = rng.lognormal(0, 0.1, (200, 2, 25))
        return sum(final_round.pick(times * [[1], [ratio]], has_incumbent=True) for times in noise)

    assert wins(1.04) <= 2
    assert wins(0.8) >= 198


@kit.needs("matplotlib")
def test_a_history_is_plotted():
    from matplotlib.figure import Figure

    trials = [Trial("main", {}, seconds, "", None) for seconds in (0.003, None, 0.001, 0.002)]
    best, _ = tensorir.TuningHistory(trials).plot(Figure().subplots()).lines
    assert list(best.get_ydata()) == [3, 3, 1, 1]


@kit.needs("matplotlib")
def test_the_labels_of_a_plot_are_inside_its_figure():
    from matplotlib import pyplot

    trials = [Trial("main", {}, seconds, "", None) for seconds in (1.234e-5, 1.237e-5, 1.231e-5)]
    ax = tensorir.TuningHistory(trials).plot()
    ax.figure.canvas.draw()
    pyplot.close(ax.figure)
    assert ax.yaxis.label.get_window_extent().x0 >= 0
