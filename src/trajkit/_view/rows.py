"""The agents' tables as the page lists them: columns of plain values, in a given room."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from trajkit._view.choice import Choice, spread
from trajkit._view.table import Table
from trajkit._view.texts import as_text, clipped, fitted, size_of

_MOST_ROWS = 200_000
_MOST_COMPONENTS = 8
_LONGEST_LABEL = 200
_NUMBERS = int, float, np.integer, np.floating


class Column(NamedTuple):
    """A number or None for each row. With `labels`, which are sorted, they are indices of those."""

    name: str
    values: list[float | None]
    labels: list[str] | None


class Rows(NamedTuple):
    """`shown` are the rows of the episodes that are shown in full, in the order of the choice."""

    columns: list[Column]
    count: int  # type: ignore[assignment]
    shown: list[int]

    def at(self, row: int) -> dict[str, str]:
        """The cells of one row that are not blank."""
        return {
            name: labels[int(value)] if labels else as_text(value)
            for name, values, labels in self.columns
            if (value := values[row]) is not None
        }


def rows_of(
    agents: Sequence[Hashable],
    tables: Sequence[Table],
    numbers: Sequence[np.ndarray],
    shown: Choice,
    room: int,
) -> Rows:
    """Thinned evenly if need be. A column that would be blank is left out."""
    parts = list(map(_cells, agents, tables, numbers))
    for (agent, row), why in shown.items():
        parts[agent]["shown"][row] = why
    cells = {
        name: np.concatenate(
            [part.get(name, np.full(len(table), np.nan)) for part, table in zip(parts, tables)]
        )
        for name in dict.fromkeys(name for part in parts for name in part)
    }
    starts = np.cumsum([0, *map(len, tables)])
    kept = np.array([starts[agent] + row for agent, row in shown], np.int64)
    count = min(int(starts[-1]), _MOST_ROWS)
    while True:
        rows = np.union1d(spread(starts[-1], count), kept)
        columns = [_column(name, values[rows], room // 4) for name, values in cells.items()]
        columns = [each for each in columns if any(value is not None for value in each.values)]
        # The page's JSON has no spaces.
        if (size := size_of(columns) - len(rows) * len(columns)) <= room:
            return Rows(columns, len(rows), rows.searchsorted(kept).tolist())
        count = int(0.9 * count * room / size)


def _cells(agent: Hashable, table: Table, numbers: np.ndarray) -> dict[str, np.ndarray]:
    """Floats with NaN for a blank, or objects with None."""

    def where(condition: np.ndarray | bool, values: np.ndarray) -> np.ndarray:
        return np.where(condition, values, np.nan)

    def labelled(codes: np.ndarray, *labels: str | None) -> np.ndarray:
        return np.array(labels, object)[codes.astype(np.int64)]

    returns = table.returns.reshape(len(table), -1)
    components = {
        f"return[{index}]": where(table.is_known, own)
        for index, own in enumerate(returns.T[:_MOST_COMPONENTS])
        if table.returns.ndim > 1
    }
    is_partial = ~table.is_known | (table.steps_here != table.lengths)
    tasks = [
        name if name is not None or task_id is None else f"Task #{as_text(task_id)}"
        for name, task_id in zip(table.tasks.tolist(), table.task_ids.tolist())
    ]
    first, last = table.first_versions, table.last_versions
    return {
        "episode": numbers.astype(np.float64),
        "agent": np.full(len(table), None if agent is None else as_text(agent), object),
        "shown": np.empty(len(table), object),
        "return": where(table.is_known, returns.sum(1)),
        **components,
        "length": where(table.is_known, table.lengths),
        "ending": labelled(1 * table.has_ending + table.terminated, "none", "timeout", "terminal"),
        "success": labelled(np.nan_to_num(table.successes, nan=2), "no", "yes", None),
        "bad values": where(table.n_findings > 0, table.n_findings),
        "score": table.scores,
        "task": np.fromiter(tasks, object, len(tasks)),
        "group": table.groups,
        "game": where(table.games >= 0, table.games),
        "policy version": where(first >= 0, first),
        "last version": where((last >= 0) & (last != first).any(), last),
        "lacks": labelled(
            2 * table.has_start + table.has_ending, "both ends", "start", "end", None
        ),
        "steps here": where(is_partial, table.steps_here),
        "reward here": where(~table.is_known, returns.sum(1)),
    }


def _column(name: str, cells: np.ndarray, room: int) -> Column:
    values = [None if isinstance(cell, float) and cell != cell else cell for cell in cells.tolist()]
    given = [cell for cell in values if cell is not None]
    if all(isinstance(cell, _NUMBERS) for cell in given) and all(abs(n) < 1e308 for n in given):
        return Column(name, [None if cell is None else _short(cell) for cell in values], None)
    texts = [None if cell is None else clipped(as_text(cell), _LONGEST_LABEL) for cell in values]
    codes = {
        text: code for code, text in enumerate(sorted({each for each in texts if each is not None}))
    }
    return Column(
        name, [None if each is None else codes[each] for each in texts], fitted(list(codes), room)
    )


def _short(number: float) -> float:
    return int(number) if abs(number) < 2**53 and number == int(number) else float(f"{number:.6g}")
