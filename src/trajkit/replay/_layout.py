"""Stored columns take the first batch's layout, and widen to lose nothing of later ones."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trajkit.data._shared import (
    Columns,
    ColumnsT,
    InfoColumns,
    check_same_form,
    columns,
    concatenate_infos,
    mask_key,
)
from trajkit.replay._place import Place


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


def model_of(values: ColumnsT) -> ColumnsT:
    """No rows, as arrays of the same shapes and dtypes."""
    return columns.zeros(columns.placeholders(values), 0)


def on_host(values: ColumnsT, model: Columns) -> ColumnsT:
    """As arrays in the dtypes of `model`, some of which a device keeps in wider ones."""
    if type(values) is np.ndarray and type(model) is np.ndarray:
        return values.astype(model.dtype, copy=False)
    return columns.map_leaves(
        lambda leaf, empty: columns.as_array(leaf).astype(empty.dtype, copy=False), values, model
    )


def cast(place: Place, stored: Columns, old: Columns, new: Columns, used: int) -> Columns:
    """`stored`, of the model `old`, in the dtypes of `new`. Only leaves that change are copied."""

    def cast_leaf(leaf: np.ndarray, old_leaf: np.ndarray, new_leaf: np.ndarray) -> np.ndarray:
        if old_leaf.dtype == new_leaf.dtype:
            return leaf
        wider = place.new_columns(new_leaf, len(leaf))
        place.copy(wider, leaf, min(used, len(leaf)))
        return wider

    return columns.map_leaves(cast_leaf, stored, old, new)


def choose(infos: InfoColumns, keys: Sequence[Hashable]) -> InfoColumns:
    """The columns of those `keys` that `infos` has, and their masks."""
    return {name: infos[name] for key in keys for name in (key, mask_key(key)) if name in infos}


def merge_infos(
    place: Place,
    stored: InfoColumns,
    model: InfoColumns,
    new: InfoColumns,
    sizes: tuple[int, int, int],
) -> tuple[InfoColumns, InfoColumns]:
    """Both in the layout that concatenating them gives. Only leaves that change are copied.

    `sizes` are the rows that `stored` has, those of them in use, and the rows of `new`.
    """
    capacity, used, steps = sizes
    new = columns.fetch(new)

    def joined(rows: slice, others: InfoColumns, count: int) -> InfoColumns:
        part = on_host(columns.take(stored, rows), model)
        return concatenate_infos([part, others], [rows.stop - rows.start, count])

    new = columns.take(joined(slice(0, 1), new, steps), slice(1, None))
    if fits(model, new):
        return stored, new
    # The layout depends on the values too: a huge integer does not become a float.
    parts = list(columns.chunks(used, (model, new)))
    example = columns.take(new, slice(1))
    for rows in parts:
        example = columns.snapshot(columns.take(joined(rows, example, 1), slice(-1, None)))
    old = dict(columns.leaves(model))
    merged = dict(columns.leaves(stored))
    changed = [path for path, leaf in columns.leaves(example) if not fits(leaf, old.get(path))]
    for path, leaf in columns.leaves(example):
        if path in changed:
            merged[path] = place.new_columns(leaf[:0], capacity)
    for rows in parts:
        values = dict(columns.leaves(joined(rows, example, 1)))
        for path in changed:
            place.write(merged[path], rows, values[path][:-1])
    paths = (path for path, _ in columns.leaves(example))
    new = columns.take(concatenate_infos([example, new], [1, steps]), slice(1, None))
    return columns.map_leaves(lambda _: merged[next(paths)], example), new


def as_rewards(rewards: np.ndarray) -> np.ndarray:
    """As they are stored: float32 if they are, and otherwise float64."""
    return rewards if rewards.dtype == np.float32 else rewards.astype(np.float64, copy=False)
