"""Comparing nested columns, whole or row by row. NaN equals NaN, and dtypes may differ."""

import math
from typing import Any

import numpy as np

from trajkit.data import _tensors as tensors
from trajkit.data._moves import as_array
from trajkit.data._nested import Columns, leaves, map_leaves


def equal(first: object, second: object) -> bool:
    """Whether structure, shapes and values agree."""
    if isinstance(first, dict):
        return (
            isinstance(second, dict)
            and first.keys() == second.keys()
            and all(equal(value, second[key]) for key, value in first.items())
        )
    if isinstance(first, tuple | list):
        return (
            isinstance(second, tuple | list)
            and len(first) == len(second)
            and all(map(equal, first, second))
        )
    if isinstance(second, dict | tuple | list):
        return False
    if not isinstance(first, np.ndarray) and not isinstance(second, np.ndarray):
        return first is second or bool(first == second) or (first != first and second != second)
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape:
        return False
    if first.dtype.kind == "O" or second.dtype.kind == "O":
        return all(map(equal, first.flat, second.flat))
    can_be_nan = first.dtype.kind in "fc" and second.dtype.kind in "fc"
    return bool(np.array_equal(first, second, equal_nan=can_be_nan))


def are_same_arrays(first: object, second: object) -> bool:
    """Whether they have one structure, and the very same object in each place."""
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(ours[path] is theirs[path] for path in ours)


def equal_rows(first: Columns, second: Columns, count: int) -> np.ndarray:
    """bool `[count]`: the rows on which every leaf agrees.

    Where `first` has a tensor, they are compared on its device.
    """
    agree = np.ones(count, bool)
    for _, rows in leaves(map_leaves(_equal_leaf_rows, first, second)):
        agree &= rows
    return agree


def _equal_leaf_rows(first: Any, second: Any) -> np.ndarray:
    if tensors.is_tensor(first):
        first, second = tensors.promote([first, second])
    else:
        second = as_array(second)
        if first.dtype.hasobject or second.dtype.hasobject:
            return np.fromiter(map(equal, first, second), bool, len(first))
    same = first == second
    if tensors.numpy_dtype(first).kind in "fc":
        same |= (first != first) & (second != second)
    return as_array(same.reshape(len(first), math.prod(first.shape[1:])).all(1))
