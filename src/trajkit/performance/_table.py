"""A table of final scores, as CSV or Markdown."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from trajkit.performance._aggregate import combine
from trajkit.performance._csv_cells import to_cell
from trajkit.performance._curves import Curve, Run, choose_x, choose_y, curve, is_task_column
from trajkit.performance._intervals import STATISTICS, describe_band

_HEADER = ("label", "column", "seeds", "statistic", "score", "low", "high", "interval", "last x")

ScoreRow = Sequence[str | float]


def final_scores(
    groups: Mapping[str, Sequence[Run]],
    ys: Sequence[str],
    x: str | None,
    smooth: int,
    statistic: str,
    band: str,
) -> list[ScoreRow]:
    """For each label and column, the statistic of its runs' last points. Then over all tasks."""
    all_runs = [run for runs in groups.values() for run in runs]
    x_names = {y: choose_x(all_runs, y, x) for y in choose_y(all_runs, ys)}
    rows: list[ScoreRow] = []
    for label, runs in groups.items():
        curves = {
            y: [curve(run, x_name, y, smooth) for run in runs] for y, x_name in x_names.items()
        }
        tasks = {y: [own] for y, own in curves.items() if any(len(xs) for xs, _ in own)}
        by_figure: dict[str, list[list[Curve]]] = {}
        for y in filter(is_task_column, tasks):
            by_figure.setdefault(y.split("/")[-1], []).append(curves[y])
        tasks |= {
            f"{name} over {len(own)} tasks": own for name, own in by_figure.items() if len(own) > 1
        }
        rows += [(label, y, *_cells(own, statistic, band)) for y, own in tasks.items()]
    return rows


def _cells(tasks: Sequence[Sequence[Curve]], statistic: str, band: str) -> ScoreRow:
    finals = [[(np.zeros(len(ys[-1:])), ys[-1:]) for _, ys in seeds] for seeds in tasks]
    result = combine([finals], statistic, band)
    n_seeds = int(result.n_seeds.sum())
    score, low, high = (own[0] if n_seeds else math.nan for own in result[1:4])
    interval = describe_band(statistic, band)
    if n_seeds < 2:
        low, high, interval = (
            math.nan,
            math.nan,
            "none for one seed" if n_seeds else "no seed has all",
        )
    last = [xs[-1] for seeds in tasks for xs, _ in seeds if len(xs)]
    span = " to ".join(f"{end:.15g}" for end in sorted({min(last), max(last)}))
    return n_seeds, STATISTICS[statistic], score, low, high, interval, span


def as_csv(rows: Sequence[ScoreRow]) -> str:
    def cell(value: str | float) -> str:
        return to_cell(value) if isinstance(value, str) else _number(value, 15)

    return "".join(",".join(map(cell, row)) + "\n" for row in (_HEADER, *rows))


def as_markdown(rows: Sequence[ScoreRow]) -> str:
    def cell(value: str | float) -> str:
        if not isinstance(value, str):
            return _number(value, 6)
        return re.sub(r"[\\|*_`<\[$&~]", r"\\\g<0>", " ".join(value.splitlines()))

    lines = (_HEADER, ["---"] * len(_HEADER), *rows)
    return "".join(f"| {' | '.join(map(cell, row))} |\n" for row in lines)


def _number(value: float, digits: int) -> str:
    return "" if math.isnan(value) else f"{value:.{digits}g}"
