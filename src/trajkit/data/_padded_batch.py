"""Rectangular layouts of a TrajectoryBatch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

import numpy as np

from trajkit._state import KEY, VERSION, State, Stateful
from trajkit.data import _columns as columns
from trajkit.data._continuity import Chains, Places, followed
from trajkit.data._immutable import stored
from trajkit.data._nested import Columns, ColumnsLike, InfoColumns
from trajkit.data._spec import EnvSpec
from trajkit.data._trajectory_columns import TrajectoryColumns, from_sampler
from trajkit.data._validation import check_infos

Extra_co = TypeVar("Extra_co", bound=Columns, covariant=True)

_PER_STEP = (
    "observations",
    "next_observations",
    "actions",
    "rewards",
    "env_infos",
    "agent_infos",
    "step_types",
    "terminals",
    "timeouts",
    "prev_actions",
    "prev_rewards",
)
_PER_TRAJECTORY = (
    "lengths",
    "last_observations",
    "last_observation_known",
    "episode_infos",
    "last_agent_infos",
    "history",
    "provenance",
)


class PaddedBatch(Stateful, Generic[Extra_co]):
    """What `to_padded` and `to_time_major` give: read-only columns with two leading axes.

    The attributes are the batch's per-step columns, the extra ones, and `valids`, which is False
    on padding. Padding is zeros. Each column is built when first read. The result of `to_padded`
    also has the batch's `[N, ...]` fields, unchanged.

    A type checker cannot know the extra columns' names, so typed code reads them as
    `padded["advantages"]`. That is an array, or Columns if some extra column is nested.
    """

    _KIND = "padded batch"

    env_spec: EnvSpec
    valids: np.ndarray
    observations: Columns
    next_observations: Columns
    actions: Columns
    rewards: np.ndarray
    env_infos: InfoColumns
    agent_infos: InfoColumns
    step_types: np.ndarray
    terminals: np.ndarray
    timeouts: np.ndarray
    prev_actions: Columns
    prev_rewards: np.ndarray
    # Only from `to_padded`.
    lengths: np.ndarray
    last_observations: Columns
    last_observation_known: np.ndarray
    episode_infos: InfoColumns
    last_agent_infos: InfoColumns
    history: dict[str, Columns] | None
    provenance: dict[str, np.ndarray] | None

    _batch: TrajectoryColumns
    _cells: tuple[np.ndarray, np.ndarray]
    _flat_cells: np.ndarray
    _extra: dict[str, Columns]
    _passed_on: tuple[str, ...]

    def __init__(
        self,
        batch: TrajectoryColumns,
        cells: tuple[np.ndarray, np.ndarray],
        extra: Mapping[str, ColumnsLike],
        passed_on: tuple[str, ...],
    ) -> None:
        """`cells` hold the position of each flat row along the two axes."""
        if taken := extra.keys() & {*_PER_STEP, *_PER_TRAJECTORY, "valids", "env_spec"}:
            raise ValueError(f"Give the extra column {min(taken)!r} a name that the batch lacks")
        copies = {name: columns.clone(column) for name, column in extra.items()}
        check_infos("extra", columns.placeholders(copies), batch.n_steps)
        valids = np.zeros([axis.max() + 1 for axis in cells], bool)
        flat_cells = cells[0] * valids.shape[1] + cells[1]
        valids.reshape(-1)[flat_cells] = True
        self.__dict__.update(
            _batch=batch,
            _cells=cells,
            _flat_cells=flat_cells,
            _extra=copies,
            _passed_on=passed_on,
            valids=columns.freeze(valids),
            env_spec=batch.env_spec,
        )

    @classmethod
    def by_trajectory(
        cls, batch: TrajectoryColumns, extra: Mapping[str, ColumnsLike]
    ) -> PaddedBatch[Extra_co]:
        lengths = batch.lengths.astype(np.int64)
        owners = np.repeat(np.arange(len(batch)), lengths)
        cells = owners, columns.ranges(np.zeros_like(lengths), lengths)
        return cls(batch, cells, extra, _PER_TRAJECTORY)

    @classmethod
    def by_time(
        cls, batch: TrajectoryColumns, extra: Mapping[str, ColumnsLike]
    ) -> PaddedBatch[Extra_co]:
        chains = Chains.of(followed(batch))
        counts = chains.sums(batch.lengths.astype(np.int64))
        rows = chains.rows(batch._starts, batch.lengths)
        times, lanes = np.empty((2, batch.n_steps), np.int64)
        times[rows] = columns.ranges(np.zeros_like(counts), counts)
        lanes[rows] = _positions(batch, chains.firsts).repeat(counts)
        return cls(batch, (times, lanes), extra, ())

    def _names(self) -> tuple[str, ...]:
        """Every column's name."""
        return ("valids", *_PER_STEP, *self._extra, *self._passed_on)

    def _lay_out(self, flat: np.ndarray) -> np.ndarray:
        shape = self.valids.shape
        padded = columns.put(columns.zeros(flat, self.valids.size), self._flat_cells, flat)
        return padded.reshape(shape + flat.shape[1:])

    def _stored(self, name: str) -> object:
        """A column with no fetch. One that is laid out on a device is not kept."""
        if name in self._passed_on:
            return stored(self._batch, name)
        if name in self._extra or name in _PER_STEP:
            flat = self._extra[name] if name in self._extra else stored(self._batch, name)
            if columns.has_tensors(flat):
                return columns.map_leaves(self._lay_out, flat)
        return getattr(self, name)

    def _read_column(self, name: str) -> object:
        if "_extra" not in self.__dict__ or name not in self._names():
            raise AttributeError(f"PaddedBatch has no column {name!r}")
        if name in self._passed_on:
            return getattr(self._batch, name)
        flat = self._extra[name] if name in self._extra else getattr(self._batch, name)
        self.__dict__[name] = columns.freeze(columns.map_leaves(self._lay_out, columns.fetch(flat)))
        return self.__dict__[name]

    if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name
        __getattr__ = _read_column

    def __getitem__(self, name: str) -> Extra_co:
        """The extra column that was given under this name."""
        self._check_extra(name)
        return getattr(self, name)

    def _check_extra(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Index a padded batch by an extra column's name, not by {name!r}")
        if name not in self._extra:
            raise KeyError(
                f"No extra column {name!r}: the extra ones are {list(self._extra)}. The batch's "
                "own columns are attributes, as in padded.rewards."
            )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"PaddedBatch is immutable: cannot set {name!r}")

    def __getstate__(self) -> State:
        """Without its attributes, which are the columns that have been laid out."""
        state = {"batch": self._batch, "cells": self._cells, "extra": columns.fetch(self._extra)}
        return {KEY: (VERSION, {**state, "by_trajectory": bool(self._passed_on)})}

    def _from_state(self, state: State) -> None:
        passed_on = _PER_TRAJECTORY if state["by_trajectory"] else ()
        PaddedBatch.__init__(self, state["batch"], state["cells"], state["extra"], passed_on)

    def __dir__(self) -> list[str]:
        return ["env_spec", *self._names()]

    def __repr__(self) -> str:
        return f"PaddedBatch(shape {self.valids.shape}, {self._batch.n_steps} valid steps)"


def _positions(batch: TrajectoryColumns, firsts: np.ndarray) -> np.ndarray:
    """Where on the axis of lanes the runs that begin with these trajectories go.

    Each lane's first run comes first, in the order of the lanes, then each one's second, and so on.
    Hand-built trajectories come last.
    """
    lanes = Places.of(batch.provenance, len(batch)).lane[firsts]
    order = lanes.argsort(kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(order)) - lanes[order].searchsorted(lanes[order])
    return np.lexsort((lanes, repeats, ~from_sampler(batch)[firsts])).argsort()
