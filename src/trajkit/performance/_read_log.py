"""Reading a log back as columns."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from trajkit.performance._csv_cells import MARKS, is_number, to_number, to_numbers, to_text
from trajkit.performance._csv_rows import Table, read_csv, read_text, warn
from trajkit.performance._curves import Run
from trajkit.performance._find_logs import MONITORS, files_of_run
from trajkit.performance._json_rows import read_json

_ONLY_PYTHON_WRITES = re.compile(r"-?(\d+\.0|0\.0*[1-9]\d{15,}|(?=.{17})[1-9]\d*\.\d+)")
_SAY_WHICH = "Give decimal='.' or decimal=',' (to trajkit plot, --decimal)."


def read_log(
    path: str | os.PathLike[str], *, decimal: str | None = None, encoding: str | None = None
) -> dict[str, np.ndarray]:
    """Read a log: CSV, as written or as a spreadsheet saved it, or JSON lines.

    The delimiter may be a comma, a semicolon, a tab or a bar, and numbers may have a decimal comma,
    thousands separators or a percent sign. Titles, units and blank rows are passed over, and logs
    that were pasted end to end are joined. An unfinished last row, and totals or notes below the
    numbers, are left out with a warning.

    Args:
        path: The file, or a directory with a `progress.csv`, a `metrics.jsonl` or the monitor
            files of Stable-Baselines3, whose episodes are joined in the order that they ended.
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
    if not os.path.isdir(path):
        return _read_file(Path(path), decimal, encoding)[0]
    files = files_of_run(Path(path))
    logs = [_read_file(file, decimal, encoding) for file in files]
    return _join_monitors(str(path), logs) if files[0].match(MONITORS) else logs[0][0]


def _read_file(path: Path, decimal: str | None, encoding: str | None) -> tuple[Run, str]:
    """The log, and its text."""
    try:
        text = read_text(path, encoding)
        if table := read_json(text, path):
            decimal = "."
        table = table or read_csv(text, path)
        readings = {
            mark: {name: to_numbers(cells, mark) for name, cells in table.columns.items()}
            for mark in ([decimal] if decimal else MARKS)
        }
        mark = decimal or _find_mark(table, readings["."], readings[","])
    except ValueError as error:
        raise ValueError(f"Cannot read the log {path}: {error}") from None
    if not decimal and "\r" not in text:
        readings[mark] |= dict.fromkeys(_lists_from_python(table))
    columns = {
        name: _text_column(path, table, name, mark) if numbers is None else numbers
        for name, numbers in readings[mark].items()
    }
    filled = {
        name: np.array([bool(cell.strip()) for cell in table.columns[name]])
        for name, numbers in readings[mark].items()
        if numbers is not None and not np.isfinite(numbers).all()
    }
    return Run(str(path), columns, filled), text


def _join_monitors(name: str, logs: list[tuple[Run, str]]) -> Run:
    """Each file counts its time `t` from the `t_start` in its first line."""
    starts = []
    for run, text in logs:
        start = re.match(r'#\{.*"t_start": *([0-9.]+)', text)
        if not start or "t" not in run.columns:
            raise ValueError(
                f"{run.name} lacks the t_start or the column t of a monitor file. Name the log's "
                "file itself."
            )
        starts.append(float(start[1]))
    runs = [run for run, _ in logs]
    times = [run.numbers("t") + (start - min(starts)) for run, start in zip(runs, starts)]
    order = np.concatenate(times).argsort(kind="stable")
    columns = {
        key: np.concatenate([run.columns.get(key, own * np.nan) for run, own in zip(runs, times)])
        for key in dict.fromkeys(key for run in runs for key in run.columns)
    }
    columns["t"] = np.concatenate(times)
    return Run(name, {key: column[order] for key, column in columns.items()})


def _lists_from_python(table: Table) -> list[str]:
    """The columns with text such as "256,256", if no spreadsheet can have grouped those digits.

    Python groups none, and a spreadsheet would have respelt `200.0`, or a number of 17 digits.
    """
    names = [
        name
        for name, cells in table.columns.items()
        if "," in (joined := "".join(cells)) and joined.replace(",", "").isdecimal()
        if name != "TotalEnvSteps"
    ]
    if not names or table.delimiter != ",":
        return []
    cells = (cell for cells in table.columns.values() for cell in cells)
    return names if any(map(_ONLY_PYTHON_WRITES.fullmatch, cells)) else []


def _text_column(path: Path, table: Table, name: str, mark: str) -> np.ndarray:
    cells = table.columns[name]
    text_rows = [row for row, cell in enumerate(cells) if to_number(cell, mark) is None]
    if text_rows and 2 * len(text_rows) < sum(map(bool, cells)):
        warn(
            path, f"{_where(table, name, text_rows[0])} is no number, so its column is read as text"
        )
    return np.array(list(map(to_text, cells)), object)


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
