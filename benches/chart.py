"""Plot the speed ratios saved by `steps.py --json FILE`: python benches/chart.py FILE IMAGE."""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

FASTER_COLOR, SLOWER_COLOR = "#2a6f97", "#c8553d"


def main(timings_path: str, image_path: str) -> None:
    records = json.loads(Path(timings_path).read_text())
    names = sorted(records, key=lambda name: records[name]["ratio"])
    ratios = [records[name]["ratio"] for name in names]
    figure, axes = plt.subplots(figsize=(8, 1 + 0.22 * len(names)), layout="constrained")
    colors = [FASTER_COLOR if ratio >= 1 else SLOWER_COLOR for ratio in ratios]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colors)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set(xlim=(min(ratios) / 1.3, max(ratios) * 1.3), ylim=(-0.7, len(names) - 0.3))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    mean = statistics.geometric_mean(ratios)
    axes.set_xlabel(f"Speed against the faster of JAX and numba (geometric mean {mean:.2f}×)")
    figure.savefig(image_path, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
