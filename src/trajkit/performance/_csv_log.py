"""A dowel output that writes a CSV file, and keeps it readable after a kill."""

from __future__ import annotations

import contextlib
import csv
import functools
import itertools
import math
import os
import re
import shutil
import warnings
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from dowel import LogOutput, TabularInput

from trajkit._state import State, Stateful, publish
from trajkit._util.files import atomic_write, sync
from trajkit._util.locks import Lock
from trajkit.performance import _file_lock as file_lock
from trajkit.performance._csv_cells import to_cell, unguard
from trajkit.performance._row_values import as_scalar, is_scalar
from trajkit.performance._statistics import as_text

_QUOTED = re.compile(rb'"[^"]*"')
_LOCK = Lock()  # one for all outputs, since several may write to one file


class LogPosition(NamedTuple):
    """A log's position. Its fields are keys of a row writer's state."""

    n_rows: int
    n_columns: int
    checksum: int  # of those rows, whatever columns are added later
    first_row: int | None = None  # its checksum, if known


class CsvOutput(Stateful, LogOutput):
    """A dowel output that adds a row to a UTF-8 CSV file for each `logger.log(tabular)`.

    Columns are in first-seen order, and a row is blank where it lacks a key. An existing log is
    continued. Each row is written at once, and a new column replaces the file atomically, so a
    killed process can damage only its last row; that row is moved aside on resuming.
    From its first row until `close`, this process locks the file. Writing a row from any other
    process, a forked child included, raises RuntimeError there. Windows and some file systems have
    no such lock.

    Arrays and tensors of one element are written as numbers. Text that would be run as a formula
    or misread gets a leading apostrophe, which `read_log` removes.

    Args:
        path: The file. Missing directories are made.

    Raises:
        ValueError: The file exists and is not a plain CSV log. It is left as it is.
    """

    _NOT_STORED = ("_path", "_names", "_n_rows", "_sums", "_stamp")
    _names: list[str]
    _n_rows: int
    _sums: tuple[int, int | None]  # the checksums of all rows, and of the first
    _stamp: tuple[int, ...] | None  # tells the file as this output left it from any other

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Resolved, so that neither a change of directory nor a link misleads the replacement.
        self._path = Path(path).resolve()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with _LOCK:
            # What looks like a killed writer's leftovers may be a live one's work in progress.
            if self._scan(repair=False) and file_lock.acquire(self._path, self):
                try:
                    self._scan(repair=True)
                finally:
                    self.close()

    @property
    def types_accepted(self) -> tuple[type, ...]:
        """The types that dowel's logger sends to this output: only tables."""
        return (TabularInput,)

    def record(self, data: TabularInput, prefix: str = "") -> None:
        """Add a row with the table's numbers and text. Other values are left to other outputs."""
        if not isinstance(data, TabularInput):
            raise ValueError(f"CsvOutput takes dowel.tabular, but got a {type(data).__name__}")
        cells = {}
        for key, value in data.as_dict.copy().items():
            if is_scalar(value := as_scalar(value)):
                cells[encodable(key)] = _format(value)
                data.mark(key)
        if not cells:
            return
        with _LOCK:
            self._claim()
            names = list(dict.fromkeys([*self._names, *cells]))
            row = _line(cells.get(name, "") for name in names)
            if names == self._names:
                with self._path.open("ab") as file:
                    file.write(row)
            else:
                self._replace(names, itertools.chain(self._rows(), [row]))
            self._names = names
            self._count(row)
            self._stamp = self._current_stamp()

    def close(self) -> None:
        """Let other processes write to the file."""
        if hasattr(self, "_path"):  # dowel also closes an output whose constructor failed
            with _LOCK:
                file_lock.release(self._path, self)

    @property
    def _spare(self) -> Path:
        """A fixed temporary name, so that resuming can remove what a killed writer left."""
        return self._path.with_name(f".{self._path.name}.tmp")

    def _to_state(self) -> State:
        return {"path": os.fspath(self._path)}

    def _from_state(self, state: State) -> None:
        self._path, self._stamp = Path(state["path"]), ()  # no file's, so it is scanned when used

    def _position(self) -> LogPosition:
        """Where the log is now. Its rows are synced, so that no checkpoint gets ahead of them."""
        with _LOCK:
            if self._stamp != self._current_stamp():
                self._scan(repair=False)
            with self._path.open("ab") as file:
                sync(file)
            return LogPosition(self._n_rows, len(self._names), *self._sums)

    def _begins_with(self, position: LogPosition) -> bool:
        """Whether the log has the rows that it had at `position`."""
        n_rows = position.n_rows
        return n_rows <= self._n_rows and self._checksum(n_rows) == position.checksum

    def _rewind(self, position: LogPosition) -> None:
        """Move the rows after `position` to a file beside the log."""
        with _LOCK:
            self._claim()
            if self._n_rows < position.n_rows and (
                not self._n_rows or position.first_row in (None, self._sums[1])
            ):
                warnings.warn(
                    f"{self._path} has {self._n_rows} rows, but had {position.n_rows} at the "
                    "checkpoint. The log goes on without the others.",
                    stacklevel=6,
                )
            elif not self._begins_with(position):
                raise ValueError(
                    f"Cannot resume {self._path}: its first {position.n_rows} rows are not those "
                    "that it had at the checkpoint. Give that run's directory or a new one, or "
                    "leave out resume=."
                )
            elif self._n_rows > position.n_rows:
                self._move_rows(position, self._discarded(position.n_rows, self._sums[0]))

    def _move_rows(self, position: LogPosition, aside: Path) -> None:
        """Move those after `position` of a log that this process has claimed."""
        with _LOCK:
            self._keep(itertools.islice(self._rows(), position.n_rows, None), aside)
            kept = itertools.islice(self._rows(), position.n_rows)
            self._replace(self._names[: position.n_columns], kept)
            self._scan(repair=True)

    def _discarded(self, n_rows: int, checksum: int) -> Path:
        """Named by content, so that a kill in the middle of a move leads to no second copy."""
        return self._path.with_stem(f"{self._path.stem}.discarded-{n_rows}-{checksum:08x}")

    def _keep(self, rows: Iterable[bytes], aside: Path) -> None:
        """Write rows to another file, with the log's header and permissions."""
        with atomic_write(aside, overwrite=False, temporary=self._spare) as file:
            with contextlib.suppress(PermissionError):  # a file system without permissions
                shutil.copymode(self._path, self._spare)
            file.write(_line(map(to_cell, self._names)))
            file.writelines(rows)

    def _numbers(self, name: str) -> Iterator[float]:
        """The finite numbers in a column."""
        if name in self._names:
            index = self._names.index(name)
            for row in self._rows():
                cells = _QUOTED.sub(lambda text: text[0][1:-1].replace(b",", b";"), row).split(b",")
                with contextlib.suppress(IndexError, ValueError):
                    yield from filter(math.isfinite, [float(cells[index])])

    def _count(self, row: bytes) -> None:
        checksum = _add_to_checksum(self._sums[0], row)
        self._sums = checksum, self._sums[1] if self._n_rows else checksum
        self._n_rows += 1

    def _claim(self) -> None:
        """Make the file this process's, and catch up with it."""
        if not file_lock.acquire(self._path, self):
            raise RuntimeError(
                f"Another process is writing to {self._path}. Give each process a log of its "
                "own, or write rows in one process only."
            )
        if self._stamp != self._current_stamp():  # another writer came between, or a write failed
            self._scan(repair=True)

    def _rows(self) -> Iterator[bytes]:
        with self._path.open("rb") as file:
            yield from filter(bytes.strip, itertools.islice(_records(file), 1, None))

    def _checksum(self, n_rows: int) -> int:
        return functools.reduce(_add_to_checksum, itertools.islice(self._rows(), n_rows), 0)

    def _current_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _scan(self, *, repair: bool) -> bool:
        """Learn the file's columns and rows. Returns whether a killed writer left it unfinished."""
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"{self._path} is not a file. Give CsvOutput the path of a CSV file.")
        stamp, is_torn = self._current_stamp(), False
        self._n_rows, self._sums, self._stamp = 0, (0, None), ()
        with self._path.open("a+b") as file:
            file.seek(0)
            records = _records(file)
            header = next(records, b"")
            names = self._names = self._read_header(header)
            size = len(header)
            for record in records:
                if not record.endswith(b"\n") or record.count(b'"') % 2:
                    self._check_torn(record, len(names), self._n_rows + 1)
                    is_torn = True
                    if repair:
                        # Even with all its cells, it may end in the middle of a number.
                        aside = self._discarded(self._n_rows, zlib.crc32(record))
                        self._keep([record], aside)
                        message = f"Moved the unfinished last row of {self._path} to {aside.name}"
                        warnings.warn(message, stacklevel=3)
                        file.truncate(size)
                    break
                if _width(record) > len(names):
                    self._refuse(
                        f"row {self._n_rows + 1} has more cells than the first line has names"
                    )
                size += len(record)
                if record.strip():
                    self._count(record)
            if names and not header.endswith(b"\n"):
                is_torn = True
                if repair:
                    file.write(b"\n")
        is_unfinished = is_torn or self._spare.exists()
        self._stamp = None if is_unfinished else stamp
        if repair:
            self._spare.unlink(missing_ok=True)
            self._stamp = self._current_stamp()
        return is_unfinished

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

    def _replace(self, names: list[str], rows: Iterable[bytes]) -> None:
        """Replace the file with one that has the columns `names`. Only blank cells are cut off."""
        with file_lock.replacing(self._path, self._spare) as new:
            if names:
                new.write(_line(map(to_cell, names)))
            for row in rows:
                filled = row.rstrip(b",\r\n")
                new.write((filled + b"," * (len(names) - _width(filled)) or b'""') + b"\n")


def _add_to_checksum(checksum: int, row: bytes) -> int:
    return zlib.crc32(row.rstrip(b",\r\n") + b"\n", checksum)


def _format(value: object) -> str:
    if isinstance(value, str | bytes):
        return to_cell(as_text(value))
    return "" if value is None else str(value)


def encodable(text: str) -> str:
    """`text` with NULs and lone surrogates, which CSV readers refuse, spelled out."""
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()


def _line(cells: Iterable[str]) -> bytes:
    return (encodable(",".join(cells) or '""') + "\n").encode()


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


publish(__name__)
