#!/usr/bin/env python3
"""Time the auto-scheduled CSR products of examples/sparse.py against SciPy and PyTorch.

Bounds checks are on, and every size is symbolic. The columns of a row are random. Each contender
runs in a process of its own, in turns, with the same number of threads; SciPy uses one. A time is
the best of all its runs. Every result is compared with SciPy's in float64.
"""

import argparse
import math
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import sparse

import tensorir
from tensorir.runtime.cpu.thread_pool import num_threads

# The rows, and the mean number of entries in one.
SHAPES = (20_000, 50), (100_000, 32), (1_000_000, 5)
WIDTHS = None, 24, 64  # of the dense operand; None for a vector
CASES = [
    (rows, mean, lengths, width)
    for width in WIDTHS
    for rows, mean in SHAPES[: 2 if width else None]
    for lengths in ("even", "power law")
]


def operands(rows, mean, lengths, width):
    rng = np.random.default_rng(0)
    counts = np.full(rows, mean)
    if lengths == "power law":  # The long rows come first, as in a graph sorted by degree.
        weights = np.sort(rng.pareto(1.5, rows) + 1)[::-1]
        counts = np.minimum(np.rint(weights * mean / weights.mean()), rows // 2).astype(int)
    starts = np.concatenate([[0], counts.cumsum()]).astype("int32")
    columns = rng.integers(0, rows, starts[-1], "int32")
    matrix = scipy.sparse.csr_array((rng.random(len(columns), "float32"), columns, starts))
    matrix.resize(rows, rows)
    matrix.sum_duplicates()
    return matrix, rng.random((rows, width) if width else rows, "float32")


def with_scipy(matrix, x):
    return lambda: matrix @ x


def with_torch(matrix, x):
    import torch

    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(num_threads())
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    a, b = torch.sparse_csr_tensor(*arrays, matrix.shape), torch.from_numpy(x)
    return lambda: a @ b


def with_tensorir(matrix, x):
    kernel = tensorir.build(tensorir.auto_schedule(sparse.spmm if x.ndim > 1 else sparse.spmv).mod)

    def run():
        kernel(matrix.indptr, matrix.indices, matrix.data, x, y := np.empty_like(x))
        return y

    return run


CONTENDERS = {"SciPy": with_scipy, "PyTorch": with_torch, "tensorir": with_tensorir}


def measure(contender, budget):
    """The seconds for each case. All three allocate their result."""
    times = []
    for case in CASES:
        matrix, x = operands(*case)
        run, best = CONTENDERS[contender](matrix, x), math.inf
        np.testing.assert_allclose(run(), matrix.astype("float64") @ x, rtol=1e-4)
        stop = time.perf_counter() + budget
        while (start := time.perf_counter()) < stop:
            run()
            best = min(best, time.perf_counter() - start)
        times.append(best)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds for a case in a round")
    options = parser.parse_args()
    best = dict.fromkeys(CONTENDERS, math.inf)
    for contender in [*CONTENDERS] * options.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            times = pool.submit(measure, contender, options.budget).result()
        best[contender] = np.minimum(best[contender], times)
    print(f"Milliseconds on {num_threads()} threads.\n")
    print(f"| product | rows | entries in a row | {' | '.join(CONTENDERS)} | over the faster |")
    print(f"| --- | ---: | --- |{' ---: |' * 4}")
    for (rows, mean, lengths, width), *times in zip(CASES, *best.values(), strict=True):
        cells = [f"SpMM, {width} columns" if width else "SpMV", f"{rows:,}", f"{mean}, {lengths}"]
        cells += *(f"{x * 1e3:.2f}" for x in times), f"{min(times[:-1]) / times[-1]:.2f}x"
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
