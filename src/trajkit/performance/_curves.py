"""Choosing learning curves from logs."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from trajkit.performance._csv_cells import is_missing, is_number

ROW = "Row"
"""The x axis of logs that count neither steps nor iterations."""

_STEPS = "TotalEnvSteps"
_COUNTERS = ("Iteration", "Epoch", "Itr")
# Names in other libraries' logs, less any prefix, in lower case and without spaces or underscores.
_OTHER_COUNTERS = re.compile(
    r"(total|global)?(env|time)?steps?(total)?|iteration|epoch|itr|episode"
)
_SEEDS = re.compile(r"(random)?seed|(run|trial)(id)?")
_EXPERIMENTS = re.compile(r"(task|env|game|algo|algorithm|method|agent)(id|name)?")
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

    def named(self, pattern: re.Pattern[str]) -> list[str]:
        return [
            name
            for name in self.columns
            if pattern.fullmatch(re.sub(r".*/|[ _]", "", name.lower()))
        ]


def split_seeds(run: Run) -> list[Run]:
    """The runs in a log: one for each value of its column `seed`, if it has one."""
    if {"r", "l", "t"} <= run.columns.keys():  # a monitor file, with a row for each episode
        added = {_STEPS: run.numbers("l").cumsum(), "AverageReturn": run.columns["r"]}
        return [dataclasses.replace(run, columns=added | dict(run.columns))]
    labels = [_labels(run.columns[name]) for name in run.named(_SEEDS) if "/" not in name]
    rows: dict[tuple[str, ...], list[int]] = {}
    for row, label in enumerate(zip(*labels)):
        rows.setdefault(label, []).append(row)
    if len(rows) < 2:
        return [run]
    counts = [run.numbers(name) for name in _counters(run)]
    take_turns = any(own[-1] - own[0] >= len(own) for own in rows.values())
    if not take_turns and any((np.diff(own) > 0).all() for own in counts):
        return [run]  # the seeds of one run's episodes or stages
    return [
        Run(
            f"{run.name} (seed {', '.join(label)})",
            {name: column[own] for name, column in run.columns.items()},
            {name: column[own] for name, column in run.filled.items()},
        )
        for label, own in rows.items()
    ]


def _labels(column: np.ndarray) -> list[str]:
    """Each row's value as text. A blank stands for the value above it, or else the first."""
    cells = ["" if is_missing(cell) else cell.removesuffix(".0") for cell in map(str, column)]
    first = next(filter(None, cells), "")
    return list(itertools.accumulate(cells, lambda above, cell: cell or above, initial=first))[1:]


def _counters(run: Run) -> list[str]:
    return [name for name in run.named(_OTHER_COUNTERS) if run.columns[name].dtype.kind in "iuf"]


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
        for x in _default_xs(runs[0], prefix):
            if x != y and all(_covers(run, x, y) for run in runs):
                return x
        return None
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


def _default_xs(run: Run, prefix: str) -> Iterator[str]:
    yield from (_STEPS, f"{prefix}Iteration", *_COUNTERS)
    others = sorted(_counters(run))
    yield from (name for name in others if name.split("/")[-1] in _COUNTERS)
    # A column of steps may also hold the length of an episode or a batch.
    for name in sorted(others, key=lambda name: "step" not in name.lower()):
        values = run.numbers(name)
        changes = np.diff(values[np.isfinite(values)])
        if (changes > 0).any() and (changes >= 0).all():
            yield name


def _are_equal(run: Run, xs: Sequence[str], y: str) -> bool:
    """Whether the columns `xs` agree on the rows where `y` has a value."""
    first, *others = (run.numbers(x)[np.isfinite(run.numbers(y))] for x in xs)
    return all(np.array_equal(first, other, equal_nan=True) for other in others)


def _covers(run: Run, x: str, y: str) -> bool:
    """Whether `x` has a value wherever `y` has, but for a last row that an error cut short."""
    if x not in run.columns:
        return False
    has_x = np.isfinite(run.numbers(x)[np.isfinite(run.numbers(y))])
    return bool(has_x[: max(len(has_x) - 1, 1)].all())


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
    rows = np.flatnonzero(np.isfinite(xs))
    xs, ys, is_logged = xs[rows], ys[rows], is_logged[rows]
    if not np.isfinite(ys).any():
        return xs[:0], ys[:0]
    # A run that resumes from a checkpoint logs some steps again, and the later rows count, even
    # where they have no value. A row that only repeats x may hold other columns of the same step,
    # or, in another library's log, one more episode.
    counter = x.split("/")[-1] if x else ROW
    replaces = (is_logged & (counter in (_STEPS, *_COUNTERS))) | np.append(False, np.diff(xs) < 0)
    later = np.minimum.accumulate(np.where(replaces, xs, np.inf)[::-1])[-2::-1]
    is_kept = xs < np.append(later, np.inf)
    drawn = is_kept & np.isfinite(ys)
    points, groups, counts = np.unique(xs[drawn], return_inverse=True, return_counts=True)
    if len(points) < np.isfinite(ys).sum():
        _check_one_experiment(run, counter, rows, xs, is_kept)
    if (np.isfinite(ys) & ~is_kept).any():
        warnings.warn(
            f"{run.name}: {counter} repeats or goes back, as after resuming, so only the later "
            f"rows are drawn. To see all, give --x {ROW}.",
            stacklevel=2,
        )
    xs, ys = points, np.bincount(groups, ys[drawn]) / counts
    if not len(xs):
        return xs, ys
    window = np.ones(min(smooth, len(ys)))
    return xs, np.convolve(ys, window)[: len(ys)] / np.minimum(np.arange(len(ys)) + 1, smooth)


def _check_one_experiment(
    run: Run, counter: str, rows: np.ndarray, xs: np.ndarray, is_kept: np.ndarray
) -> None:
    """Refuse to let the rows of one task or algorithm replace or join those of another."""
    for name in run.named(_EXPERIMENTS):
        labels = np.array(_labels(run.columns[name]), object)[rows]
        kinds = sorted(set(labels))
        if len(set(zip(labels, xs))) > len(set(xs)) or len(set(labels[is_kept])) < len(kinds):
            raise ValueError(
                f"{run.name} repeats its {counter} for several values of {name!r}, such as "
                f"{kinds[0]!r} and {kinds[1]!r}. Give each a log of its own, or give --x {ROW}."
            )
