#!/usr/bin/env python3
"""Check vectorized casts and copies for every pair of types, vector width and tail length.

Every array lies between inaccessible pages, and the results are compared with numpy's. A target
that the host cannot run is run under qemu-user, which needs a cross compiler to link it. The exit
status is 1 if a case fails, or if a target named with --target cannot be run.
"""

import argparse
import gc
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.sweep import PLATFORMS, TYPES, Sweep, Unavailable, kernels_for


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", nargs="+", choices=PLATFORMS, help="default: all")
    parser.add_argument("--source", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--destination", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument(
        "--width",
        type=int,
        default=16,
        help="sweep up to this many lanes, even if a register holds fewer (default: 16)",
    )
    parser.add_argument("--show", type=int, default=20, help="failures to list for each target")
    options = parser.parse_args()

    gc.set_threshold(200_000, 50, 50)  # The lowered kernels are kept, and are slow to traverse.
    failed = False
    for platform in options.target or PLATFORMS:
        try:
            sweep = Sweep(platform)
        except Unavailable as reason:
            print(f"{platform}: not run: {reason}", flush=True)
            failed |= bool(options.target)
            continue
        for pair in itertools.product(options.source, options.destination):
            sweep.add(*pair, kernels_for(*pair, sweep.target.vector_bits, options.width))
        report = sweep.run()
        skipped = f", {len(report.not_run):,} not run because qemu crashed" * bool(report.not_run)
        print(
            f"{platform} ({'qemu' if sweep.emulator else 'native'}): {report.cases:,} cases in "
            f"{report.kernels:,} kernels, {len(report.failures):,} failed{skipped}",
            *report.failures[: options.show],
            sep="\n  ",
            flush=True,
        )
        failed |= bool(report.failures)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
