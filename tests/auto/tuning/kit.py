"""Small programs and spaces to tune, and ways to watch a search."""

import importlib.util
import os
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest

import tensorir

DOUBLE = """
@T.prim_func
def main(A: T.Buffer((64, 64), "float32"), B: T.Buffer((64, 64), "float32")):
    for i, j in T.grid(64, 64):
        with T.block("B"):
            vi, vj = T.axis.remap("SS", [i, j])
            B[vi, vj] = A[vi, vj] * 2.0
"""


def needs(*packages):
    """A mark that skips where a package is missing, except in CI, where the test then fails."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    reason = f'needs {", ".join(missing)}: pip install ".[test]"'
    return pytest.mark.skipif(bool(missing) and not os.environ.get("CI"), reason=reason)


TUNING = needs("cloudpickle", "lightgbm", "tqdm")


def strips(*widths):
    """A space with one program for each width."""

    def space(sch):
        loop = sch.get_loops(sch.get_child_blocks("root")[0])[-1]
        sch.split(loop, [None, sch.sample_categorical(widths, [1] * len(widths))])

    return space


def tune(program, **options):
    history = tensorir.TuningHistory()
    mod = tensorir.parse(program) if isinstance(program, str) else program
    sch = tensorir.tune(mod, history=history, **{"progress": False, "seed": 0, **options})
    return sch, history


def assert_doubles(sch):
    a, b = np.random.default_rng(0).random((2, 64, 64), np.float32)
    tensorir.build(sch.mod)(a, b)
    np.testing.assert_array_equal(b, a * 2)


def query(path, sql):
    with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
        return connection.execute(sql).fetchall()


def watch(monkeypatch, kind, before=lambda process, method: None):
    """A list that fills with (method, start, end) of each job that a kind of process is given."""
    jobs, ask = [], kind.ask

    def watched(self, method, args, timeout):
        before(self, method)
        start = time.monotonic()
        reply = ask(self, method, args, timeout)
        jobs.append((method, start, time.monotonic()))
        return reply

    monkeypatch.setattr(kind, "ask", watched)
    return jobs


def assert_timed_alone(jobs):
    timings = [job for job in jobs if job[0] in ("measure", "time_interleaved")]
    assert timings
    for timing in timings:
        assert [job for job in jobs if job[1] < timing[2] and timing[1] < job[2]] == [timing]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
