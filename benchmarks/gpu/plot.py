"""Draws the results of dense.py, or those of sweeps.py and serving/poisson.py.

python -m benchmarks.gpu.plot results.json docs/gpu.svg
python -m benchmarks.gpu.plot sweeps.json poisson.json docs/traffic.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"tank": "#1f6f8b", "plain torch": "#99a8b2", "transformers": "#d9c5b2"}


def baselines(report: dict) -> plt.Figure:
    figure, axes = plt.subplots(len(report["cases"]), figsize=(7, 5.5), layout="constrained")
    for axis, (case, figures) in zip(axes, report["cases"].items(), strict=True):
        names, limit = (
            [name for name in COLOURS if name in figures],
            figures["tank"] / figures["share of limit"],
        )
        bars = axis.barh(names, [figures[name] for name in names], color=[COLOURS[name] for name in names])
        axis.bar_label(bars, fmt="{:,.0f}", padding=3)
        axis.axvline(limit, color="black", linestyle=":")
        read = f"{figures['GB/s']:,.0f} GB/s, " if "GB/s" in figures else ""
        axis.set_title(f"{case}: {read}{figures['share of limit']:.0%} of the limit", loc="left")
        axis.set(xlim=(0, 1.05 * limit), ylim=(2.5, -0.5), xticks=[], frame_on=False)
    figure.suptitle(f"Tokens/s on an {report['gpu']}. The dotted line is the hardware limit.")
    return figure


def traffic(sweeps: dict, poisson: dict) -> plt.Figure:
    figure, axes = plt.subplots(2, 2, figsize=(7, 5), layout="constrained")
    for axis, kind, title in zip(
        axes[0], ("batch", "prompt"), ("A step, by batch", "A prefill, by tokens"), strict=True
    ):
        axis.semilogx(
            [*map(int, sweeps[kind])], [*sweeps[kind].values()], "o-", base=2, color=COLOURS["tank"]
        )
        axis.set(title=title, ylim=0, ylabel="ms")
        axis.xaxis.set_major_formatter("{x:,.0f}")
    left, right = axes[1]
    options = {"greedy": sweeps["batch"]["64"]} | sweeps["batch 64 with"]
    left.bar_label(left.barh([*options], [*options.values()], color=COLOURS["tank"]), fmt="{:.2f}", padding=3)
    left.set(title="A step at batch 64, ms", xmargin=0.2)
    for shift, (name, times), colour in zip((-0.2, 0.2), poisson.items(), COLOURS.values(), strict=False):
        bars = right.bar([shift, 1 + shift, 2 + shift], times["gap"], 0.4, label=name, color=colour)
        right.bar_label(bars, fmt="{:.1f}")
    right.set(
        title="Token gaps over HTTP, ms",
        xticks=range(3),
        xticklabels=["p50", "p90", "p99"],
        ymargin=0.15,
    )
    right.legend(frameon=False)
    return figure


def main(*paths: str) -> None:
    *results, picture = paths
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tank", "font.size": 9}
    reports = [json.loads(Path(path).read_text()) for path in results]
    figure = baselines(*reports) if len(reports) == 1 else traffic(*reports)
    figure.savefig(picture, metadata={"Date": None} if picture.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
