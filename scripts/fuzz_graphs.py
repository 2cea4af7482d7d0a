"""Builds random graphs, and compares each with the same computation in numpy.

python scripts/fuzz_graphs.py FIRST_SEED LAST_SEED
"""

import argparse
import sys
import time
import traceback
from pathlib import Path

from tensorir import graph

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.random_graphs import RandomGraph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    args, failures = parser.parse_args(), 0
    for seed in range(args.first, args.last + 1):
        start = time.process_time()
        try:
            case = RandomGraph(seed)
            model = graph.build(case.graph(), progress=False)
            case.check(lambda inputs, symbols, model=model: model(*inputs))
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-2)[-900:]}", flush=True)
        if (seconds := time.process_time() - start) > 10:
            print(f"seed {seed} took {seconds:.0f} s", flush=True)
    print(f"{failures} of {args.last - args.first + 1} graphs failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
