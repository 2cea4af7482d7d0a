"""Preparing a program for the contenders, and running each in a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import loop_nests
import numpy as np

import tensorir
from tensorir import ir
from tensorir.ir.traverse import substmts

from .to_c import to_c
from .to_numba import to_numba
from .translate import symbolic_sizes, temporaries

PEERS = ("unscheduled", "gcc", "polly", "numba")

_FLAGS = (
    "-O3 -march=native -fassociative-math -fno-signed-zeros -fno-trapping-math -fno-math-errno "
    "-shared -fPIC"
)
# OpenMP affects only the loops that the program itself marks as parallel.
_COMPILERS = {
    "gcc": f"gcc {_FLAGS} -fopenmp",
    "polly": f"clang-19 {_FLAGS} -mllvm -polly -mllvm -polly-parallel "
    "-mllvm -polly-vectorizer=stripmine -l:libgomp.so.1",
}
_THREAD_COUNTS = ("TENSORIR_NUM_THREADS", "OMP_NUM_THREADS", "NUMBA_NUM_THREADS")


@dataclass(frozen=True)
class Settings:
    threads: int
    budget: float  # seconds for the timed runs of one contender
    timeout: float  # seconds for one process
    numba_python: str


class _Failed(Exception):
    """The arguments are a word for the table, and the details."""


def prepare(name, folder, settings):
    """Write the program, its translations, its inputs and the unscheduled build's outputs."""
    func = loop_nests.load(name)
    values = loop_nests.run_time_values(name, func)
    sizes = {size: values[size.name] for size in symbolic_sizes(func)}
    stored = {stmt.buffer for stmt in substmts(func.body) if isinstance(stmt, ir.Store)}
    job = {
        "count": len(func.params),
        "written": [k for k, param in enumerate(func.params) if param in stored],
        "sizes": list(sizes.values()),
        "temporaries": [
            ([int(size) for size in buffer.shape], str(buffer.dtype))
            for buffer in temporaries(func.specialize(sizes))
        ],
        "budget": settings.budget,
    }
    (folder / "job.json").write_text(json.dumps(job))
    (folder / "program.py").write_text(func.script())
    (folder / "program.c").write_text(to_c(func))
    (folder / "with_numba.py").write_text(to_numba(func))

    arguments = loop_nests.arguments(name, func)
    for k, (param, value) in enumerate(zip(func.params, arguments, strict=True)):
        np.save(folder / f"in_{k}.npy", np.asarray(value, str(param.dtype)))
    tensorir.build(func)(*arguments)
    for k in job["written"]:
        if not np.isfinite(arguments[k]).all():
            raise ValueError(f"{name} leaves a value that is not finite in {func.params[k].name}")
        np.save(folder / f"out_{k}.npy", arguments[k])


def measure(contender, folder, settings):
    """The worker's result, or else a `failure` and its `details`."""
    python = settings.numba_python if contender == "numba" else sys.executable
    try:
        if compiler := _COMPILERS.get(contender):
            files = [folder / "program.c", "-lm", "-o", folder / f"{contender}.so"]
            _run([*compiler.split(), *files], settings, "compiler ")
        output = _run([python, Path(__file__).with_name("worker.py"), folder, contender], settings)
    except _Failed as failed:
        return {"failure": failed.args[0], "details": failed.args[1]}
    return json.loads(output.splitlines()[-1])


def _run(command, settings, who=""):
    environment = {
        **os.environ,
        **dict.fromkeys(_THREAD_COUNTS, str(settings.threads)),
        "OPENBLAS_NUM_THREADS": "1",
        "TENSORIR_CACHE": "off",
    }
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=settings.timeout
        )
    except FileNotFoundError:
        raise _Failed("missing", f"there is no {command[0]}") from None
    except subprocess.TimeoutExpired:
        raise _Failed(f"{who}timed out", f"no answer in {settings.timeout:g} s") from None
    if done.returncode:
        is_missing = "No module named 'numba'" in done.stderr
        details = f"status {done.returncode}\n{done.stderr[-3000:]}"
        raise _Failed("missing" if is_missing else f"{who}crashed", details)
    return done.stdout
