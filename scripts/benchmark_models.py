"""Times pretrained models beside onnxruntime, Inductor and OpenVINO.

    pip install -e '.[benchmark]'
    python scripts/benchmark_models.py [NAME ...] [--depth] [--generate]

Each contender runs in its own process. They take turns, so that a change in the machine's load
affects all alike, and each time is the median of all its calls. The first run downloads the models.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from model_benchmark.contenders import CONTENDERS

USUAL = "resnet18", "minilm", "distilgpt2_prompt", "distilgpt2_step", "smollm2_step"
RIVALS, OURS = ("onnxruntime", "inductor"), ("from_torch", "from_onnx", "torch.compile")
TRACED = "inductor", "torch.compile"
CACHES = "TENSORIR_CACHE", "TORCHINDUCTOR_CACHE_DIR"
TOLERANCE = 1e-4
ROUNDS, SECONDS, PAUSE = 6, 0.4, 0.25  # The pause lets the last contender's threads stop spinning.

Results = dict[str, dict[str, Any]]  # by contender


class Child:
    def __init__(self, contender: str, name: str, folder: Path, cache: str) -> None:
        command = [sys.executable, "-m", "model_benchmark.contenders", contender, name, str(folder)]
        self._log = folder / f"{contender}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=Path(__file__).parent,
                env=os.environ | dict.fromkeys(CACHES, str(folder / cache)),
            )

    def ask(self, command: str = "") -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(command)
        self.process.stdin.flush()
        if not (line := self.process.stdout.readline()):
            self.fail()
        return json.loads(line)

    def fail(self) -> None:
        sys.exit(f"{self.process.args} failed:\n{self._log.read_text()[-3000:]}")


def measure(name: str, contenders: Sequence[str]) -> Results:
    results: Results = {}
    with tempfile.TemporaryDirectory(prefix="tensorir-") as path, ExitStack() as stack:
        folder, children = Path(path), {}
        preparing = Child("prepare", name, folder, "prepare.cache")
        with preparing.process:
            if preparing.process.wait():
                preparing.fail()
        for contender in contenders:
            child = children[contender] = Child(contender, name, folder, f"{contender}.cache")
            stack.enter_context(child.process)
            results[contender] = {**child.ask(), "times": []}
            if contender in (*OURS, *TRACED):
                again = Child(contender, name, folder, f"{contender}.cache")
                with again.process:
                    results[contender]["cached"] = again.ask()
        for _ in range(ROUNDS):
            for contender, child in children.items():
                time.sleep(PAUSE)
                reply = child.ask(f"{SECONDS}\n")
                results[contender]["times"] += reply["times"]
                results[contender]["memory"] = reply["memory"]
    for found in results.values():
        found["time"] = statistics.median(found["times"])
    print(
        name,
        *(f"{x} {found['time'] * 1e3:.1f} ms" for x, found in results.items()),
        sep=", ",
        file=sys.stderr,
    )
    return results


def show(title: str, rows: Mapping[str, Mapping[str, str]]) -> None:
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells[column] for column in columns)} |")


def report(models: Mapping[str, Results], contenders: Sequence[str]) -> bool:
    """Returns whether all of our results are within the tolerance."""
    ours, rivals = ([x for x in group if x in contenders] for group in (OURS, RIVALS))

    def table(title: str, columns: Sequence[str], form: str) -> None:
        show(
            title,
            {
                n: {x: form.format(**r[x], ms=r[x]["time"] * 1e3) for x in columns}
                for n, r in models.items()
            },
        )

    table("Milliseconds", contenders, "{ms:.1f}")
    if rivals and ours:
        best = {name: min(found[x]["time"] for x in rivals) for name, found in models.items()}
        ratios = {n: {x: best[n] / found[x]["time"] for x in ours} for n, found in models.items()}
        means = {x: statistics.geometric_mean(r[x] for r in ratios.values()) for x in ours}
        rows = {**ratios, "geometric mean": means}
        show(
            f"Speed over {' or '.join(rivals)}",
            {n: {x: f"{r[x]:.2f}" for x in ours} for n, r in rows.items()},
        )
    title = "Seconds from the {} to the first result: empty cache, full cache"
    table(title.format("graph"), ours, "{first:.1f}, {cached[first]:.1f}")
    traced = [x for x in TRACED if x in contenders]
    table(title.format("module"), traced, "{whole:.1f}, {cached[whole]:.1f}")
    table(
        "Peak MB while running",
        [x for x in contenders if x in ("onnxruntime", "openvino", "loaded")],
        "{memory:.0f}",
    )
    table("Normwise error", contenders, "{error:.0e}")
    checked = [x for x in contenders if x in (*OURS, "loaded")]
    return all(found[x]["error"] <= TOLERANCE for found in models.values() for x in checked)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="of model_benchmark/models.py")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--depth", action="store_true", help="compare the compile times of two depths"
    )
    parser.add_argument("--generate", action="store_true", help="generate 64 tokens with SmolLM2")
    args = parser.parse_args()
    is_right = True
    if names := args.names or (() if args.depth or args.generate else USUAL):
        is_right = report({name: measure(name, args.contenders) for name in names}, args.contenders)
    if args.depth:
        import_module("model_benchmark.scenarios").compare_depths()
    if args.generate:
        is_right &= import_module("model_benchmark.scenarios").generate()
    sys.exit(0 if is_right else "a result differs from PyTorch's")


if __name__ == "__main__":
    main()
