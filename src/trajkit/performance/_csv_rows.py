"""Finding the table in a CSV file that may have been through a spreadsheet."""

from __future__ import annotations

import codecs
import csv
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from trajkit.performance._csv_cells import is_missing, is_number, to_text, unguard
from trajkit.performance._find_logs import IS_EVENTS

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""

_DELIMITERS = ",;\t|"
_SAMPLE = 40  # rows in which to look for the delimiter and the column names
_HINT = re.compile(r'"?sep=(.)"?[,;\t ]*(?=[\r\n])', re.IGNORECASE)
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean|median|min|max):?", re.IGNORECASE)
_UNIT = re.compile(r"[-\u2013\u2014%#]|\(.*\)|\[.*\]|(\w*/|m)?s|sec(onds)?|count", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Table:
    """The cells of each column as text, and the line on which each row starts."""

    columns: dict[str, list[str]]
    lines: list[int]
    delimiter: str


def read_text(path: Path, encoding: str | None) -> str:
    """Raises ValueError, without the path, if the file is not text."""
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is a workbook or an archive. Save or unpack it as CSV.")
    if b"\x1a\x0dbrain.Event:" in data[:64] or ".tfevents." in path.name:
        raise ValueError(f"its {IS_EVENTS}")
    text = _to_text(data, encoding, path).lstrip("\ufeff").rstrip("\0\x1a")
    if re.match("\0?([^\0]\0){3}", text):
        raise ValueError("it is not CSV text in UTF-8. Give its encoding, which may be UTF-16.")
    if "\0" in text:
        line = len(text[: text.index("\0") + 1].splitlines())
        raise ValueError(f"line {line} has a NUL character, which is not CSV text. Remove it.")
    return text


def read_csv(text: str, path: Path) -> Table:
    """Raises ValueError, without the path, where the text is no table or is ambiguous."""
    limit = csv.field_size_limit(max(csv.field_size_limit(), min(len(text) + 8, 2**31 - 1)))
    try:
        return _parse(text, path)
    finally:
        csv.field_size_limit(limit)


def _to_text(data: bytes, encoding: str | None, path: Path) -> str:
    """The text, less a last character that a kill tore, which incremental decoders pass over."""
    if len(data) < 4 and data[:2] in (b"", b"\xef\xbb", b"\xff\xfe", b"\xfe\xff"):
        return ""  # no room for a character after the byte order mark
    if encoding:
        try:
            return codecs.getincrementaldecoder(encoding)().decode(data)
        except LookupError:
            raise ValueError(f"there is no encoding {encoding!r}") from None

    from bs4 import UnicodeDammit

    class Decoded(UnicodeDammit):
        def _to_unicode(self, data: bytes, encoding: str, errors: str = "strict") -> str:
            return codecs.getincrementaldecoder(encoding)(errors).decode(data)

    decoded = Decoded(data, user_encodings=["utf-8", "windows-1252"])
    if len(decoded.tried_encodings) > 1:
        used = str(decoded.original_encoding).title()
        warn(path, f"not UTF-8, so read as {used}. If names look wrong, give its encoding.")
    return str(decoded.unicode_markup)


def _parse(text: str, path: Path) -> Table:
    if text.startswith("#{"):  # a monitor file's settings
        text = re.sub("[^\r\n]*", "", text, count=1)
    if hint := _HINT.match(text):  # Excel's way to name the delimiter
        text, delimiter = text[hint.end() :], hint[1]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate))
    rows = _trimmed(_whole_records(text, delimiter, path))
    if not rows:
        return Table({}, [], delimiter)
    start = _find_header(rows[:_SAMPLE])
    if start is None or _is_unsplit_numbers(rows[start][1]):
        raise ValueError(f"line {rows[0][0]} has numbers, where the column names were expected")
    line, names = rows[start]
    if 1 < len(names) <= max((len(_filled(cells)) for _, cells in rows[:start]), default=0):
        warn(path, f"took line {line} for the column names, and left out what is above it")
    if _has_units(rows[start : start + _SAMPLE]):
        del rows[start + 1]
    return Table(*_by_column(rows[start], _without_footer(rows[start:], path)), delimiter)


def warn(path: Path, message: str) -> None:
    warnings.warn(f"{path}: {message}", stacklevel=2)


def _records(text: str, delimiter: str) -> Iterator[Row]:
    # Spaces are padding if the first delimiters all have one, and else they are part of the text.
    first_line = next((line for line in text[:4096].splitlines() if delimiter in line), "")
    is_padded = first_line.count(delimiter) == first_line.count(delimiter + " ") > 0
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=is_padded)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} cannot be read: {error}") from None


def _whole_records(text: str, delimiter: str, path: Path) -> list[Row]:
    """The records, less a last one that a killed writer left unfinished."""
    # An added line comes out as a record of its own, unless a quote is still open.
    *records, (line, last) = _records(text + "\nend", delimiter)
    width = next((len(cells) for _, cells in reversed(records[:-1]) if cells), 0)
    if last != ["end"]:
        if not records or any(
            part.count(delimiter) + 1 >= len(records[-1][1]) for part in last[-1].split("\n")[1:-1]
        ):
            raise ValueError(f"line {line} opens a quote that never closes")
        warn(path, f"left out line {line}, which is unfinished")
    elif width and not text.endswith(("\n", "\r")) and "".join(records[-1][1]).strip():
        line, cells = records[-1]
        if len(cells) < width:
            warn(path, f"left out line {line}, which is unfinished")
            records.pop()
        else:
            warn(path, f"line {line} has no line break, so its last value may be cut short")
    return records


