"""Draws the results of gpu.py: python benchmarks/plot.py results.json docs/gpu.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"tank": "#1f6f8b", "plain torch": "#99a8b2", "transformers": "#d9c5b2"}


def main(results: str, picture: str) -> None:
    report = json.loads(Path(results).read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tank", "font.size": 9}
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
    figure.savefig(picture, metadata={"Date": None} if picture.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
