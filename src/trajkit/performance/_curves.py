"""Choosing learning curves from logs."""

from __future__ import annotations

import dataclasses
import difflib
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from trajkit.performance._csv_numbers import is_number

ROW = "Row"
"""The x axis of logs that count neither steps nor iterations."""

_COUNTERS = ("Iteration", "Epoch", "Itr")
_EVALUATION = "Evaluation"  # log_performance's prefix, which is no task

Curve: TypeAlias = tuple[np.ndarray, np.ndarray]
"""Points, as their x and their y."""


@dataclasses.dataclass(frozen=True)
class Run:
    """One log: where it is, for messages, and its columns.

    `filled` tells a NaN that was logged from a blank cell, for the columns that have either.
    """

    name: str
    columns: Mapping[str, np.ndarray]
    filled: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def numbers(self, column: str) -> np.ndarray:
        values = self.columns[column]
        if values.dtype.kind not in "biuf":
            cells = list(map(str, values))
            rows = [row for row, cell in enumerate(cells) if cell.strip()] or [0]
            row = next((row for row in rows if not is_number(cells[row])), rows[0])
            raise ValueError(
                f"{column!r} in {self.name} is not a column of numbers: its row {row + 1} has "
                f"{cells[row]!r}"
            )
        return values.astype(np.float64, copy=False)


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


def task_columns(runs: Sequence[Run], wanted: str) -> list[str]:
    """The column that is named, or else one for each task. Every run has some of them."""
    found = choose_y(runs, [wanted])
    named = [name for name in found if name == wanted or name.endswith(f"/{wanted}")]
    if not named:
        raise ValueError(f"{wanted!r} has a column for each reward component. Name one: {found[0]}")
    if f"{_EVALUATION}/{wanted}" in named and len(named) > 1 and not any(map(_is_average, named)):
        raise ValueError(f"Several columns end in {wanted!r}. Name one: {', '.join(named):.300}")
    named = list(filter(is_task_column, named)) or named[:1]
    for run in runs:
        if run.columns.keys().isdisjoint(named):
            raise ValueError(f"{run.name} has no column {named[0]!r}, which other logs have")
    return named


def is_task_column(name: str) -> bool:
    return name.rpartition("/")[0] not in ("", _EVALUATION) and not _is_average(name)


def _is_average(name: str) -> bool:
    return not {"Average", "TaskAverage"}.isdisjoint(name.split("/")[:-1])


def _panel_order(name: str) -> tuple[bool, list[str | int]]:
    """Averages first, and task 2 before task 10. dowel's column order changes from run to run."""
    parts = re.split("([0-9]+)", name)
    return not _is_average(name), [
        int(part) if index % 2 else part for index, part in enumerate(parts)
    ]


def choose_x(runs: Sequence[Run], y: str, wanted: str | None) -> str | None:
    """The column to draw `y` against, which all of `runs` have. None stands for the row."""
    runs = [run for run in runs if y in run.columns]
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
    by_run = [[name for name in run.columns if f"/{name}".endswith(f"/{wanted}")] for run in runs]
    for run, found in zip(runs, by_run):
        if not found:
            advice = _suggest(wanted, list(run.columns), "--x")
            raise ValueError(f"No column {wanted!r} in {run.name}. {advice}")
    shared = [name for name in by_run[0] if all(name in found for found in by_run)]
    if len(shared) > 1:
        shared = [x for x in shared if all(_covers(run, x, y) for run in runs)] or shared
    if shared and all(_are_equal(run, shared, y) for run in runs):
        return shared[0]
    names = ", ".join(dict.fromkeys(name for found in by_run for name in found))
    raise ValueError(
        f"Different columns end in {wanted!r}: {names:.300}. Give --x one that every log has."
    )


def _are_equal(run: Run, xs: Sequence[str], y: str) -> bool:
    """Whether the columns `xs` agree on the rows where `y` has a value."""
    first, *others = (run.numbers(x)[np.isfinite(run.numbers(y))] for x in xs)
    return all(np.array_equal(first, other, equal_nan=True) for other in others)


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


def curve(run: Run, x: str | None, y: str, smooth: int) -> Curve:
    """The run's finite points, x rising, each y the mean of the last `smooth`."""
    if y not in run.columns:
        return np.zeros(0), np.zeros(0)
    ys = run.numbers(y)
    xs = np.arange(len(ys), dtype=np.float64) if x is None else run.numbers(x)
    is_logged = np.isfinite(ys) | run.filled.get(y, False)
    xs, ys, is_logged = (column[np.isfinite(xs)] for column in (xs, ys, is_logged))
    if not np.isfinite(ys).any():
        return xs[:0], ys[:0]
    # A run that resumes from a checkpoint logs some steps again, and the later rows count, even
    # where they have no value. A row that only repeats x may hold other columns of the same step.
    replaces = np.where(is_logged | np.append(False, np.diff(xs) < 0), xs, np.inf)
    is_kept = xs < np.append(np.minimum.accumulate(replaces[::-1])[-2::-1], np.inf)
    if (np.isfinite(ys) & ~is_kept).any():
        warnings.warn(
            f"{run.name}: {x.split('/')[-1] if x else ROW} repeats or goes back, as after "
            f"resuming, so only the later rows are drawn. To see all, give --x {ROW}.",
            stacklevel=2,
        )
    drawn = is_kept & np.isfinite(ys)
    xs, ys = xs[drawn], ys[drawn]
    if not len(xs):
        return xs, ys
    window = np.ones(min(smooth, len(ys)))
    return xs, np.convolve(ys, window)[: len(ys)] / np.minimum(np.arange(len(ys)) + 1, smooth)
