"""dowel's global logger, borrowed for one test."""

import contextlib
import csv
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dowel

from trajkit.performance._shared import flattened


class _Table(dict):
    """`dowel.tabular`'s values, and whether any came after the last row was written."""

    pending = False

    def __setitem__(self, key: str, value: object) -> None:
        super().__setitem__(key, value)
        self.pending = True


class _Output(dowel.CsvOutput):
    """dowel's CSV output. It also takes text, which dowel would otherwise warn about."""

    def __init__(self, path: Path) -> None:
        super().__init__(os.fspath(path))
        self.messages: list[str] = []

    @property
    def types_accepted(self) -> tuple[type, ...]:
        return dowel.TabularInput, str

    def record(self, data: dowel.TabularInput | str, prefix: str = "") -> None:
        if isinstance(data, str):
            self.messages.append(prefix + data)
            return
        super().record(flattened(data), prefix)
        if isinstance(data.as_dict, _Table):
            data.as_dict.pending = False


class PerformanceLog:
    """What was logged through dowel during one test.

    Attributes:
        path: The CSV file, written by dowel's own CsvOutput.
        messages: The strings that were logged.
    """

    def __init__(self, path: Path, output: _Output, table: _Table) -> None:
        self.path = path
        self.messages = output.messages
        self._output = output
        self._table = table

    def rows(self) -> list[dict[str, Any]]:
        """Log what is pending in `dowel.tabular` as a row, clear it, and read back all rows.

        Cells are ints or floats, or else strings. Blank cells are left out.
        """
        if self._table.pending and self._table:
            dowel.logger.log(dowel.tabular)
            dowel.tabular.clear()
        self._output.dump()
        with self.path.open(newline="") as file:
            return [
                {key: _number(cell) for key, cell in row.items() if cell}
                for row in csv.DictReader(file)
            ]


def _number(cell: str) -> int | float | str:
    for parse in (int, float):
        with contextlib.suppress(ValueError):
            return parse(cell)
    return {"True": True, "False": False}.get(cell, cell)


@contextlib.contextmanager
def isolated_log(path: Path) -> Iterator[PerformanceLog]:
    """Make dowel's logger and table as new, with one CSV output, and then put them back."""
    # Code holds these two objects by name, so their contents are swapped and not the objects.
    singletons = dowel.logger, dowel.tabular
    saved = [singleton.__dict__ for singleton in singletons]
    output, table = _Output(path), _Table()
    try:
        dowel.logger.__dict__ = dowel.Logger().__dict__
        dowel.tabular.__dict__ = {**dowel.TabularInput().__dict__, "_dict": table}
        dowel.logger.add_output(output)
        yield PerformanceLog(path, output, table)
    finally:
        output.close()
        for singleton, state in zip(singletons, saved):
            singleton.__dict__ = state
