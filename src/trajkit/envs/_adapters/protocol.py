"""The one interface that the stepping loop sees, whatever kind of env is behind it."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np

from trajkit._state import State
from trajkit.data import EnvSpec
from trajkit.data._shared import Columns, Info, InfoColumns
from trajkit.envs._scores import records_changed_rewards

NO_LIMIT = 2**62
NO_LANES = np.zeros(0, np.int64)

StepInfos: TypeAlias = list[Info] | InfoColumns
"""One dict a lane, or columns in which Gymnasium's masks may stand."""


@dataclasses.dataclass(slots=True)
class StepResult:
    """What one step of a batched env gave.

    Attributes:
        observations: `[lanes, ...]`, the true next ones. Where an episode ended, its final one.
        rewards: `[lanes]`, or `[lanes, K]`.
        ended: The stepped lanes whose episode ended, ascending.
        end_types: TERMINAL or TIMEOUT, for each of `ended`.
        infos: Those of the stepped lanes only.
        without_final: Those of `ended` whose final observation the env has lost, and whose rows
            hold zeros. None if there are none.
    """

    observations: Columns
    rewards: np.ndarray
    ended: np.ndarray
    end_types: np.ndarray | list[int]
    infos: StepInfos
    without_final: np.ndarray | None = None


@dataclasses.dataclass(slots=True)
class ResetResult:
    """What a batched env shows after a reset.

    Attributes:
        observations: `[lanes, ...]`, of all lanes.
        ready: The lanes that now stand at the start of an episode.
        infos: The reset infos of `ready`.
        lost: The lanes whose last episode was lost with its process, if there are any.
    """

    observations: Columns
    ready: np.ndarray
    infos: InfoColumns
    lost: np.ndarray | None = None


class BatchedEnv(Protocol):
    """Several lanes, which reset only when asked and always show their true next observation.

    Lanes are given as int arrays. Arguments are not changed, and results share no memory with the
    envs. The latest observations are the exception: `reset` may write into them, and a step of
    only some lanes reads the other lanes' rows. Before a step of all lanes, the caller may
    overwrite them.

    An env that gives its observations as tensors takes tensors as actions, and may give its rewards
    and infos as tensors too. It waits for the device once in a step, to learn which lanes ended.

    Attributes:
        spec: One lane's spaces, and the longest limit that applies.
        limits: `[lanes]`: the step at which the caller must cut an episode, or `NO_LIMIT`.
        resetting: The lanes that spend the next step, or spent the last, on their reset. They are
            `ready` at the `reset` that follows it. An env that has lost open episodes, with the
            process that held them, lists their lanes here or among the `ready` ones.
        has_reset_ticks: Whether it is usual for lanes to be `resetting`.
    """

    spec: EnvSpec
    limits: np.ndarray
    resetting: np.ndarray
    has_reset_ticks: bool

    def seed(self, seeds: Sequence[int]) -> None:
        """Seed each lane's spaces now, and its env at its next reset."""

    def restart(self) -> None:
        """Drop the open episodes. The next `reset` comes before any step."""

    def reset(self, lanes: np.ndarray) -> ResetResult:
        """Ask for new episodes in `lanes`. Those that are not ready at once are `resetting`."""

    def start_step(self, actions: Columns, lanes: np.ndarray | None, resets_follow: bool) -> None:
        """Begin to step `lanes` (ascending; None for all) with their rows of `actions`.

        `resets_follow` promises that just the lanes that end will be reset right after the step,
        so that the env can do both in one go.
        """

    def finish_step(self) -> StepResult:
        """Wait for the step that was begun."""

    def has_false_records(self) -> bool:
        """Whether the info `episode` may add up rewards that a wrapper has changed."""

    def state(self) -> State:
        """All but the envs, between ticks. Its arrays are not copies: the loop shares some."""


class LocalEnv:
    """The base of batched envs in this process, which do a step's work when it is waited for."""

    resetting = NO_LANES
    has_reset_ticks = False
    _has_false_records: bool | None = None  # until it is asked for

    def __init__(self, envs: Sequence[object], spec: EnvSpec, limits: np.ndarray) -> None:
        self._given_envs, self.spec, self.limits = envs, spec, limits

    def has_false_records(self) -> bool:
        if self._has_false_records is None:
            self._has_false_records = any(map(records_changed_rewards, self._given_envs))
        return self._has_false_records

    def start_step(self, actions: Columns, lanes: np.ndarray | None, resets_follow: bool) -> None:
        self._actions, self._stepped_lanes = actions, lanes
