#!/usr/bin/env python3
"""Auto-schedule random programs of plain loops, and compare each with its unscheduled build.

A seed gives one program. Its schedule must also print and parse back, replay from JSON, and build
without a warning about races. A crash or a hang costs only its own seed.
"""

import argparse
import os
import sys
import warnings
from collections import defaultdict
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from fuzz import outcomes
from support.fuzz import Outcome
from support.fuzz.loop_programs import LONGEST, random_loop_program
from support.fuzz.loop_runner import LONGEST_INTERPRETED, fuzz_loops, schedule

import tensorir


def run(seed, *, isolated, **options):
    """A worker asks again, with `isolated`, for a seed that crashed. It reports the crash."""
    return Outcome() if isolated else fuzz_loops(seed, **options)


def show(seed, options):
    """Print a seed's script, its schedule and its verdict, as each becomes known."""
    program = random_loop_program(seed, options.longest)
    print(program.text, *(f"# Run with {values}" for values in program.runs), sep="\n", flush=True)
    with warnings.catch_warnings(action="ignore"):
        sch = schedule(tensorir.parse(program.text)["main"], seed, options.target)
    print("", sch.trace, "", sch.mod["main"], "", sep="\n", flush=True)
    failure = fuzz_loops(seed, **checks(options)).failure
    print(f"{failure.cause}\n{failure.report}" if failure else "# It passes.")
    return bool(failure)


def checks(options):
    return {"target": options.target, "longest": options.longest, "interpret": options.interpret}


def summarize(programs, total, failures, longest):
    by_count = sorted(failures.items(), key=lambda item: -len(item[1]))
    for cause, group in by_count:
        texts = {failure: random_loop_program(failure.seed, longest).text for failure in group}
        shortest = min(group, key=lambda failure: len(texts[failure]))
        print(f"# Seed {shortest.seed}: {cause}\n{texts[shortest]}\n{shortest.report}\n")
    print(f"{'step':28}{'traces':>7}")
    for name, count in total.accepted.most_common():
        print(f"{name:28}{count:7}")
    print()
    for cause, group in by_count:
        print(f"{len(group):5} {cause} (seeds {', '.join(str(f.seed) for f in group[:8])})")
    transformed = total.checks.pop("transformed", 0)
    for how, count in sorted(total.checks.items()):
        print(f"{count} {how}")
    failed = sum(map(len, failures.values()))
    print(f"{total.seconds:.0f} CPU seconds")
    print(f"{programs} programs, {transformed} transformed, {failed} failed")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", help="the first seed")
    parser.add_argument("last", type=int, nargs="?", help="the last seed, which is included")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--target", default="llvm", choices=["llvm", "cuda", "opencl"])
    parser.add_argument(
        "--show", "--only", type=int, metavar="SEED", help="run one seed, showing its schedule"
    )
    parser.add_argument(
        "--interpret",
        action="store_true",
        help="also check the programs themselves in the interpreter, at smaller sizes",
    )
    options = parser.parse_args()
    if options.show is None and options.last is None:
        parser.error("give the first and the last seed, or --show SEED")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.longest = LONGEST_INTERPRETED if options.interpret else LONGEST
    return options


def main():
    os.environ["TENSORIR_CACHE"] = "off"  # Each program is built once.
    options = parse_options()
    if options.show is not None:
        return show(options.show, options)
    seeds = iter(range(options.first, options.last + 1))
    source = outcomes(seeds, options.jobs, partial(run, **checks(options)), without=())
    programs, total, failures = 0, Outcome(), defaultdict(list)
    with suppress(KeyboardInterrupt), closing(source):
        for outcome in source:
            programs += 1
            total.accepted += outcome.accepted
            total.checks += outcome.checks
            total.seconds += outcome.seconds
            if failure := outcome.failure:
                print(f"seed {failure.seed}: {failure.cause}", file=sys.stderr)
                failures[failure.cause].append(failure)
            if programs % 500 == 0:
                print(f"{programs} programs", file=sys.stderr)
    summarize(programs, total, failures, options.longest)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
