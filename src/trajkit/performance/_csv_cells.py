"""What a CSV cell means.

Numbers are read as Python and as spreadsheets spell them, with a decimal point or a decimal comma.
Text is written so that it is neither run as a formula nor read as a number.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

MARKS = (".", ",")

_MISSING = {"", "nan", "-nan", "na", "n/a", "#n/a", "#num!", "#div/0!"}
_TO_ASCII = {0x2212: "-"} | {0xFEE0 + code: chr(code) for code in range(0x21, 0x7F)}  # full-width
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_FORMATTED = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-][0-9]+)?|inf)")  # as by f"{x:.3g}"
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]')


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{grouping} \u00a0\u202f'\u2019]\d{{3}})+|\d*"
    return re.compile(rf"([+-]?)({whole})(?:[{mark}](\d*))?(e[+-]?\d+)?([ \u00a0\u202f]?%)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def to_number(cell: str, mark: str) -> float | None:
    """The cell's value if `mark` is the decimal mark: NaN if it is missing, None if it is text."""
    text = (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip().lower()
    if text in _MISSING:
        return math.nan
    if text in _WORDS:
        return _WORDS[text]
    if text.startswith("(") and text.endswith(")"):  # a spreadsheet's formats for negatives
        text = "-" + text[1:-1]
    elif text.endswith("-"):
        text = "-" + text[:-1]
    match = _PATTERNS[mark].fullmatch(text)
    if not match or not (match[2] or match[3]):
        return None
    sign, whole, fraction, exponent, percent = match.groups("")
    value = float(f"{sign}{''.join(filter(str.isdigit, whole))}.{fraction}{exponent}")
    return value / 100 if percent else value


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    """Whether the cell is not blank, and is a number or a missing one under either mark."""
    return bool(cell.strip()) and any(to_number(cell, mark) is not None for mark in MARKS)


def to_numbers(cells: Sequence[str], mark: str) -> np.ndarray | None:
    """float64 `[len(cells)]`, or None if any cell is text."""
    joined = "".join(cells)
    if joined.isascii() and "_" not in joined and (mark == "." or "." not in joined):
        try:  # the quick way, for what Python wrote
            return np.array([float(cell or "nan") for cell in cells], np.float64)
        except ValueError:
            pass
    values = []
    for cell in cells:
        if (value := to_number(cell, mark)) is None:
            return None
        values.append(value)
    return np.array(values, np.float64)


def to_cell(text: str) -> str:
    """`text` as it goes between the commas."""
    text = guard(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def guard(text: str) -> str:
    """With an apostrophe in front, as spreadsheets mark text, if it would be misread without."""
    return "'" + text if _needs_guard(text) else text


def unguard(cell: str) -> str:
    """The text that an unquoted cell was made from."""
    return cell[1:] if cell.startswith("'") and _needs_guard(cell) else cell


def to_text(cell: str) -> str:
    """The same, less any spaces around text that no guard protects."""
    return cell.strip() if (text := unguard(cell)) == cell else text


def _needs_guard(text: str) -> bool:
    # Text that already starts with the guard gets another, so that removing one is always right.
    bare = text.lstrip("'")
    if _FORMATTED.fullmatch(bare):
        return bare != text and bare.startswith("-")
    is_formula = bare.startswith(tuple("=+-@"))
    return is_formula or bare != bare.strip() or (is_number(bare) and not is_missing(bare))
