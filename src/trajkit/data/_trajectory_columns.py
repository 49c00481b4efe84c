"""The fields of a TrajectoryBatch, and the columns that are derived from them."""

from functools import cached_property
from typing import TypeAlias

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data import _logged as logged
from trajkit.data._immutable import Record, stored
from trajkit.data._nested import Columns, ColumnsT, InfoColumns
from trajkit.data._step_type import MID, TERMINAL, TIMEOUT

STEP_FIELDS = ("observations", "actions", "rewards", "env_infos", "agent_infos", "step_types")
TRAJECTORY_FIELDS = (
    "last_observations",
    "lengths",
    "episode_infos",
    "last_agent_infos",
    "history",
    "provenance",
)

UNKNOWN = -1
"""In provenance, for a trajectory that was joined to a sampler's and has no such number."""

Totals: TypeAlias = dict[str, np.ndarray]
"""`episode_totals`. See `_totals`."""


class TrajectoryColumns(Record):
    """What can be read from a TrajectoryBatch, which is the only subclass.

    The modules that implement the batch's methods depend on this class, and not on the batch.
    """

    _FIELDS = STEP_FIELDS + TRAJECTORY_FIELDS
    _OPTIONAL_FIELDS = ("last_observation_known", "episode_totals")
    _NOT_STORED = (
        *(_FIELDS + _OPTIONAL_FIELDS),
        *("is_whole", "returns", "terminals", "timeouts", "next_observations"),
        *("prev_actions", "prev_rewards", "_stops", "_starts"),
    )
    observations: Columns
    last_observations: Columns
    actions: Columns
    rewards: np.ndarray
    env_infos: InfoColumns
    agent_infos: InfoColumns
    step_types: np.ndarray
    lengths: np.ndarray
    episode_infos: InfoColumns
    last_agent_infos: InfoColumns
    history: dict[str, Columns] | None
    provenance: dict[str, np.ndarray] | None

    @property
    def n_steps(self) -> int:
        """S, the number of steps. `len(batch)` is N, the number of trajectories."""
        return len(self.rewards)

    @property
    def last_observation_known(self) -> np.ndarray:
        """bool `[N]`: False where the final observation was lost, and its row holds zeros."""
        known = self.__dict__.get("last_observation_known")
        return columns.freeze(np.ones(len(self), bool)) if known is None else known

    @property
    def episode_totals(self) -> Totals:
        """What a trajectory that ends an episode carries about its earlier fragments, for logs."""
        return self.__dict__.get("episode_totals", columns.EMPTY)

    @cached_property
    def is_whole(self) -> np.ndarray:
        """bool `[N]`: the trajectories that have both their episode's start and its ending.

        A lone TERMINAL or TIMEOUT step is whole, unless its history or provenance says otherwise.
        """
        return columns.freeze(has_ending(self) & ~starts_mid_episode(self))

    @cached_property
    def returns(self) -> np.ndarray:
        """float64 `[N]`, or `[N, K]`: each episode's undiscounted return.

        It includes an agent's pay before its first turn. Raises ValueError if any trajectory is
        a fragment.
        """
        if not self.is_whole.all():
            raise ValueError(
                f"Trajectory {self.is_whole.argmin()} is a fragment, so its rewards are not its "
                "episode's return. Join the fragments with batch.join_fragments(), or keep the "
                "whole episodes with batch[batch.is_whole]."
            )
        sums = np.add.reduceat(self.rewards, self._starts, dtype=np.float64)
        pay = logged.early_pay(logged.fetch(stored(self, "episode_infos"), [logged.EARLY_PAY]))
        return columns.freeze(sums if pay is None else (sums.T + pay).T)

    @cached_property
    def terminals(self) -> np.ndarray:
        """bool `[S]`: the TERMINAL rows."""
        return columns.freeze(self.step_types == TERMINAL)

    @cached_property
    def timeouts(self) -> np.ndarray:
        """bool `[S]`: the TIMEOUT rows."""
        return columns.freeze(self.step_types == TIMEOUT)

    @cached_property
    def next_observations(self) -> Columns:
        """`[S, ...]`: the observation after each action."""
        return columns.freeze(self._following(self.observations, self.last_observations))

    @cached_property
    def prev_actions(self) -> Columns:
        """`[S, ...]`: the action before each step; zeros at an episode's start.

        Raises ValueError if a trajectory starts in mid-episode and there is no `history`.
        """
        return columns.freeze(_previous(self, "action", self.actions))

    @cached_property
    def prev_rewards(self) -> np.ndarray:
        """The reward before each step. The rules of `prev_actions` apply."""
        return columns.freeze(_previous(self, "reward", self.rewards))

    @cached_property
    def _stops(self) -> np.ndarray:
        """`[N]`: one past each trajectory's last row."""
        return columns.freeze(np.cumsum(self.lengths, dtype=np.int64))

    @cached_property
    def _starts(self) -> np.ndarray:
        """`[N]`: each trajectory's first row."""
        return columns.freeze(np.concatenate([[0], self._stops[:-1]]))

    def _following(self, observations: Columns, last_observations: Columns) -> Columns:
        def shift(flat: np.ndarray, last: np.ndarray) -> np.ndarray:
            return columns.put(_rolled(flat, -1), self._stops - 1, last)

        return columns.map_leaves(shift, observations, last_observations)

    def _stored(self, name: str) -> object:
        # These are not kept, since a device has little memory and builds them again quickly.
        if name == "next_observations" and "observations" in self._on_device:
            last = stored(self, "last_observations")
            return self._following(self._on_device["observations"], last)
        if name == "prev_actions" and "actions" in self._on_device:
            return _previous(self, "action", self._on_device["actions"])
        return super()._stored(name)

    def __len__(self) -> int:
        return len(self.lengths)


