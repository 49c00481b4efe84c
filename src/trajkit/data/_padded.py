"""Rectangular layouts of a TrajectoryBatch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._columns import Columns
from trajkit.data._validation import check_infos

if TYPE_CHECKING:
    from trajkit.data._trajectory_batch import TrajectoryBatch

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
    "episode_infos",
    "last_agent_infos",
    "history",
    "provenance",
)


class PaddedBatch:
    """What `to_padded` and `to_time_major` give: read-only columns with two leading axes.

    The attributes are the batch's per-step columns, the extra ones, and `valids`, which is False
    on padding. Padding is zeros. Each column is laid out when first read. `to_padded` also passes
    on the batch's `[N, ...]` fields as they are.
    """

    _batch: TrajectoryBatch
    _cells: tuple[np.ndarray, np.ndarray]
    _extra: dict[str, Columns]
    _passed_on: tuple[str, ...]
    valids: np.ndarray

    def __init__(
        self,
        batch: TrajectoryBatch,
        cells: tuple[np.ndarray, np.ndarray],
        extra: dict[str, Columns],
        passed_on: tuple[str, ...],
    ) -> None:
        """`cells` hold the position of each flat row along the two axes."""
        if taken := extra.keys() & {*_PER_STEP, *_PER_TRAJECTORY, "valids", "env_spec"}:
            raise ValueError(f"Give the extra column {min(taken)!r} a name that the batch lacks")
        extra = check_infos("extra", columns.snapshot(extra), batch.n_steps)
        valids = np.zeros([axis.max() + 1 for axis in cells], bool)
        valids[cells] = True
        self.__dict__.update(
            _batch=batch,
            _cells=cells,
            _extra=extra,
            _passed_on=passed_on,
            valids=columns.freeze(valids),
            env_spec=batch.env_spec,
        )

    @classmethod
    def by_trajectory(cls, batch: TrajectoryBatch, extra: dict[str, Columns]) -> PaddedBatch:
        lengths = batch.lengths.astype(np.int64)
        owners = np.repeat(np.arange(len(batch)), lengths)
        cells = owners, columns.ranges(np.zeros_like(lengths), lengths)
        return cls(batch, cells, extra, _PER_TRAJECTORY)

    @classmethod
    def by_time(cls, batch: TrajectoryBatch, extra: dict[str, Columns]) -> PaddedBatch:
        lanes = np.arange(len(batch)) if batch.provenance is None else batch.provenance["lane"]
        lanes = np.repeat(np.unique(lanes, return_inverse=True)[1], batch.lengths.astype(np.int64))
        counts = np.bincount(lanes)
        times = np.empty_like(lanes)
        times[np.argsort(lanes, kind="stable")] = columns.ranges(np.zeros_like(counts), counts)
        return cls(batch, (times, lanes), extra, ())

    def _names(self) -> tuple[str, ...]:
        """Every column's name."""
        return ("valids", *_PER_STEP, *self._extra, *self._passed_on)

    def _lay_out(self, flat: np.ndarray) -> np.ndarray:
        shape = self.valids.shape
        padded = columns.zeros(flat, shape[0] * shape[1]).reshape(shape + flat.shape[1:])
        padded[self._cells] = flat
        return padded

    def __getattr__(self, name: str) -> Any:
        if "_extra" not in self.__dict__ or name not in self._names():
            raise AttributeError(f"PaddedBatch has no column {name!r}")
        if name in self._passed_on:
            return getattr(self._batch, name)
        flat = self._extra[name] if name in self._extra else getattr(self._batch, name)
        self.__dict__[name] = columns.freeze(columns.map_leaves(self._lay_out, flat))
        return self.__dict__[name]

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"PaddedBatch is immutable: cannot set {name!r}")

    def __reduce__(self) -> tuple[Any, ...]:
        return PaddedBatch, (self._batch, self._cells, self._extra, self._passed_on)

    def __dir__(self) -> list[str]:
        return ["env_spec", *self._names()]

    def __repr__(self) -> str:
        return f"PaddedBatch(shape {self.valids.shape}, {self._batch.n_steps} valid steps)"
