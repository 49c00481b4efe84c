"""A batch as a table of steps."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from trajkit._util.extras import require
from trajkit.data import _columns as columns
from trajkit.data._continuity import Chains, Places, continued
from trajkit.data._infos import mask_key, mask_keys
from trajkit.data._nested import Columns, KeyPath
from trajkit.data._step_type import StepType
from trajkit.data._trajectory_columns import TrajectoryColumns

if TYPE_CHECKING:
    import pandas

_MOST_COLUMNS = 512  # for one array


def to_dataframe(batch: TrajectoryColumns) -> pandas.DataFrame:
    """See `TrajectoryBatch.to_dataframe`."""
    pandas = require("pandas", "pandas")
    lengths = batch.lengths.astype(np.int64)
    owners = np.arange(len(batch)).repeat(lengths)
    chains, episodes = Chains.of(continued(batch)), np.empty(len(batch), np.int64)
    episodes[chains.order] = chains.edges.searchsorted(np.arange(len(batch)), "right") - 1
    first_steps = np.maximum(Places.of(batch.provenance, len(batch)).start_step, 0)
    table = {
        "episode": episodes[owners],
        "step": columns.ranges(first_steps, lengths),
        "step_type": pandas.Categorical.from_codes(batch.step_types, list(StepType.__members__)),
        "trajectory": owners,
    }
    own = ("rewards", "actions", "observations", "env_infos", "agent_infos")
    for field in (*own, "episode_infos", "provenance"):
        rows = slice(None) if field in own else owners
        for path, leaf, present in masked_leaves(batch, field):
            for index, values in _components(leaf):
                name = ".".join(map(str, (field, *path, *index)))
                while name in table:  # as the keys "a.b" and "a", "b" give
                    name += "_"
                table[name] = values[rows]
                if present is not None and not present.all():
                    if values.dtype.kind in "biu":  # nullable, so that they stay exact
                        table[name] = pandas.array(table[name])
                    table[name] = pandas.Series(table[name]).where(present[rows])
    return pandas.DataFrame(table)


def masked_leaves(
    batch: TrajectoryColumns, field: str
) -> Iterator[tuple[KeyPath, np.ndarray, np.ndarray | None]]:
    """A field's arrays but the masks, each with its path and the rows that have it, or None."""

    def walk(
        tree: Columns, path: KeyPath, present: np.ndarray | None
    ) -> Iterator[tuple[KeyPath, np.ndarray, np.ndarray | None]]:
        if not isinstance(tree, dict):
            yield from ((own, leaf, present) for own, leaf in columns.leaves(tree, path))
            return
        masks = mask_keys(tree) if field.endswith("_infos") else set()
        for key in (key for key in tree if key not in masks):
            mask = tree[mask_key(key)] if mask_key(key) in masks else present
            yield from walk(tree[key], (*path, key), mask if present is None else mask & present)

    tree = getattr(batch, field)
    return walk({} if tree is None else tree, (), None)


def _components(leaf: np.ndarray) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """A column for each position in a row, or one of arrays if rows are large."""
    if math.prod(leaf.shape[1:]) > _MOST_COLUMNS:
        yield (), np.fromiter(leaf, object, len(leaf))
        return
    leaf = leaf.astype(object) if leaf.dtype.kind in "SV" else leaf
    for index in np.ndindex(leaf.shape[1:]):
        yield index, leaf[(slice(None), *index)]
