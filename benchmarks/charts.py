"""Draws the charts of the README and docs/performance.md from the JSON of a whole CPU run."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.case import DENSE

LABELS = {
    "spmm": "spmm",
    "spmm on denser graphs": "spmm on denser graphs",
    "spmv": "matrix times vector",
    "spmm_grad": "spmm and its gradients",
    "sddmm": "sddmm",
    "softmax": "softmax",
    "transpose": "transpose",
    "scatter_add": "scatter_add",
    "attention": "attention",
    "attention_grad": "attention and its gradients",
    "steps, fixed": "a training step, one graph",
    "steps, changing": "a training step, changing graphs",
}
DENSITY_OPS = ("spmm", "sddmm")


def speed_ups(run: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    targets = {target["label"]: target for target in run["targets"]}
    for row, op in enumerate(LABELS):
        mean, ratios = targets[op]["mean"], list(targets[op]["ratios"].values())
        axes.barh(row, mean - 1, left=1, height=0.6, color="lightsteelblue")
        axes.plot(ratios, [row] * len(ratios), ".", color="navy", markersize=4)
        axes.text(1.01, row, f"{mean:.1f}x", va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(LABELS)), LABELS.values())
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.minorticks_off()
    axes.set_xlabel("Speed against the fastest peer: each case, and their geometric mean")
    return figure


def densities(run: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, op in zip(figure.subplots(1, 2, sharey=True), DENSITY_OPS, strict=True):
        cases = [case for case in run["cases"] if case["name"].startswith(f"density/{op}/")]
        sparse = [min(t for peer, t in case["peers"].items() if peer != DENSE) for case in cases]
        lines = {
            "torchcsr": [case["seconds"] for case in cases],
            "fastest sparse peer": sparse,
            "dense": [case["peers"][DENSE] for case in cases],
        }
        percents = [100 * case["density"] for case in cases]
        for label, seconds in lines.items():
            axes.loglog(percents, [1e3 * each for each in seconds], ".-", label=label)
        axes.set(title=op, xlabel="Density, %")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel("Milliseconds")
    figure.axes[0].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.charts", description=__doc__)
    parser.add_argument("json", type=Path, help="what `make bench` wrote")
    parser.add_argument("--out", type=Path, default=Path("docs"), help="the folder for the charts")
    args = parser.parse_args()
    run = json.loads(args.json.read_text())
    speed_ups(run).savefig(args.out / "speed.png", dpi=110)
    densities(run).savefig(args.out / "density.png", dpi=110)


if __name__ == "__main__":
    main()
