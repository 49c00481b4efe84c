"""Stored columns take the first batch's layout, and widen to lose nothing of later ones."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trajkit.data._shared import (
    Columns,
    InfoColumns,
    check_same_form,
    columns,
    concatenate_infos,
    mask_key,
)


def fits(stored: Any, new: object) -> bool:
    """Whether `new` has exactly the structure, row shapes and dtypes of `stored`."""
    if type(stored) is np.ndarray:
        return (
            isinstance(new, np.ndarray)
            and stored.dtype == new.dtype
            and stored.shape[1:] == new.shape[1:]
        )
    if isinstance(stored, tuple):
        return isinstance(new, tuple) and len(stored) == len(new) and all(map(fits, stored, new))
    if not isinstance(new, dict) or len(stored) != len(new):
        return False
    for key, value in stored.items():  # noqa: SIM110  (all() is slower, and this runs at every add)
        if not fits(value, new.get(key)):
            return False
    return True


def common(name: str, stored: Columns, *others: Columns) -> Columns:
    """No rows, in dtypes that hold all the arguments. ValueError if their shapes differ."""
    for other in others:
        check_same_form(f"The batch's {name}", other, f"the buffer's {name}", stored)
    return columns.map_leaves(
        lambda *leaves: np.empty((0, *leaves[0].shape[1:]), np.result_type(*leaves)),
        stored,
        *others,
    )


def cast(stored: Columns, model: Columns) -> Columns:
    """`stored` in the dtypes of `model`. Only the leaves that change are copied."""
    return columns.map_leaves(lambda old, new: old.astype(new.dtype, copy=False), stored, model)


def choose(infos: InfoColumns, keys: Sequence[Hashable]) -> InfoColumns:
    """The columns of those `keys` that `infos` has, and their masks."""
    return {name: infos[name] for key in keys for name in (key, mask_key(key)) if name in infos}


def merge_infos(
    stored: InfoColumns, capacity: int, new: InfoColumns, steps: int
) -> tuple[InfoColumns, InfoColumns]:
    """Both in the layout that concatenating them gives. `stored` is copied only if it changes."""
    first_row = columns.take(stored, slice(1))
    joined = concatenate_infos([first_row, new], [1, steps])
    if not fits(stored, joined):
        joined = concatenate_infos([stored, new], [capacity, steps])
        stored = columns.take(joined, slice(capacity))
    return stored, columns.take(joined, slice(-steps, None))


def as_rewards(rewards: np.ndarray) -> np.ndarray:
    """As they are stored: float32 if they are, and otherwise float64."""
    return rewards if rewards.dtype == np.float32 else rewards.astype(np.float64, copy=False)
