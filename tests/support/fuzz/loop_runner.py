"""Checking the automatic schedule of a random program of plain loops."""

import json
import re
import traceback
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import tensorir
from support.checks import assert_round_trips
from support.fuzz.loop_programs import LONGEST, random_loop_program
from support.fuzz.reference import Failed, checking
from support.fuzz.runner import Failure, Outcome
from support.guarded import guarded
from tensorir.auto.choices import Choices
from tensorir.auto.cost.machine import Machine
from tensorir.auto.space import Space

REAL_MACHINE_EVERY = 5  # One seed in so many goes through auto_schedule.
LONGEST_INTERPRETED = 7
TOLERANCES = {"float32": 1e-3, "float64": 1e-10}  # relative, for each element
LARGEST = 1e12  # A float beyond this comes from feedback, which also amplifies rounding errors.


def schedule(func, seed, target="llvm"):
    """Most seeds are scheduled for a machine so small that they are worth tiling and threading."""
    if seed % REAL_MACHINE_EVERY == 0:
        return tensorir.auto_schedule(func, target)
    toy = replace(Machine.of(tensorir.Target(target)), l1=256, l2=1024, l3=4096, launch=0)
    return Space(toy).apply(tensorir.Schedule(func, seed=0), Choices())


def fuzz_loops(seed, *, target="llvm", longest=LONGEST, interpret=False):
    """`accepted` counts each kind of step once. `interpret` also checks the program itself."""
    program, outcome = random_loop_program(seed, longest), Outcome()
    try:
        with warnings.catch_warnings(action="ignore"):
            _check(program, target, interpret, outcome)
    except Failed as failed:
        report = "".join(traceback.format_exception(failed.__cause__, limit=-6))
        outcome.failure = Failure(seed, _cause(failed), report)
    return outcome


def _check(program, target, interpret, outcome):
    with checking("parsing"):
        func = tensorir.parse(program.text)["main"]
    with checking("unscheduled build"):
        reference, old_races = _build(func, "llvm")
    with checking("unscheduled run"):
        runs = [(values, program.arguments(func, values)) for values in program.runs]
        runs = [(*run, _results(reference, run[1], program.seed)) for run in runs]
    if program.has_float_sums:
        tame = [run for run in runs if all(np.all(np.abs(x) < LARGEST) for x in run[-1])]
        outcome.checks["with a run left out, because its floats blow up"] += len(tame) < len(runs)
        runs = tame
    if interpret:
        with checking("interpreter"):
            for run in runs:
                _compare(program, func, partial(tensorir.interpret, func), *run)

    with checking("scheduling"):
        sch = schedule(func, program.seed, target)
    outcome.accepted.update({instruction.name for instruction in sch.trace.insts})
    is_changed = not tensorir.structural_equal(sch.mod["main"], func)
    outcome.checks["transformed"] += is_changed
    with checking("round trip"):
        assert_round_trips(sch.mod, ["classic" if program.seed % 2 else "s_tir"])
    with checking("replay"):
        other = tensorir.Schedule(func)
        saved = json.loads(json.dumps(sch.trace.as_json()))
        tensorir.Trace.from_json(saved).apply_to_schedule(other)
        tensorir.assert_structural_equal(other.mod, sch.mod)
    if not is_changed and target == "llvm":
        return

    with checking("build"):
        kernel, races = _build(sch.mod, target)
        assert len(races) <= len(old_races), races[-1]
    with checking("result"):
        for run in runs:
            _compare(program, func, kernel.emulate if target == "cuda" else kernel, *run)
    how = "with a tolerance" if program.has_float_sums else "bit for bit"
    outcome.checks[f"compared {how}"] += 1


def _build(program, target):
    """The kernel, and the warnings about loops that might have races."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        kernel = tensorir.build(program, target)
    return kernel, [str(w.message) for w in caught if "runs serially" in str(w.message)]


def _results(call, arguments, seed):
    """The arrays after a call on copies of them that lie next to inaccessible pages."""
    *arrays, steps = arguments
    copies = [guarded(array, "start" if seed // 2 % 2 else "end") for array in arrays]
    call(*copies, steps)
    return [array.copy() for array in copies]


def _compare(program, func, call, values, arguments, expected):
    actual = _results(call, arguments, program.seed)
    for buffer, ours, theirs in zip(func.buffers, actual, expected, strict=True):
        if not (program.has_float_sums and buffer.dtype.is_float):
            bits = f"uint{buffer.dtype.bits}"
            differs = (ours.view(bits) != theirs.view(bits)) & ~(np.isnan(ours) & np.isnan(theirs))
        else:
            tolerance = TOLERANCES[str(buffer.dtype)]
            differs = ~np.isclose(ours, theirs, rtol=tolerance, atol=tolerance * 1e-3)
        if differs.any():
            at = tuple(map(int, np.argwhere(differs)[0]))
            raise AssertionError(
                f"with {values}, {buffer.name}{list(at)} is {ours[at]} instead of {theirs[at]}; "
                f"{differs.sum()} of {differs.size} elements differ"
            )


def _cause(failed):
    """A line that is the same for failures that are likely to be one bug."""
    error = failed.__cause__
    if isinstance(error, tensorir.TensorIRError):
        detail = re.sub(r'"[^"]*"|\w+\[.*?\]+|\w*\d\w*', "_", error.cause.split("\n")[0])[:80]
    else:
        last = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"{Path(last.filename).name}:{last.lineno}"
    return f"{failed.check}: {type(error).__name__}, {detail}"
