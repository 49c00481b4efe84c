"""Comparing two arrays row by row."""

import numpy as np


def equal_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """bool `[N]`: the rows on which two `[N, ...]` arrays agree. NaN equals NaN."""
    same = first == second
    if first.dtype.kind == "f":
        same |= (first != first) & (second != second)
    return same.all(tuple(range(1, same.ndim)))
