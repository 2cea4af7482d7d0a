"""Measure the error of the math functions, in ulp, for the table in docs/running.md.

python scripts/measure_math.py [--samples N] [--step N] [--target TARGET] [NAME ...]

The reference is the C library in the next wider type: float64 for float32, and long double for
float64. The samples are those of tests/support/math_errors.py. --step also tries every N-th float32
on the functions of one argument; 1 is all of them. The worst arguments go to stderr.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import tensorir

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import math_errors

CHUNK = 1 << 18


def batches(name: str, dtype: str, samples: int, step: int) -> Iterator[list[NDArray[np.floating]]]:
    for seed, start in enumerate(range(0, samples, CHUNK)):
        yield math_errors.arguments(name, dtype, min(CHUNK, samples - start), seed)
    if step and dtype == "float32" and name not in math_errors.BINARY:
        for start in range(0, 1 << 32, CHUNK * step):
            stop = min(start + CHUNK * step, 1 << 32)
            yield [np.arange(start, stop, step).astype(np.uint32).view(np.float32)]


def worst_error(name: str, dtype: str, options: argparse.Namespace) -> float:
    kernel = tensorir.build(math_errors.program(name, dtype), options.target)
    worst, where = 0.0, []
    for arguments in batches(name, dtype, options.samples, options.step):
        errors = math_errors.ulp_errors(name, arguments, kernel.apply(*arguments))
        if errors.max() > worst:
            worst, where = float(errors.max()), [float(x[errors.argmax()]) for x in arguments]
    print(f"{name} {dtype}: {worst:.2f} ulp at {where}", file=sys.stderr)
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=list(math_errors.REFERENCES))
    parser.add_argument("--samples", type=int, default=1 << 21)
    parser.add_argument("--step", type=int, default=251)
    parser.add_argument("--target", default="llvm")
    options = parser.parse_args()
    print("| Function | float32 | float64 |\n| --- | ---: | ---: |")
    for name in options.names:
        errors = (worst_error(name, dtype, options) for dtype in ("float32", "float64"))
        print(f"| `{name}` |", *(f"{error:.2f} |" for error in errors))


if __name__ == "__main__":
    main()
