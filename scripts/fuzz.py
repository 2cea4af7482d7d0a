#!/usr/bin/env python3
"""Run the schedule fuzzer for long, and report what it accepted, refused and got wrong.

Each seed is one program and its schedules. A failure is printed as Python that repeats it; run that
with tests/ on PYTHONPATH.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.fuzz import Failure, Outcome, fuzz
from support.fuzz.runner import SCHEDULES

PATIENCE = 120  # Seconds for one seed, not counting any for which the run is suspended.

PROGRAMS_HELP = """classic: loop nests over separate buffers, the only kind for a GPU; memory: also
views, pointers, calls and effects; all (the default): one classic program in five"""
CHANGES = ("Reordered", "Recomputed", "Redirected", "Reassociated")


def switch_off(changes):
    """Make the verifier accept every change of these kinds, in this process."""
    for name in changes or ():
        kind = getattr(import_module(f"tensorir.schedule.verify.{name.lower()}"), name)
        for form in kind, *kind.__subclasses__():
            form.check = lambda self, before, after: None


def serve(connection, run, without):
    switch_off(without)
    gc.freeze()  # Or each collection would visit all that has been imported.
    gc.set_threshold(50_000, 20, 20)
    while True:
        seed, isolated = connection.recv()
        start = time.process_time()
        outcome = run(seed, isolated=isolated)
        outcome.seconds = time.process_time() - start
        connection.send(outcome)


class Worker:
    """A process of its own, so that a crash or a hang in native code costs one seed.

    Such a seed is run again with each kernel in a child process, so that it can be shrunk.
    """

    def __init__(self, run, without):
        self.run, self.without = run, without
        self.start()

    def start(self):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, self.run, self.without))
        self.process.start()
        theirs.close()

    def stop(self):
        self.process.kill()
        self.process.join()

    def give(self, seed, crash=None):
        self.seed, self.crash, self.waited, self.last = seed, crash, 0.0, time.monotonic()
        self.connection.send((seed, crash is not None))

    def outcome(self):
        """None while it is still at work."""
        now = time.monotonic()
        self.waited, self.last = self.waited + min(now - self.last, 1), now
        if self.connection.poll():
            try:
                outcome = self.connection.recv()
                outcome.failure = outcome.failure or self.crash
                return outcome
            except (EOFError, ConnectionError):
                self.process.join()
                cause = f"the process died with status {self.process.exitcode}"
        elif self.waited > PATIENCE:
            cause = f"no answer in {PATIENCE} s"
        else:
            return None
        self.stop()
        self.start()
        if self.crash:
            return Outcome(failure=self.crash)
        report = f"# Seed {self.seed}: {cause}. See its steps with --only {self.seed}."
        self.give(self.seed, Failure(self.seed, cause, report))
        return None


def outcomes(seeds, jobs, run, without):
    workers, busy = [Worker(run, without) for _ in range(jobs)], []
    try:
        for worker, seed in zip(workers, seeds, strict=False):
            worker.give(seed)
            busy.append(worker)
        while busy:
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if outcome := worker.outcome():
                    if (seed := next(seeds, None)) is None:
                        busy.remove(worker)
                    else:
                        worker.give(seed)
                    yield outcome
    finally:
        for worker in workers:
            worker.stop()


def summarize(programs, total, failures):
    accepted, refused = total.accepted, total.refused
    by_count = sorted(failures.items(), key=lambda item: -len(item[1]))
    for _, group in by_count:
        print(min((failure.report for failure in group), key=len), end="\n\n")
    print(f"{'primitive':26}{'accepted':>9}{'refused':>9}")
    for name in sorted({*accepted, *refused}):
        print(f"{name:26}{accepted[name]:9}{refused[name]:9}")
    print(f"{'all':26}{accepted.total():9}{refused.total():9}\n")
    for cause, group in by_count:
        print(f"{len(group):5} {cause} (seeds {', '.join(str(f.seed) for f in group[:4])})")
    print("schedules:", ", ".join(f"{count} {how}" for how, count in sorted(total.checks.items())))
    if total.seconds:
        share = accepted.total() / max(accepted.total() + refused.total(), 1)
        rate = accepted.total() / total.seconds
        print(f"{share:.1%} accepted; {total.seconds:.0f} CPU seconds, {rate:.0f} steps a second")
    print(f"{programs} programs, {sum(map(len, failures.values()))} failed")


def main():
    os.environ["TENSORIR_CACHE"] = "off"  # Each program is built once.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--steps", type=int, default=10_000, help="stop after this many accepted")
    parser.add_argument("--seeds", type=int, help="run this many seeds, whatever --steps says")
    parser.add_argument("--programs", choices=["classic", "memory", "all"], help=PROGRAMS_HELP)
    parser.add_argument("--schedules", type=int, default=SCHEDULES, help="of each memory program")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--max-failures", type=int, default=200, help="stop after this many")
    parser.add_argument("--only", type=int, metavar="SEED", help="run one seed, showing its steps")
    parser.add_argument("--unchecked", action="store_true", help="switch the legality checks off")
    parser.add_argument(
        "--without", action="append", default=[], choices=CHANGES, help="switch one check off"
    )
    parser.add_argument("--every-step", action="store_true", help="compare after each step too")
    parser.add_argument("--target", default="llvm", choices=["llvm", "cuda", "opencl"])
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    if options.target != "llvm" and options.programs not in (None, "classic"):
        parser.error("only classic programs are scheduled for a GPU")

    run = partial(
        fuzz,
        programs=options.programs or ("all" if options.target == "llvm" else "classic"),
        schedules=options.schedules,
        unchecked=options.unchecked,
        target=options.target,
        every_step=options.every_step,
    )
    if options.only is None:
        seeds = itertools.islice(itertools.count(options.seed), options.seeds)
        source = outcomes(seeds, options.jobs, run, options.without)
    else:
        switch_off(options.without)
        source = (run(seed, log=partial(print, flush=True)) for seed in [options.only])
    programs, total, failures = 0, Outcome(), defaultdict(list)
    with suppress(KeyboardInterrupt), closing(source):
        for outcome in source:
            programs += 1
            total.accepted += outcome.accepted
            total.refused += outcome.refused
            total.checks += outcome.checks
            total.seconds += outcome.seconds
            if failure := outcome.failure:
                if failure.cause not in failures:
                    print(f"seed {failure.seed}: {failure.cause}", file=sys.stderr)
                failures[failure.cause].append(failure)
            if programs % 500 == 0:
                print(f"{programs} programs, {total.accepted.total()} steps", file=sys.stderr)
            failed = sum(map(len, failures.values()))
            is_enough = options.seeds is None and total.accepted.total() >= options.steps
            if is_enough or failed >= options.max_failures:
                break
    summarize(programs, total, failures)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
