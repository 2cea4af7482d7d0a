#!/usr/bin/env python3
"""Draw docs/performance.svg from the table of kernels in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
ROW = re.compile(r"^\| (\w+) \|.* ([\d.]+)× \| \d+% \| [\d.]+ \| ([\d.]+)× \| \d+ \|$", re.M)  # noqa: RUF001


def main():
    rows = [(name, *map(float, ratios)) for name, *ratios in ROW.findall(PAGE.read_text("utf-8"))]
    names, automatic, tuned = zip(*sorted(rows, key=lambda row: row[1]), strict=True)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tensorir"})
    figure, axes = plt.subplots(figsize=(7, 10), layout="constrained")
    for ratios, label, shift in (automatic, "auto_schedule", 0.2), (tuned, "tune, 64 trials", -0.2):
        axes.barh([place + shift for place in range(len(names))], ratios, 0.4, label=label)
    axes.set_yticks(range(len(names)), names)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speed, as a ratio to the faster of numpy and PyTorch")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
