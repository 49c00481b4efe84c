"""Drawing learning curves, a panel for each column."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trajkit.performance._aggregate import Aggregate, combine
from trajkit.performance._curves import ROW, Run, choose_x, choose_y, curve
from trajkit.performance._intervals import STATISTICS, describe_band

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.typing import ColorType

_MOST_PANELS = 200


def draw(
    groups: Mapping[str, Sequence[Run]],
    ys: Sequence[str],
    x: str | None,
    smooth: int,
    statistic: str,
    band: str,
) -> Figure:
    """A matplotlib Figure with a curve for each label in `groups`, whose runs are its seeds."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    runs = [run for group in groups.values() for run in group]
    names = choose_y(runs, ys)
    if len(names) > _MOST_PANELS:
        raise ValueError(
            f"{len(names)} columns match, and at most {_MOST_PANELS} fit in a picture. Give whole "
            f"names, such as --y {names[0]}"
        )
    for run in runs:
        if run.columns.keys().isdisjoint(names):
            raise ValueError(f"{run.name} has no column {names[0]!r}, which other logs have")

    n_columns = len(names) if len(names) <= 3 else math.ceil(math.sqrt(len(names)))
    n_rows = math.ceil(len(names) / n_columns)
    width, height = (7, 4.4) if len(names) == 1 else (3.8, 2.7)
    figure = Figure((width * n_columns, height * n_rows + 0.6), layout="constrained")
    n_points, is_partial = 0, False
    for index, y in enumerate(names):
        axes = figure.add_subplot(n_rows, n_columns, index + 1)
        x_name = choose_x(runs, y, x)
        for number, group in enumerate(groups.values()):
            curves = [curve(run, x_name, y, smooth) for run in group]
            if curves := [(xs, values) for xs, values in curves if len(xs)]:
                average = combine([[curves]], statistic, band)
                _draw_band(axes, average, len(group), _colour(number, len(groups)))
                n_points += len(average.x)
                is_partial |= bool(average.n_seeds.min() < len(group))
        _label(axes, x_name or ROW, y)
    if not n_points:
        raise ValueError(f"Nothing to draw: {names[0]!r} has no values in {runs[0].name}")

    notes = [f"moving average of {smooth} points"] if smooth > 1 else []
    if any(len(group) == 1 for group in groups.values()):
        notes.insert(0, "one seed has no interval")
    if is_partial:
        notes.append("dotted where runs are missing")
    if notes:
        figure.supxlabel("; ".join(notes), fontsize="small", color="0.35")
    title = None
    if len(runs) > len(groups):
        title = f"{STATISTICS[statistic]} over seeds; band: {describe_band(statistic, band)}"
    if any(groups) or title:
        labels = [f"{len(group)} run{'s' * (len(group) > 1)}" for group in groups.values()]
        if any(groups):
            labels = [f"{name or 'unlabelled'} ({count})" for name, count in zip(groups, labels)]
        handles = [Line2D([], [], color=_colour(n, len(groups))) for n in range(len(groups))]
        legend = figure.legend(
            handles,
            labels,
            loc="outside upper center",
            ncols=n_columns + 2,
            frameon=False,
            title=title,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _colour(number: int, count: int) -> ColorType:
    from matplotlib import colormaps

    return f"C{number}" if count <= 10 else colormaps["turbo"](number / (count - 1))


def _draw_band(axes: Axes, average: Aggregate, n_runs: int, colour: ColorType) -> None:
    x, center, low, high, _ = average
    is_full = average.n_seeds == n_runs
    marker = "o" if np.count_nonzero(is_full) == 1 or len(x) == 1 else None
    axes.plot(x, np.where(is_full, center, np.nan), color=colour, marker=marker, markersize=4)
    if not is_full.all():
        axes.plot(x, center, color=colour, linestyle=":", linewidth=1, marker=marker, markersize=2)
    if n_runs > 1 and len(x) == 1:
        axes.vlines(x, low, high, color=colour, alpha=0.3, linewidth=4)
    elif n_runs > 1:
        # The interval of the last two seeds can be huge, and must not flatten the curves.
        limits = axes.dataLim.frozen()
        axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
        axes.dataLim.set(limits)
        for end in (low, high):
            axes.update_datalim(np.stack([x, end], 1)[average.n_seeds == average.n_seeds.max()])


def _label(axes: Axes, x: str, y: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    task, _, figure = y.rpartition("/")
    # A name with two dollar signs is not mathematics.
    axes.set_title(task, fontsize="medium", parse_math=False)
    axes.set_ylabel(figure, parse_math=False)
    axes.set_xlabel(x.split("/")[-1], parse_math=False)
    if not axes.lines:
        axes.text(0.5, 0.5, "no values", ha="center", color="0.5", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if axes.get_xlim()[1] >= 10_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
