"""A dowel output that writes a CSV file and keeps it whole."""

from __future__ import annotations

import csv
import enum
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np
from dowel import LogOutput, TabularInput

from trajkit._util.files import atomic_write
from trajkit.data._shared import columns
from trajkit.performance._csv_cells import to_cell, unguard
from trajkit.performance._statistics import as_text

_QUOTED = re.compile(rb'"[^"]*"')


class CsvOutput(LogOutput):
    """A dowel output that adds a row to a UTF-8 CSV file for each `logger.log(tabular)`.

    Columns are in first-seen order, and a row is blank where it lacks a key. An existing log is
    continued. Each row is written at once, and a new column replaces the file atomically, so a
    killed process can tear only its last row; that row is dropped, with a warning, on resuming.
    One process at a time may write to a file.

    0-d arrays and tensors are written as numbers. Text that a spreadsheet would run as a formula
    gets a leading apostrophe, which `read_log` removes.

    Args:
        path: The file. Missing directories are made.

    Raises:
        ValueError: The file exists and is not a plain CSV log. It is left as it is.
    """

    _names: list[str]
    _n_rows: int
    _stamp: tuple[int, ...] | None  # tells the file as this output left it from any other

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Resolved, so that neither a change of directory nor a link misleads the replacement.
        self._path = Path(path).resolve()
        # A fixed temporary name, so that resuming can remove what a killed writer left.
        self._spare = self._path.with_name(f".{self._path.name}.tmp")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._resume()

    @property
    def types_accepted(self) -> tuple[type, ...]:
        """What the logger sends here: tables alone."""
        return (TabularInput,)

    def record(self, data: TabularInput, prefix: str = "") -> None:
        """Add a row with the table's numbers and text. Other values are left to other outputs."""
        if not isinstance(data, TabularInput):
            raise ValueError(f"CsvOutput takes dowel.tabular, but got a {type(data).__name__}")
        cells = {}
        for key, value in data.as_dict.items():
            value = as_scalar(value)
            if value is None or np.isscalar(value):
                cells[_encodable(key)] = _format(value)
                data.mark(key)
        if not cells:
            return
        if self._stamp != self._current_stamp():  # another writer came between, or a write failed
            self._resume()
        names = list(dict.fromkeys([*self._names, *cells]))
        row = _line(cells.get(name, "") for name in names)
        if names == self._names:
            with self._path.open("ab") as file:
                file.write(row)
        else:
            self._widen(names, row)
        self._names = names
        self._n_rows += 1
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _resume(self) -> None:
        """Learn the file's columns, and clear up after a killed writer."""
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self._path} is not a file. Give CsvOutput the path of a CSV file.")
        with self._path.open("a+b") as file:
            file.seek(0)
            records = _records(file)
            header = next(records, b"")
            names = self._read_header(header)
            size, n_rows = len(header), 0
            for record in records:
                if not record.endswith(b"\n") or record.count(b'"') % 2:
                    self._check_torn(record, len(names), n_rows + 1)
                    warnings.warn(
                        f"Dropped the unfinished last row of {self._path}: {record!r}", stacklevel=3
                    )
                    file.truncate(size)
                    break
                if _width(record) > len(names):
                    self._refuse(f"row {n_rows + 1} has more cells than the first line has names")
                size += len(record)
                n_rows += bool(record.strip())
            if names and not header.endswith(b"\n"):
                file.write(b"\n")
        self._spare.unlink(missing_ok=True)
        self._names = names
        self._n_rows = n_rows
        self._stamp = self._current_stamp()

    def _read_header(self, header: bytes) -> list[str]:
        try:
            names = [unguard(name) for name in next(csv.reader([header.decode("utf-8-sig")]), [])]
        except (UnicodeDecodeError, csv.Error):
            self._refuse("it is not CSV text in UTF-8")
        if len(names) == 1 and re.search(rb"[;\t]", _QUOTED.sub(b"", header)):
            self._refuse("it is not separated by commas")
        if len(set(names)) < len(names) or header.count(b'"') % 2:
            self._refuse("its first line is not a list of distinct column names")
        return names

    def _check_torn(self, record: bytes, width: int, number: int) -> None:
        """Refuse to take many rows for one, as a stray quote would make them seem."""
        if any(_width(line) == width for line in record.split(b"\n")[1:-1]):
            self._refuse(f"row {number} opens a quote that never closes")

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"Cannot continue the log {self._path}: {reason}. Log to another file, or save this "
            "one as comma-separated UTF-8 with the column names on its first line."
        ) from None

    def _widen(self, names: list[str], row: bytes) -> None:
        """Replace the file with one that has the columns `names`, and `row` at its end."""
        with atomic_write(self._path, temporary=self._spare) as new, self._path.open("rb") as old:
            new.write(_line(map(to_cell, names)))
            records = _records(old)
            next(records, None)
            for record in filter(bytes.strip, records):
                new.write(record.rstrip(b"\r\n") + b"," * (len(names) - _width(record)) + b"\n")
            new.write(row)


def as_scalar(value: object) -> object:
    """The number or text in a 0-d array, a 0-d tensor or an enum; anything else as it is."""
    if isinstance(value, enum.Enum):
        return value.value
    if getattr(value, "ndim", None) == 0:
        return columns.as_array(value)[()]
    return value


def _format(value: object) -> str:
    if isinstance(value, str | bytes):
        return to_cell(as_text(value))
    return "" if value is None else str(value)


def _encodable(text: str) -> str:
    """`text` with NULs and lone surrogates, which CSV readers refuse, spelled out."""
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()


def _line(cells: Iterable[str]) -> bytes:
    return (_encodable(",".join(cells) or '""') + "\n").encode()


def _records(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The rows, byte for byte. The csv module would not tell where each ends, or if it does."""
    pending: list[bytes] = []
    quotes = 0
    for line in lines:
        pending.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0:
            yield b"".join(pending)
            pending.clear()
    if pending:
        yield b"".join(pending)


def _width(record: bytes) -> int:
    return _QUOTED.sub(b"", record).count(b",") + 1
