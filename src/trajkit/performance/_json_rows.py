"""The table in a log of JSON lines, as Dreamer, Ray Tune and Stable-Baselines3 write."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from trajkit.performance._csv_cells import guard
from trajkit.performance._csv_rows import Table, warn

# Objects or a list of them, below any comments or code fence.
_START = re.compile(r'\s*(?:(?:#|//|```)[^\r\n]*[\r\n]\s*)*(?=(\[\s*)?\{\s*["}])')
_BETWEEN = re.compile(r"[\s,\[\]`]*")


def read_json(text: str, path: Path) -> Table | None:
    """A row for each object and a column for each key, or None if the text is not JSON."""
    if not (start := _START.match(text)):
        return None
    text = text[start.end() :].replace("\r\n", "\n").replace("\r", "\n")
    decoder, rows, lines = json.JSONDecoder(), [], []
    line, position, end = len(start[0].splitlines()) + 1, 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line, position = line + text.count("\n", position, gap.end()), gap.end()
        try:
            row, end = decoder.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError):
            if "\n" not in text[position:]:
                warn(path, f"left out line {line}, which is unfinished")
                break
            row = None
        if not isinstance(row, dict):
            raise ValueError(f"line {line} is not a JSON object. Mend it, or remove it.")
        rows.append(dict(_cells(row)))
        lines.append(line)
    names = dict.fromkeys(name for row in rows for name in row)
    return Table({name: [row.get(name, "") for row in rows] for name in names}, lines, ",")


def _cells(row: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each column's name and cell. A nested key is `outer/inner`."""
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{key}/")
        elif isinstance(value, str):
            yield prefix + key, guard(value)
        else:
            yield prefix + key, "" if value is None else json.dumps(value)