def _trimmed(records: Iterable[Row]) -> list[Row]:
    """The rows that are not blank, each up to its last cell that is not."""
    rows = []
    for line, cells in records:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            rows.append((line, cells))
    return rows


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def _fit(text: str, delimiter: str) -> tuple[int, int]:
    """How well a delimiter suits the first rows: the numbers under names, then the names."""
    try:
        rows = _trimmed(itertools.islice(_records(text, delimiter), _SAMPLE))
    except ValueError:
        return 0, 0
    start = _find_header(rows)
    if start is None:
        return 0, 0
    width = len(rows[start][1])
    fitting = [cells for _, cells in rows[start + 1 :] if len(cells) <= width]
    return sum(map(is_number, itertools.chain(*fitting))), width


def _find_header(rows: list[Row]) -> int | None:
    """Which row has the column names: the fullest row of text above the numbers."""
    start, most = None, 0
    for index, (_, cells) in enumerate(rows):
        n_filled, n_numbers = len(_filled(cells)), sum(map(is_number, cells))
        if n_numbers == 0 or (index == 0 and 2 * n_numbers <= n_filled):
            is_units = start == index - 1 and any(map(_UNIT.fullmatch, _filled(cells)))
            if n_filled > most or (
                n_filled == most and not is_units and _heads_numbers(rows[index:])
            ):
                start, most = index, n_filled
        elif n_numbers > 1:
            break
    return start


def _is_unsplit_numbers(cells: list[str]) -> bool:
    """Where no row has names, a wrong delimiter fits best: it leaves a row whole, as text."""
    return len(cells) == 1 and all(map(is_number, re.split(f"[{_DELIMITERS}]", cells[0])))


def _heads_numbers(rows: list[Row]) -> bool:
    """Whether the first row has text above a number that is directly below it."""
    return len(rows) > 1 and any(
        above.strip() and is_number(below) for above, below in zip(rows[0][1], rows[1][1])
    )


def _has_units(rows: list[Row]) -> bool:
    """Whether the row under the header has no number, and has words in columns of numbers."""
    if len(rows) < 3 or not all(is_missing(cell) or not is_number(cell) for cell in rows[1][1]):
        return False
    below = itertools.zip_longest(*(cells for _, cells in rows[2:]), fillvalue="")
    words = [
        word.strip()
        for word, cells in zip(rows[1][1], map(_filled, below))
        if not is_missing(word) and all(map(is_number, cells)) and not all(map(is_missing, cells))
    ]
    return len(words) > 1 or any(map(_UNIT.fullmatch, words))


def _without_footer(rows: list[Row], path: Path) -> list[Row]:
    """The rows below the header, less the totals and notes that were added under numbers."""
    (_, header), *body = rows
    while len(body) > 1:
        line, cells = body[-1]
        filled = _filled(cells)
        position = next(index for index, cell in enumerate(cells) if cell.strip())
        above = _filled([row[position] for _, row in body[:_SAMPLE] if position < len(row)])
        is_label = len(filled) == 1 < len(header) or _SUMMARY.fullmatch(filled[0])
        if not is_label or is_number(filled[0]) or not is_number(above[0] if above else ""):
            break
        warn(path, f"left out line {line}, which starts with {filled[0]!r} under numbers")
        body.pop()
    return body


def _names(line: int, cells: list[str]) -> list[str]:
    names = list(map(to_text, cells))
    if len(set(_filled(names))) < len(_filled(names)):
        names = list(map(unguard, cells))  # it may be spaces that tell them apart
    names = [name or f"Column {index + 1}" for index, name in enumerate(names)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"line {line} has two columns named {twice!r}. Rename one.")
    return names


def _by_column(header: Row, body: list[Row]) -> tuple[dict[str, list[str]], list[int]]:
    """Logs that were pasted end to end repeat their header, with the columns in any order."""
    sections: list[tuple[Row, list[Row]]] = [(header, [])]
    known = set(_filled(header[1]))
    for line, cells in body:
        if not known.isdisjoint(cells) and 2 * len(known.intersection(cells)) > len(known):
            sections.append(((line, cells), []))
        else:
            sections[-1][1].append((line, cells))

    columns: dict[str, list[str]] = {}
    lines: list[int] = []
    for (header_line, given), rows in sections:
        names = _names(header_line, given)
        for line, cells in rows:
            if len(cells) > len(names):
                raise ValueError(
                    f"line {line} has {len(cells)} cells, but line {header_line} names only "
                    f"{len(names)} columns. Name the others, or remove them."
                )
        padded = [cells + [""] * (len(names) - len(cells)) for _, cells in rows]
        for name, label, *values in zip(names, given, *padded):
            if label.strip() or any(map(str.strip, values)):  # else a spreadsheet's margin
                columns.setdefault(name, [""] * len(lines)).extend(values)
        lines += [line for line, _ in rows]
        for values in columns.values():
            values += [""] * (len(lines) - len(values))
    return columns, lines
