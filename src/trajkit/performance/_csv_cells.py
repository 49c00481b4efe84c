"""How text is kept in a CSV cell, so that a spreadsheet shows it and does not run it."""

import re

LOG_NAME = "progress.csv"

# Text that already starts with the guard gets another, so that removing one is always right.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"[+-]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]')


def to_cell(text: str) -> str:
    """`text` as it goes between the commas."""
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def unguard(cell: str) -> str:
    """The text that an unquoted cell was made from."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
