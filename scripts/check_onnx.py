"""Run the ONNX standard's operator cases through tensorir.graph.onnx_backend, and count results.

A case is right, refused (with a ModelError), wrong, or crashed (with any other exception, or by
ending its process). The exit status is 1 if any is wrong or crashed.
"""

import argparse
import collections
import functools
import multiprocessing
import re
import sys
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from tqdm import tqdm

from tensorir.errors import ModelError
from tensorir.graph import onnx_backend
from tensorir.graph.ir import evaluation, sizes

VERDICTS = "right", "refused", "wrong", "crashed"


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def evaluator(graph):
    """In place of a compiled model, a function that evaluates the graph with numpy."""

    def run(*arrays):
        given = dict(zip(graph.inputs, arrays, strict=True))
        symbols = {
            sizes.as_symbol(size): actual
            for value, array in given.items()
            for size, actual in zip(value.shape, array.shape, strict=True)
            if not isinstance(size, int)
        }
        for condition in graph.conditions:
            low, high = (sizes.evaluate(size, symbols) for size in condition[:2])
            assert low == high if condition.is_equality else low <= high, str(condition)
        return evaluation.evaluate(graph.results, given, symbols)

    return run


def compare(actual, expected, rtol, atol):
    """As the standard's runner does, which allows bfloat16 two units in the last place."""
    if expected is None:
        assert actual is None, "an empty optional was expected"
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{len(actual)} elements, not {len(expected)}"
        for pair in zip(actual, expected, strict=True):
            compare(*pair, rtol, atol)
    else:
        if isinstance(expected, onnx.TensorProto):
            expected = onnx.numpy_helper.to_array(expected)
        expected = np.asarray(expected)
        types = [f"{x.dtype}{list(x.shape)}" for x in (actual, expected)]
        assert types[0] == types[1], " is not ".join(types)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, expected)
        else:
            rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
            wide = (x.astype(np.float64) for x in (actual, expected))
            np.testing.assert_allclose(*wide, rtol=rtol, atol=atol)


def check(name, evaluate):
    """The verdict on a case, and its reason."""
    case = cases()[name]
    try:
        if evaluate:
            model = onnx_backend.BackendRep(case.model, evaluator)
        else:
            model = onnx_backend.prepare(case.model)
        results = [(model.run(inputs), expected) for inputs, expected in case.data_sets]
    except ModelError as error:
        return "refused", error.cause
    except Exception:
        return "crashed", traceback.format_exc(limit=-4)
    try:
        for actual, expected in results:
            compare(actual, expected, case.rtol, case.atol)
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def verdicts(names, evaluate, processes):
    """If a process dies, the first unfinished case is run alone to see whether it is the cause."""
    pending, is_alone = collections.deque(names), False
    while pending:
        batch = [pending[0]] if is_alone else list(pending)
        pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
        try:
            for verdict in pool.map(functools.partial(check, evaluate=evaluate), batch):
                yield pending.popleft(), *verdict
            is_alone = False
        except BrokenProcessPool:
            if is_alone:
                yield pending.popleft(), "crashed", "its process died"
            is_alone = not is_alone
        finally:
            pool.shutdown(cancel_futures=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("-j", "--processes", type=int, default=1)
    parser.add_argument("--evaluate", action="store_true", help="use numpy, and do not compile")
    parser.add_argument("--refusals", action="store_true", help="say why cases are refused")
    args = parser.parse_args()
    names = [name for name in cases() if re.search(args.pattern, name)]
    if not names:
        parser.error(f"no case matches {args.pattern!r}")
    counts = collections.Counter()
    found = verdicts(names, args.evaluate, args.processes)
    for name, verdict, reason in tqdm(found, total=len(names), disable=None, leave=False):
        counts[verdict] += 1
        if verdict in ("wrong", "crashed") or (verdict == "refused" and args.refusals):
            tqdm.write(f"{name}: {verdict}: {reason.strip()}")
            sys.stdout.flush()
    print(", ".join(f"{counts[x]} {x}" for x in VERDICTS), f"of {len(names)} cases")
    return int(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
