"""How text is kept in a CSV cell, so that it is neither run as a formula nor read as a number."""

import re

from trajkit.performance._csv_numbers import is_missing, is_number

LOG_NAME = "progress.csv"
RANK_LOG_NAME = "rank-{}.progress.csv"

_FORMATTED = re.compile(r"-?((0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-][0-9]+)?|inf)")  # as by f"{x:.3g}"
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]')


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
