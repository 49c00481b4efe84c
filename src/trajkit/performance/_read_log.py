"""Reading a CSV log back as columns."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from trajkit.performance._csv_cells import LOG_NAME, unguard
from trajkit.performance._csv_numbers import MARKS, is_number, to_number, to_numbers
from trajkit.performance._csv_rows import Table, read_table, warn
from trajkit.performance._curves import Run

_SAY_WHICH = "Give decimal='.' or decimal=',' (to trajkit plot, --decimal)."


def read_log(
    path: str | os.PathLike[str], *, decimal: str | None = None, encoding: str | None = None
) -> dict[str, np.ndarray]:
    """Read a CSV log: trajkit's, dowel's or garage's, as written or as a spreadsheet saved it.

    Args:
        path: The file, or a directory with a `progress.csv`.
        decimal: "." or ",". By default the file's numbers decide.
        encoding: By default UTF-8, or UTF-16 after its BOM, or else Windows-1252 with a warning.

    Returns:
        A `[rows]` array for each column, in the file's order. A column whose cells are all
        numbers, True, False or missing is float64, with NaN for the missing. Any other is an
        object array of strings.

    Raises:
        ValueError: The file is not a table, or is ambiguous. The message gives the line.
    """
    return dict(read_run(path, decimal=decimal, encoding=encoding).columns)


def read_run(
    path: str | os.PathLike[str], *, decimal: str | None = None, encoding: str | None = None
) -> Run:
    """`read_log`, with what a plot needs besides."""
    if decimal not in (None, *MARKS):
        raise ValueError(f"decimal must be '.' or ',', but got {decimal!r}")
    path = Path(path, LOG_NAME) if os.path.isdir(path) else Path(path)
    try:
        table = read_table(path, encoding)
        readings = {
            mark: {name: to_numbers(cells, mark) for name, cells in table.columns.items()}
            for mark in ([decimal] if decimal else MARKS)
        }
        mark = decimal or _find_mark(table, readings["."], readings[","])
    except ValueError as error:
        raise ValueError(f"Cannot read the log {path}: {error}") from None
    columns = {
        name: _text_column(path, table, name, mark) if numbers is None else numbers
        for name, numbers in readings[mark].items()
    }
    filled = {
        name: np.array([bool(cell.strip()) for cell in table.columns[name]])
        for name, numbers in readings[mark].items()
        if numbers is not None and not np.isfinite(numbers).all()
    }
    return Run(str(path), columns, filled)


def _text_column(path: Path, table: Table, name: str, mark: str) -> np.ndarray:
    cells = table.columns[name]
    text_rows = [row for row, cell in enumerate(cells) if to_number(cell, mark) is None]
    if 2 * len(text_rows) < sum(map(bool, cells)):
        warn(
            path, f"{_where(table, name, text_rows[0])} is no number, so its column is read as text"
        )
    return np.array(list(map(unguard, cells)), object)


def _find_mark(
    table: Table, by_point: dict[str, np.ndarray | None], by_comma: dict[str, np.ndarray | None]
) -> str:
    """The decimal mark, from the cells of numeric columns that only one mark can read."""
    evidence: dict[str, str] = {}
    unclear = None
    for name, cells in table.columns.items():
        point, comma = by_point[name], by_comma[name]
        if point is not None and comma is not None:
            for row in np.flatnonzero((point != comma) & ~np.isnan(point)).tolist():
                # Between commas, a lone point is what Python wrote.
                if unclear is None and (table.delimiter != "," or "," in cells[row]):
                    unclear = f"{_where(table, name, row)} may be {point[row]:g} or {comma[row]:g}"
        elif point is not None or comma is not None or all(map(is_number, filter(None, cells))):
            for mark, other, own in ((".", ",", comma), (",", ".", point)):
                if mark not in evidence and own is None:
                    first = next(i for i, c in enumerate(cells) if to_number(c, other) is None)
                    evidence[mark] = _where(table, name, first)
    if len(evidence) == 1:
        return next(iter(evidence))
    if evidence and table.delimiter != ",":  # with commas, "64,64" beside 0.5 is just text
        raise ValueError(
            f"{evidence['.']} needs a decimal point, but {evidence[',']} needs a decimal comma. A "
            f"spreadsheet may have misread the log; if so, use the original. Or: {_SAY_WHICH}"
        )
    if unclear and not evidence:
        raise ValueError(f"{unclear}. {_SAY_WHICH}")
    return "."


def _where(table: Table, name: str, row: int) -> str:
    return f"{table.columns[name][row]!r} (line {table.lines[row]}, column {name!r})"
