"""Overwriting the agent infos of stored steps."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal

import numpy as np

from trajkit.data._shared import (
    Columns,
    InfoColumns,
    columns,
    is_mask,
    mask_key,
    mask_keys,
    tensors,
)
from trajkit.replay import _layout
from trajkit.replay._store import Store, do_whole


def flatten(agent_infos: object, keys: tuple[Hashable, ...], shape: tuple[int, ...]) -> InfoColumns:
    """Checked infos of `[*shape, ...]` as `[S, ...]`. Tensors stay where they are."""
    if not isinstance(agent_infos, Mapping):
        raise TypeError(
            "agent_infos must be a dict, such as {'state': states}, but got a "
            f"{type(agent_infos).__name__}"
        )
    flat: InfoColumns = {}
    for key, value in agent_infos.items():
        if key not in keys:
            raise ValueError(
                f"The buffer keeps the agent infos {list(keys)}, and not {key!r}. Choose them with "
                "agent_infos= when it is made."
            )

        def flatten_leaf(leaf: Any, key: Hashable = key) -> object:
            leaf = leaf.detach() if tensors.is_tensor(leaf) else np.asarray(leaf)
            if tuple(leaf.shape[: len(shape)]) != shape:
                raise ValueError(
                    f"agent_infos[{key!r}] must begin with the shape of step_ids, {shape}, but "
                    f"has the shape {tuple(leaf.shape)}"
                )
            return leaf.reshape((int(np.prod(shape)), *leaf.shape[len(shape) :]))

        flat[key] = columns.map_leaves(flatten_leaf, value)
    return flat


def write(store: Store, ids: np.ndarray, infos: InfoColumns) -> None:
    """Give the steps that are still held their rows of `infos`. Of repeats, the last counts."""
    model, given = store.step_model["agent_infos"], _layout.model_of(infos)
    for key in given.keys() & model.keys():
        _check_fits(key, given[key], _without_masks(model[key]))
    held, from_end = np.unique(ids[::-1], return_index=True)
    rows = (len(ids) - 1 - from_end)[held >= store.oldest]
    if not len(rows):
        return
    absent = {key: column for key, column in given.items() if key not in model}
    absent |= {mask_key(key): np.empty(0, bool) for key in absent}
    values = store.place.accept(columns.take(infos, rows))

    def change() -> None:
        if absent:
            store.add_agent_infos(absent)
        target, new = _with_masks(store.steps["agent_infos"], values, len(rows))
        new = columns.clone(new) if store.has_objects else new
        store.place.write(target, ids[rows] % store.capacity, new)

    do_whole(change)


def _without_masks(model: Columns) -> Columns:
    if not isinstance(model, dict):
        return model
    masks = mask_keys(model)
    return {key: _without_masks(value) for key, value in model.items() if key not in masks}


def _check_fits(key: Hashable, given: Columns, model: Columns) -> None:
    new, old = dict(columns.leaves(_without_masks(given))), dict(columns.leaves(model))
    if new.keys() != old.keys() or any(new[path].shape != old[path].shape for path in old):
        raise ValueError(
            f"agent_infos[{key!r}] must have the stored shape a step, {columns.describe(model)}, "
            f"but has {columns.describe(given)}"
        )
    for path, leaf in new.items():
        # Floats may be rounded to the stored precision. Nothing else may change.
        rule: Literal["same_kind", "safe"] = "same_kind" if old[path].dtype.kind == "f" else "safe"
        if not np.can_cast(leaf.dtype, old[path].dtype, rule):
            name = columns.path_name("agent_infos", (key, *path))
            raise ValueError(
                f"{name} is stored as {old[path].dtype}, which cannot hold {leaf.dtype}"
            )


def _with_masks(stored: Any, values: Any, count: int) -> tuple[Any, Any]:
    """The part of `stored` that `values` is for, and `values` with True for its masks."""
    if not isinstance(values, dict):
        return stored, values
    target, filled = {}, {}
    for key in values.keys() & stored.keys():
        target[key], filled[key] = _with_masks(stored[key], values[key], count)
        if is_mask(stored.get(name := mask_key(key))) and name not in values:
            target[name], filled[name] = stored[name], np.ones(count, bool)
    return target, filled
