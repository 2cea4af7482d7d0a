#!/usr/bin/env python3
"""Time auto-scheduled plain loops against gcc, clang with Polly, and Numba.

The programs are in examples/loop_nests, and the peers' sources are translated from them. Each
contender runs in a process of its own, with the same number of threads. A time is the best of a few
runs, each from the same inputs. Every result is compared with that of the unscheduled build.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

import loop_nests
from loop_benchmark.contenders import PEERS, Settings, measure, prepare
from loop_benchmark.to_c import to_c
from loop_benchmark.to_numba import to_numba

from tensorir.runtime.cpu.thread_pool import num_threads

HEADER = (
    *("program", "unscheduled", "gcc", "Polly", "Numba", "tensorir"),
    *("over gcc and Polly", "over Numba", "schedule and build", "result"),
)
RESULTS = {"identical": "same bits", "close": "within tolerance", "wrong": "WRONG"}


def seconds(result):
    """The time of a contender that gave the right answer, or None."""
    return result["seconds"] if result.get("check") in ("identical", "close") else None


def speedup(results, peers):
    """Over the fastest of these peers that works, or None."""
    ours, theirs = seconds(results["tensorir"]), [seconds(results[peer]) for peer in peers]
    return min(filter(None, theirs)) / ours if ours and any(theirs) else None


def row(name, results):
    def time(result):
        return (
            f"{result['seconds'] * 1e3:.1f}" if seconds(result) else result.get("failure", "wrong")
        )

    ours = results["tensorir"]
    ratios = [speedup(results, peers) for peers in (["gcc", "polly"], ["numba"])]
    return (
        name,
        *(time(results[contender]) for contender in (*PEERS, "tensorir")),
        *(f"{ratio:.2f}x" if ratio else "" for ratio in ratios),
        f"{ours['build']:.1f} s" if "build" in ours else "",
        RESULTS.get(ours.get("check"), ""),
    )


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def summarize(measured):
    print()
    for title, peers in ("the faster of gcc and Polly", ["gcc", "polly"]), ("Numba", ["numba"]):
        ratios = {name: r for name, results in measured.items() if (r := speedup(results, peers))}
        if ratios:
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
            print(
                f"Over {title}, on {len(ratios)} of {len(measured)} programs: "
                f"geometric mean {mean:.2f}x, minimum {ratios[worst]:.2f}x ({worst})."
            )
    builds = {
        name: r["tensorir"]["build"] for name, r in measured.items() if seconds(r["tensorir"])
    }
    if builds:
        slowest = max(builds, key=builds.get)
        print(f"Longest to schedule and build: {builds[slowest]:.1f} s ({slowest}).")
    for name, results in measured.items():
        if "failure" in (ours := results["tensorir"]):
            print(f"\n{name}: tensorir {ours['failure']}: {ours['details']}", file=sys.stderr)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs; by default, the twelve core ones")
    parser.add_argument("--all", action="store_true", help="run every program")
    parser.add_argument("--threads", type=int, default=num_threads())
    parser.add_argument("--budget", type=float, default=1, help="seconds of runs for a contender")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one process")
    parser.add_argument("--numba-python", default=sys.executable, metavar="PATH")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write all results as JSON")
    parser.add_argument("--peers", type=Path, metavar="FILE", help="reuse the peers' saved times")
    parser.add_argument("--source", choices=["c", "numba"], help="only print the translations")
    options = parser.parse_args()
    options.names = options.names or (loop_nests.NAMES if options.all else loop_nests.CORE)
    if unknown := [name for name in options.names if name not in loop_nests.NAMES]:
        parser.error(f"there is no program {unknown[0]}; there are {', '.join(loop_nests.NAMES)}")
    options.saved = {}
    if options.peers:
        saved = json.loads(options.peers.read_text())
        if saved["threads"] != options.threads:
            parser.error(f"{options.peers} was measured with {saved['threads']} threads")
        options.saved = saved["programs"]
    return options


def main():
    os.environ["TENSORIR_CACHE"] = "off"
    options = parse_options()
    if options.source:
        for name in options.names:
            print((to_c if options.source == "c" else to_numba)(loop_nests.load(name)))
        return False
    settings = Settings(options.threads, options.budget, options.timeout, options.numba_python)
    print(f"Milliseconds on {settings.threads} threads.")
    if options.peers:
        fresh = ", ".join(name for name in options.names if name not in options.saved)
        exceptions = f", except for {fresh}" if fresh else ""
        print(f"Only tensorir is timed now. The other times are from {options.peers}{exceptions}.")
    print()
    print_row(HEADER)
    print_row(["---", *["---:"] * (len(HEADER) - 2), "---"])
    measured = {}
    for name in options.names:
        results = measured[name] = dict(options.saved.get(name, {}))
        with tempfile.TemporaryDirectory() as folder:
            prepare(name, Path(folder), settings)
            for contender in ("tensorir", *(peer for peer in PEERS if peer not in results)):
                results[contender] = measure(contender, Path(folder), settings)
        print_row(row(name, results))
        if options.save:
            saved = {"threads": settings.threads, "programs": options.saved | measured}
            options.save.write_text(json.dumps(saved, indent=1))
    summarize(measured)
    return not all(seconds(results["tensorir"]) for results in measured.values())


if __name__ == "__main__":
    sys.exit(main())
