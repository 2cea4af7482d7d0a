"""Time one contender and check its result: `python worker.py FOLDER CONTENDER`.

The folder holds the job, the arrays and the translations. Only the tensorir contenders import
tensorir, so Numba may be in an environment of its own. The result is a line of JSON.
"""

import ctypes
import json
import runpy
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

TOLERANCES = {"float64": 1e-9, "float32": 1e-4}  # on the normwise relative error
MIN_RUNS, MAX_RUNS = 2, 20


def tensorir_call(folder, arguments, is_scheduled):
    """A call of the built program, and the seconds that scheduling and building took."""
    import tensorir

    mod = tensorir.load(folder / "program.py")
    auto_schedule, build = (
        tensorir.auto_schedule,
        tensorir.build,
    )  # Imported before the clock starts.
    start = time.perf_counter()
    kernel = build(auto_schedule(mod).mod if is_scheduled else mod)
    return partial(kernel, *arguments), time.perf_counter() - start


def peer_call(folder, contender, job, arguments):
    scratch = [np.ones(shape, dtype) for shape, dtype in job["temporaries"]]
    values = [*job["sizes"], *arguments, *scratch]
    if contender == "numba":
        call = partial(runpy.run_path(str(folder / "with_numba.py"))["kernel"], *values)
        call()  # It compiles.
        return call
    kernel = ctypes.CDLL(str(folder / f"{contender}.so")).kernel
    kernel.restype = None
    return partial(kernel, *map(_for_c, values))


def _for_c(value):
    if isinstance(value, np.ndarray):
        return value.ctypes.data_as(ctypes.c_void_p)  # It keeps the array alive.
    return value if isinstance(value, int) else np.ctypeslib.as_ctypes_type(value.dtype)(value)


def best_time(call, reset, budget):
    times, deadline = [], time.perf_counter() + budget
    while len(times) < MIN_RUNS or (len(times) < MAX_RUNS and time.perf_counter() < deadline):
        reset()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def compare(pairs):
    """Whether each array is "identical" to its expected value, "close" to it, or "wrong"."""
    verdict = "identical"
    for actual, expected in pairs:
        if np.array_equal(actual.view("uint8"), expected.view("uint8")):
            continue
        if actual.dtype.kind != "f":
            return "wrong"
        expected = expected.astype("float64", copy=False)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCES[actual.dtype.name]:
            return "wrong"
        verdict = "close"
    return verdict


def main(folder, contender):
    job = json.loads((folder / "job.json").read_text())
    initial = [np.load(folder / f"in_{k}.npy", mmap_mode="r") for k in range(job["count"])]
    arguments = [np.array(value) if value.ndim else value[()] for value in initial]

    def reset():
        for k in job["written"]:
            np.copyto(arguments[k], initial[k])

    result = {}
    if contender in ("tensorir", "unscheduled"):
        call, result["build"] = tensorir_call(folder, arguments, contender == "tensorir")
    else:
        call = peer_call(folder, contender, job, arguments)
    result["seconds"] = best_time(call, reset, job["budget"])
    result["check"] = compare(
        (arguments[k], np.load(folder / f"out_{k}.npy", mmap_mode="r")) for k in job["written"]
    )
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
