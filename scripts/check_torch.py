#!/usr/bin/env python3
"""Run PyTorch's own operator samples through `graph.from_torch`, and compare with eager PyTorch.

Each sample is right, refused (a ModelError), wrong or crashed. A sample that PyTorch itself cannot
run or export is skipped. The exit status is 1 if any is wrong or crashed.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from graph.torch_import.operator_samples import outcomes

KINDS = "right", "refused", "wrong", "crashed", "skipped"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--samples", type=int, default=3, help="for each operator and type")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64", "bool", "bfloat16"])
    parser.add_argument("--evaluate", action="store_true", help="use numpy, and compile nothing")
    parser.add_argument("--dynamic", action="store_true", help="export with symbolic sizes")
    parser.add_argument("--refusals", action="store_true", help="print each refusal too")
    args = parser.parse_args()

    start, failures = time.monotonic(), 0
    for dtype in args.dtypes:
        counts, operators = Counter(), {}
        found = outcomes(args.pattern, dtype, args.samples, not args.evaluate, args.dynamic)
        for name, position, kind, detail in found:
            counts[kind] += 1
            operators.setdefault(name, set()).add(kind)
            if kind in ("wrong", "crashed") or (kind == "refused" and args.refusals):
                print(f"{kind}: {name} {dtype} sample {position}: {detail}", flush=True)
        tried = [kinds - {"skipped"} for kinds in operators.values() if kinds != {"skipped"}]
        print(
            f"{dtype}: {', '.join(f'{counts[kind]} {kind}' for kind in KINDS)}; "
            f"every sample is right for {tried.count({'right'})} of {len(tried)} operators",
            flush=True,
        )
        failures += counts["wrong"] + counts["crashed"]
    print(f"{time.monotonic() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
