"""One curve from the logs of several seeds."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from trajkit.performance._curves import Curve, Run, choose_x, curve, split_seeds, task_columns
from trajkit.performance._intervals import check_choices, summarise
from trajkit.performance._read_log import read_run

Log: TypeAlias = str | os.PathLike[str] | Mapping[str, ArrayLike]
"""A path for `read_log`, or what that returns."""

_MANY_POINTS = 2000


class Aggregate(NamedTuple):
    """A statistic over seeds at P points. Each field is `[P]`.

    Attributes:
        x: The points, ascending.
        center: The statistic.
        low: The band's lower end. NaN where there is no interval.
        high: Its upper end.
        n_seeds: The seeds that reach each point, in the task that has fewest.
    """

    x: np.ndarray
    center: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n_seeds: np.ndarray


def aggregate(
    runs: Iterable[Log] | Mapping[str, Iterable[Log]],
    y: str,
    *,
    x: str | None = None,
    statistic: str = "mean",
    band: str = "std",
) -> Aggregate:
    """The curve that `trajkit plot` draws: a statistic of column `y` over seeds, with a band.

    Seeds are interpolated at one another's points, never past their ends. With several tasks, the
    curve has only the points that every task reaches. Those are thinned evenly to ten times the
    longest seed's number, or to 2,000 if that is more.

    Args:
        runs: A log for each seed: a path, or what `read_log` gave. One with a column `seed` may
            hold several. For tasks that were run apart, a mapping from each task to its logs.
        y: A column. Or its name after the last slash: each such column is then a task, apart
            from those under `Average/`, `TaskAverage/` and `Evaluation/`.
        x: A column, named in the same way. By default TotalEnvSteps, else Iteration, else a
            counter such as `step`, else the row.
        statistic: "mean", "median" or "iqm", the mean of the middle half. The mean weighs all
            tasks equally, and the other two pool all scores.
        band: "std", one population standard deviation either way; "minmax"; or "ci95", a 95%
            interval: Student's t for the mean, and otherwise a seeded percentile bootstrap of 2,000
            resamples, stratified by task. For the mean, a run that logs several tasks is one
            sample, and tasks that were run apart get Welch's degrees of freedom. One seed has no
            interval.
    """
    check_choices(statistic, band)
    groups = [_read_runs(logs) for logs in (runs.values() if isinstance(runs, Mapping) else [runs])]
    if not groups:
        raise ValueError("runs is empty. Give a log for each seed.")
    names = [task_columns(group, y) for group in groups]
    x_names = [[choose_x(group, name, x) for name in own] for group, own in zip(groups, names)]
    if len(kinds := {str(name).split("/")[-1] for own in x_names for name in own}) > 1:
        raise ValueError(f"The tasks' logs count different things, {sorted(kinds)}. Give x.")
    curves = [
        [[curve(run, x_name, name, 1) for run in group] for name, x_name in zip(*own)]
        for group, *own in zip(groups, names, x_names)
    ]
    result = combine(curves, statistic, band)
    if not len(result.x):
        raise ValueError(f"{y!r} has no values, or none at a point that every task reaches")
    return result


def combine(groups: Sequence[Sequence[Sequence[Curve]]], statistic: str, band: str) -> Aggregate:
    """`groups[g][t][s]` is the curve of seed s on task t. Only tasks of one group share runs."""
    x = _points([[xs for xs, _ in seeds if len(xs)] for tasks in groups for seeds in tasks])
    tables = [np.array([[_at(x, *own) for own in seeds] for seeds in tasks]) for tasks in groups]
    if statistic == "mean" and band == "ci95":
        # One run's scores on several tasks are not independent, but its mean is one sample.
        tables = [table.mean(0, keepdims=True) for table in tables]
    strata = [seeds.T for table in tables for seeds in table]
    n_seeds = np.min([np.isfinite(scores).sum(1) for scores in strata], 0)
    x, strata = x[n_seeds > 0], [scores[n_seeds > 0] for scores in strata]
    present = np.isfinite(np.concatenate(strata, 1))
    changes = np.flatnonzero((present[1:] != present[:-1]).any(1)) + 1
    figures = np.empty((3, len(x)))
    for points in filter(len, np.split(np.arange(len(x)), changes)):  # with the same seeds
        scores = [own[points][:, np.isfinite(own[points[0]])] for own in strata]
        figures[:, points] = summarise(scores, statistic, band)
    center, low, high = figures
    return Aggregate(x, center, low, high, n_seeds[n_seeds > 0])


def _points(tasks: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """The x values that all tasks reach. To keep all would cost the square of the seeds' number."""
    if not all(map(len, tasks)):
        return np.zeros(0)
    every = [xs for seeds in tasks for xs in seeds]
    first = max(min(xs[0] for xs in seeds) for seeds in tasks)
    last = min(max(xs[-1] for xs in seeds) for seeds in tasks)
    x = np.unique(np.concatenate(every))
    x = x[(first <= x) & (x <= last)]
    most = max(10 * max(map(len, every)), _MANY_POINTS)
    if len(x) <= most:
        return x
    with_all_seeds = [max(xs[0] for xs in every), min(xs[-1] for xs in every)]
    thinned = x[np.linspace(0, len(x) - 1, most).astype(np.intp)]
    return np.union1d(thinned, np.clip(with_all_seeds, first, last))


def _at(x: np.ndarray, xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    return np.interp(x, xs, ys, left=np.nan, right=np.nan) if len(xs) else np.full(len(x), np.nan)


def _read_runs(logs: Iterable[Log]) -> list[Run]:
    if isinstance(logs, str | os.PathLike | np.ndarray):
        raise TypeError("runs must be a list with a log for each seed. For one log, give [log].")
    runs = []
    for number, log in enumerate(logs):
        if isinstance(log, str | os.PathLike):
            runs.append(read_run(log))
        elif isinstance(log, Mapping):
            columns = {name: np.asarray(column) for name, column in log.items()}
            if len(shapes := {column.shape for column in columns.values()}) > 1:
                raise ValueError(f"The columns of run {number} differ in shape: {sorted(shapes)}")
            runs.append(Run(f"run {number}", columns))
        else:
            raise TypeError(
                f"Each run must be a path or a dict of columns, but got a {type(log).__name__}"
            )
    if not runs:
        raise ValueError("runs is empty. Give a log for each seed.")
    return [seed for run in runs for seed in split_seeds(run)]