def has_ending(batch: TrajectoryColumns) -> np.ndarray:
    """bool `[N]`: the trajectories whose last step is TERMINAL or TIMEOUT."""
    return batch.step_types[batch._stops - 1] >= TERMINAL


def inner_terminals(batch: TrajectoryColumns) -> np.ndarray:
    """The TERMINAL rows that are not a trajectory's last, which only `terminals=` can give."""
    rows = (batch.step_types == TERMINAL).nonzero()[0]
    return rows[batch._stops[batch._stops.searchsorted(rows, "right")] - 1 != rows]


def refuse_inner_terminals(batch: TrajectoryColumns) -> None:
    """For a file, in which an ending is always a trajectory's last row."""
    if len(rows := inner_terminals(batch)):
        raise ValueError(
            f"terminals is True at row {rows[0]}, before its trajectory's last, which no file "
            "holds. Build the batch with lengths that end a trajectory at each terminal, or pickle "
            "it as it is."
        )


def from_sampler(batch: TrajectoryColumns) -> np.ndarray:
    """bool `[N]`: the trajectories with provenance. One of these with no ending was cut."""
    if batch.provenance is None:
        return np.zeros(len(batch), bool)
    starts, lanes = (columns.as_array(batch.provenance[key]) for key in ("start_step", "lane"))
    return (starts >= 0) | (lanes >= 0)


def starts_mid_episode(batch: TrajectoryColumns) -> np.ndarray:
    """bool `[N]`: the trajectories that are known not to start at a reset."""
    first_types = batch.step_types[batch._starts]
    mid_episode, is_doubtful = first_types == MID, first_types > MID
    if batch.provenance is not None:
        mid_episode |= batch.provenance["start_step"] > 0
        is_doubtful &= batch.provenance["start_step"] < 0
    if len(lone := np.flatnonzero(is_doubtful)) and batch.history:
        # A trajectory of one ending step may be a whole episode, but not if it has a history.
        for _, before in columns.leaves(columns.take(batch.history, lone)):
            blank = columns.zeros(before, 1)
            mid_episode[lone] |= (before != blank).reshape(len(lone), -1).any(1)
    return mid_episode


def unknown_bootstraps(batch: TrajectoryColumns) -> np.ndarray:
    """The indices of the trajectories that lack a final observation and are not TERMINAL."""
    if "last_observation_known" not in batch.__dict__:
        return np.empty(0, np.int64)
    goes_on = batch.step_types[batch._stops - 1] != TERMINAL
    return np.flatnonzero(goes_on & ~batch.last_observation_known)


def rows_with_outcomes(batch: TrajectoryColumns) -> np.ndarray | None:
    """The rows whose next observation is known or not needed. None if that is all."""
    unknown = unknown_bootstraps(batch)
    return np.delete(np.arange(batch.n_steps), batch._stops[unknown] - 1) if len(unknown) else None


def known_history(batch: TrajectoryColumns) -> dict[str, Columns]:
    """The batch's history, with zeros for a missing action or reward where those are right."""
    history = stored(batch, "history") or {}
    if ("action" in history and "reward" in history) or starts_mid_episode(batch).any():
        return history
    blank = columns.zeros({"action": stored(batch, "actions"), "reward": batch.rewards}, len(batch))
    return {**blank, **history}


def _previous(batch: TrajectoryColumns, key: str, flat: ColumnsT) -> ColumnsT:
    """The action or the reward (`key`) before each step, given the batch's column of them."""
    history = known_history(batch)
    if key not in history:
        raise ValueError(
            f"prev_{key}s is unknown: trajectory {starts_mid_episode(batch).argmax()} is a "
            f"fragment that starts in mid-episode, and the batch has no history[{key!r}]. Give "
            f"history=; replace({key}s=...) drops the old one."
        )
    shifted = columns.map_leaves(lambda leaf: _rolled(leaf, 1), flat)
    return columns.put(shifted, batch._starts, history[key])


def _rolled(flat: np.ndarray, shift: int) -> np.ndarray:
    return columns.concatenate([flat[-shift:], flat[:-shift]])
