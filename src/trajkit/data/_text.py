"""Keeping a few long strings from widening every row of a column."""

from collections.abc import Sequence

import numpy as np

SHORT = 256
"""A column of strings with at most this many characters always has numpy's fixed width."""


def is_wasteful(width: int, n_strings: int, n_characters: int) -> bool:
    """Whether strings would be mostly padding at this width, and so should be objects."""
    return width > SHORT and width * n_strings > 4 * n_characters


def needs_objects(arrays: Sequence[np.ndarray], n_blanks: int = 0) -> bool:
    """Whether a column of these strings, and so many empty ones, should be objects."""
    dtypes = {array.dtype for array in arrays}
    kinds = {dtype.kind for dtype in dtypes}
    if kinds not in ({"U"}, {"S"}) or (len(dtypes) == 1 and not n_blanks):
        return False
    width = max(dtype.itemsize for dtype in dtypes) // (4 if "U" in kinds else 1)
    return width > SHORT and is_wasteful(
        width,
        n_blanks + sum(array.size for array in arrays),
        sum(int(np.char.str_len(array).sum()) for array in arrays),
    )


def has_long(arrays: Sequence[np.ndarray]) -> bool:
    """Whether one of the object arrays among these holds a long string."""
    items = (item for array in arrays if array.dtype.hasobject for item in array.flat)
    return any(isinstance(item, str) and len(item) > SHORT for item in items)
