"""How well the cost model ranks, and whether the search beats random sampling.

    python scripts/evaluate_search.py [--trials 64] [--seeds 1] [workload ...]

Each workload is tuned twice with equal trials: by the search, and by drawing every decision
uniformly. Both start from the analytical model's choice and end with the same final. The three
kernels are then timed in turns.

Rank correlations are Spearman's, always on candidates that the cost model has not seen:

    random    the random run's candidates, each predicted by a model trained on the other 4/5
    analytic  the same candidates, by the analytical model alone
    search    the search's candidates, as predicted before each was measured. These were chosen for
              being promising, so they are closer together, and harder to rank.
"""

import argparse
import math
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from scipy.stats import spearmanr

import tensorir
from tensorir.auto.auto_schedule import make_space
from tensorir.auto.database import Database
from tensorir.auto.tuning.cost_model import CostModel
from tensorir.auto.tuning.search import Search
from tensorir.auto.tuning.tune import Tuner

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.random_search import RandomSearch
from workloads import WORKLOADS

DEFAULT_WORKLOADS = ["batch_matmul", "conv2d_3x3_relu"]
FOLDS = 5
COLUMNS = {
    "trials": "trials",
    "wall": "search, s",
    "random": "rho random",
    "analytic": "rho analytic",
    "search": "rho search",
    "searched": "search / model",
    "drawn": "random / model",
    "gain": "search / random",
}
RATIOS = ("searched", "drawn", "gain")


def explore(mod, strategy, trials, seed):
    """The schedule, its history, its records, and the seconds that it all took."""
    space = make_space(tensorir.Target(), (), None, None)
    tuner = Tuner(space, trials, random.Random(seed), strategy=strategy)
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "records.db"), time.perf_counter()
        sch = tuner.tune(tensorir.Schedule(mod), path)
        seconds = time.perf_counter() - start
        with Database(path, create=False) as database:
            return sch, tuner.history, database.records(1), seconds


def correlation(pairs):
    """NaN where there is too little to rank."""
    columns = list(zip(*pairs, strict=True))
    if len(pairs) < FOLDS or any(len(set(column)) < 2 for column in columns):
        return math.nan
    return spearmanr(*columns).statistic


def cross_validated(records):
    pairs = []
    for fold in range(FOLDS):
        seen = [record for n, record in enumerate(records) if n % FOLDS != fold]
        model, unseen = CostModel(seen, sees_programs=True), records[fold::FOLDS]
        predicted = (model.best * math.exp(loss) for loss in model.predict(unseen))
        pairs += zip(predicted, (record.seconds for record in unseen), strict=True)
    return correlation(pairs)


def time_in_turns(workload, schedules, turns=15):
    kernels, arrays = [tensorir.build(sch.mod) for sch in schedules], workload.arguments()
    for kernel in kernels:
        kernel(*(fresh := workload.arguments()))
        workload.check(*fresh)
    rounds = [
        [kernel.benchmark(*arrays, repeat=2, min_seconds=0.02).min for kernel in kernels]
        for _ in range(turns)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def evaluate(workload, trials, seed):
    mod = workload.load()
    searched, history, _, wall = explore(mod, Search, trials, seed)
    drawn, _, records, _ = explore(mod, RandomSearch, trials, seed)
    model, found, lucky = time_in_turns(workload, [tensorir.auto_schedule(mod), searched, drawn])
    timed = [record for record in records if record.seconds]
    analytic = CostModel([], sees_programs=False).predict(timed)
    foreseen = [(t.predicted, t.seconds) for t in history.trials if t.predicted and t.seconds]
    return {
        "trials": len(history.trials),
        "wall": wall,
        "random": cross_validated(timed),
        "analytic": correlation([(a, r.seconds) for a, r in zip(analytic, timed, strict=True)]),
        "search": correlation(foreseen),
        "searched": model / found,
        "drawn": model / lucky,
        "gain": lucky / found,
    }


def mean(rows):
    """Geometric for the ratios of speeds."""
    means = {}
    for key in COLUMNS:
        values = [row[key] for row in rows if not math.isnan(row[key])] or [math.nan]
        means[key] = (statistics.geometric_mean if key in RATIOS else statistics.fmean)(values)
    return means


def show(name, row):
    cells = (f"{row[key]:.0f}" if key in ("trials", "wall") else f"{row[key]:.2f}" for key in row)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    os.environ["TENSORIR_CACHE"] = "off"  # Each program is built once.
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--seeds", type=int, default=1, help="runs to average for each workload")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in WORKLOADS]:
        parser.error(f"no workload {unknown[0]}; there are {', '.join(WORKLOADS)}")
    if min(options.trials, options.seeds) < 1:
        parser.error("--trials and --seeds must be positive")

    print(f"| workload | {' | '.join(COLUMNS.values())} |\n|{' --- |' * (len(COLUMNS) + 1)}")
    rows = []
    for name in options.workloads:
        seeds = range(options.seeds)
        rows.append(mean([evaluate(WORKLOADS[name], options.trials, seed) for seed in seeds]))
        show(name, rows[-1])
    show("mean", mean(rows))
    print("\nThe last three columns are ratios of speeds.")


if __name__ == "__main__":
    main()
