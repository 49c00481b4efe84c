"""Which episodes are shown in full."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from trajkit._view.table import Table

_MOST_SHOWN = 200
_MOST_AGENTS_APART = 4

Choice = dict[tuple[int, int], str]
"""From the position of an agent and a row of its table to why that episode is shown."""


def check_numbers(episodes: Iterable[int] | None) -> list[int] | None:
    """The argument `episodes`, before any data is read."""
    if episodes is None:
        return None
    if not isinstance(episodes, Iterable):  # 3 could be a count or a number
        raise TypeError(f"episodes must be a list of numbers, as in [0, 7], not {episodes!r:.60}")
    numbers = list(itertools.islice(episodes, _MOST_SHOWN + 1))
    for number in numbers:
        if isinstance(number, bool | np.bool_) or not hasattr(number, "__index__"):
            raise TypeError(f"episodes must be numbers, such as [0, 7], but got {number!r:.60}")
    check_fits(len(numbers))
    return list(map(int, numbers))


def check_fits(count: int) -> None:
    if count > _MOST_SHOWN:
        raise ValueError(f"A page shows at most {_MOST_SHOWN} episodes in full. Choose fewer.")


def by_number(numbers: Sequence[np.ndarray], wanted: Sequence[int]) -> Choice:
    """Those episodes of each agent that has them. `numbers` name each table's rows."""
    choice: Choice = {}
    for number in wanted:
        found = [
            (agent, int(row))
            for agent, own in enumerate(numbers)
            for row in np.flatnonzero(own == (number if number >= 0 else own[-1] + 1 + number))
        ]
        if not found:
            last = max(own[-1] for own in numbers)
            raise ValueError(f"There is no episode {number}. The last is {last}.")
        choice |= dict.fromkeys(found, "chosen")
    return choice


def by_return(tables: Sequence[Table], worst: int | None, best: int | None) -> Choice:
    """The worst, median and best, and the first with a bad value. Or only as many as are given.

    A few agents are ranked apart, since their returns need not be comparable.
    """
    agents = list(range(len(tables)))
    groups = [[agent] for agent in agents] if len(tables) <= _MOST_AGENTS_APART else [agents]
    is_default, few = worst is None and best is None, 3 if len(groups) == 1 else 2
    counts = (few, few, few) if is_default else (worst or 0, 0, best or 0)
    choice: Choice = {}
    for group in groups:
        owners = np.repeat(group, [len(tables[agent]) for agent in group])
        rows = np.concatenate([np.arange(len(tables[agent])) for agent in group])
        returns, is_known, n_findings = map(np.concatenate, zip(*(_keys(tables[a]) for a in group)))
        chosen = _ranked(returns, is_known, *counts)
        if is_default and n_findings.any():
            chosen.setdefault(int(np.flatnonzero(n_findings)[0]), "bad value")
        choice |= {(int(owners[each]), int(rows[each])): why for each, why in chosen.items()}
    return choice


def _keys(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return table.returns.reshape(len(table), -1).sum(1), table.is_known, table.n_findings


def _ranked(
    returns: np.ndarray, is_known: np.ndarray, worst: int, median: int, best: int
) -> dict[int, str]:
    """Episodes whose return is unknown only fill the places that are left."""
    order, others = (
        rows[returns[rows].argsort(kind="stable")]
        for rows in (np.flatnonzero(is_known), np.flatnonzero(~is_known))
    )
    total = worst + median + best
    if len(order) and returns[order[0]] == returns[order[-1]]:
        chosen = dict.fromkeys(order[spread(len(order), total)].tolist(), "same return")
    else:
        while median and worst + best > max(2, len(order) - 1):  # too few for three of each
            worst, best = worst - 1, best - 1
        n_middle = len(order) if len(order) <= total and median else median
        middle = order[(len(order) - n_middle) // 2 :][:n_middle].tolist()
        why = dict.fromkeys(middle, "median") | dict.fromkeys(order[::-1][:best].tolist(), "best")
        why |= dict.fromkeys(order[:worst].tolist(), "worst")
        for row in why.keys() - middle:  # among ties, a win must not be called "worst"
            if returns[row] in returns[order[[0, -1]]]:
                why[row] = "worst" if returns[row] == returns[order[0]] else "best"
        chosen = {row: why[row] for row in order[np.isin(order, list(why))].tolist()}
    filling = others[spread(len(others), total - len(chosen))]
    return chosen | dict.fromkeys(filling.tolist(), "partial")


def spread(count: int, most: int) -> np.ndarray:
    """At most so many of `count` positions, evenly from the first to the last."""
    return np.linspace(0, count - 1, max(0, min(count, most))).round().astype(np.int64)
