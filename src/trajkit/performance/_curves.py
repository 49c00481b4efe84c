"""Choosing learning curves from logs, and averaging them over seeds."""

from __future__ import annotations

import dataclasses
import difflib
import re
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from trajkit.performance._csv_numbers import is_number

ROW = "Row"
"""The x axis of logs that count neither steps nor iterations."""

_COUNTERS = ("Iteration", "Epoch", "Itr")


@dataclasses.dataclass(frozen=True)
class Run:
    """One log: where it is, for messages, and its columns."""

    name: str
    columns: Mapping[str, np.ndarray]

    def numbers(self, column: str) -> np.ndarray:
        values = self.columns[column]
        if values.dtype == object:
            rows = [row for row, cell in enumerate(values) if cell.strip()]
            row = next((row for row in rows if not is_number(values[row])), rows[0])
            raise ValueError(
                f"{column!r} in {self.name} is not a column of numbers: its row {row + 1} has "
                f"{values[row]!r}"
            )
        return values


@dataclasses.dataclass(frozen=True)
class Band:
    """At each of P points `x`: the runs that reach it, and their mean and standard deviation."""

    x: np.ndarray
    counts: np.ndarray
    mean: np.ndarray
    std: np.ndarray


def choose_y(runs: Sequence[Run], wanted: Sequence[str]) -> list[str]:
    """The columns that are named, or else end in `/name`, with vector rewards' components."""
    names = list(dict.fromkeys(name for run in runs for name in run.columns))
    chosen = []
    for want in wanted or ["AverageReturn"]:
        pattern = re.compile(rf"(.*/)?{re.escape(want)}(_\d+)?", re.DOTALL)
        found = [want] if wanted and want in names else list(filter(pattern.fullmatch, names))
        if not found:
            raise ValueError(f"No column {want!r}. {_suggest(want, names, '--y')}")
        chosen += sorted(found, key=_panel_order)
    return list(dict.fromkeys(chosen))


def _panel_order(name: str) -> tuple[bool, list[str | int]]:
    """Averages first, and task 2 before task 10. dowel's column order changes from run to run."""
    parts = re.split("([0-9]+)", name)
    is_average = not {"Average", "TaskAverage"}.isdisjoint(name.split("/")[:-1])
    return not is_average, [int(part) if index % 2 else part for index, part in enumerate(parts)]


def choose_x(runs: Sequence[Run], y: str, wanted: str | None) -> str | None:
    """The column to draw `y` against, which all of `runs` have. None stands for the row."""
    prefix = y[: y.rfind("/") + 1]
    if wanted is None:
        others = sorted(name for name in runs[0].columns if name.split("/")[-1] in _COUNTERS)
        candidates = ["TotalEnvSteps", f"{prefix}Iteration", *_COUNTERS, *others]
        return next((x for x in candidates if all(_covers(run, x, y) for run in runs)), None)
    for x in (wanted, prefix + wanted):
        if all(x in run.columns for run in runs):
            return x
    if wanted == ROW:
        return None
    run = next(run for run in runs if wanted not in run.columns)
    raise ValueError(
        f"No column {wanted!r} in {run.name}. {_suggest(wanted, list(run.columns), '--x')}"
    )


def _covers(run: Run, x: str, y: str) -> bool:
    """Whether `x` has a value on every row where `y` has one."""
    return x in run.columns and bool(np.isfinite(run.numbers(x)[np.isfinite(run.numbers(y))]).all())


def _suggest(want: str, names: list[str], option: str) -> str:
    endings = list(dict.fromkeys(name.split("/")[-1] for name in names))
    by_lower = {name.lower(): name for name in [*names, *endings]}
    if close := difflib.get_close_matches(want.lower(), by_lower, 1, 0.75):
        return f"Did you mean {option} {by_lower[close[0]]}?"
    more = ", ..." if len(endings) > 20 else ""
    return f"Give {option} one of: {', '.join(endings[:20])}{more}"


def curve(run: Run, x: str | None, y: str, smooth: int) -> tuple[np.ndarray, np.ndarray]:
    """The run's finite points, x rising, each y the mean of the last `smooth`."""
    ys = run.numbers(y)
    xs = np.arange(len(ys), dtype=np.float64) if x is None else run.numbers(x)
    finite = np.isfinite(xs) & np.isfinite(ys)
    xs, ys = xs[finite], ys[finite]
    if not len(xs):
        return xs, ys
    # A run that resumes from a checkpoint logs some steps again, and the later rows stand.
    stands = xs < np.append(np.minimum.accumulate(xs[::-1])[-2::-1], np.inf)
    if not stands.all():
        warnings.warn(
            f"{run.name}: {x.split('/')[-1] if x else ROW} repeats or goes back, as after "
            f"resuming, so only the later rows are drawn. To see all, give --x {ROW}.",
            stacklevel=2,
        )
        xs, ys = xs[stands], ys[stands]
    window = np.ones(min(smooth, len(ys)))
    return xs, np.convolve(ys, window)[: len(ys)] / np.minimum(np.arange(len(ys)) + 1, smooth)


def band(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> Band:
    """Interpolate curves at one another's points, never past their ends, and average them."""
    x = np.unique(np.concatenate([xs for xs, _ in curves]))
    values = np.array([np.interp(x, xs, ys, left=np.nan, right=np.nan) for xs, ys in curves])
    return Band(x, np.isfinite(values).sum(0), np.nanmean(values, 0), np.nanstd(values, 0))
