"""Draw the figures that benchmarks wrote to $BENCH_JSON, as bars beside their targets."""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure

MET, MISSED, OTHER = "#2a6f97", "#c8553d", "#b0b7bd"


def draw(entries, label, of_target):
    figure = Figure(figsize=(9, 0.9 + 0.27 * len(entries)), layout="constrained")
    axes = figure.subplots()
    for position, entry in enumerate(entries):
        value, target, colour = entry["value"], entry["at_least"] or entry["at_most"], OTHER
        length = value
        if target:
            margin = value / target if entry["at_least"] else target / value
            colour = MET if margin >= 1 else MISSED
            length, target = (margin, 1) if of_target else (value, target)
            axes.vlines(target, position - 0.45, position + 0.45, color="black", linewidth=1.5)
        axes.barh(position, length, 0.7, color=colour)
        axes.annotate(
            f"{length:.2f}",
            (max(length, target or 0), position),
            (4, 0),
            textcoords="offset points",
            va="center",
        )
    axes.set_yticks(range(len(entries)), [entry["row"] for entry in entries], fontsize=9)
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.margins(x=0.1)
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the file that $BENCH_JSON named")
    parser.add_argument("output", help="a PNG, SVG or PDF")
    parser.add_argument("--rows", default="", help="a regular expression that chooses the rows")
    parser.add_argument("--label", default="", help="for the axis")
    parser.add_argument("--of-target", action="store_true", help="show each as times its target")
    args = parser.parse_args()
    entries = [
        entry
        for entry in map(json.loads, args.figures.read_text(encoding="utf-8").splitlines())
        if re.search(args.rows, entry["row"])
        and (entry["at_least"] or entry["at_most"] or not args.of_target)
    ]
    if not entries:
        parser.error(f"no row of {args.figures} matches {args.rows!r}")
    draw(entries, args.label, args.of_target).savefig(args.output, dpi=100)


if __name__ == "__main__":
    main()
