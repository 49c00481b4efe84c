"""Checking and copying what a user's policy returns."""

import numpy as np

from trajkit.data._shared import Columns, Info, columns
from trajkit.policies._ragged import ragged_columns, ragged_space


def is_no_info(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not value)


def as_pair(result: object, method: str) -> tuple[object, Info | None]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{method} must return a pair of action and info dict, but returned a "
            f"{type(result).__name__}"
        )
    if result[1] is not None and not hasattr(result[1], "items"):
        raise TypeError(
            f"{method} must return a dict as its info, not a {type(result[1]).__name__}"
        )
    return result[0], result[1]


def snapshot_actions(actions: object) -> Columns:
    if (space := ragged_space.get()) is not None:
        return ragged_columns(space, actions)
    if type(actions) is np.ndarray and not actions.dtype.hasobject:
        return actions.copy()
    if isinstance(actions, list) and actions and isinstance(actions[0], dict | tuple):
        return columns.map_leaves(lambda *values: np.array(values), *actions)
    return columns.snapshot(actions)
