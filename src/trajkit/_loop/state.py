"""Everything that the stepping loop knows, apart from its env and its policy."""

import dataclasses

import numpy as np

from trajkit._loop.recording import Recording
from trajkit.data._shared import Columns, InfoColumns
from trajkit.envs._shared import NO_LANES


@dataclasses.dataclass(slots=True)
class LoopState:
    """Saved with the env and the policy, it lets a new loop go on where this one is.

    Attributes:
        recording: The batch so far.
        lane_numbers: `[lanes]`: this loop's lanes among the recording's, which it may share.
        episode_start_ticks: `[lanes]`: the tick of the first step of each lane's episode.
        to_reset: The lanes to reset before the next tick. None if no reset is due or under way.
        tick: The number of ticks so far, in all batches.
        observations: `[lanes, ...]`, for the next actions. Empty before the first reset.
        ended: The lanes whose episode ended in the latest tick, until that is recorded.
        end_types: TERMINAL or TIMEOUT, for each of `ended`.
        quotas: `[lanes]`: the whole episodes still to play. None when sampling fragments.
        active: The lanes that have not yet played their share of whole episodes. None for all.
        recorded: The `lane_numbers` of the active lanes.
        next_limit_tick: No episode reaches its limit before this tick.
        has_open_episodes: Whether the policy's state belongs to episodes that will go on.
        policy_is_new: Whether the policy is yet to be reset in all lanes.
        chosen: The actions and agent infos, between the two halves of a tick.
    """

    recording: Recording
    lane_numbers: np.ndarray
    episode_start_ticks: np.ndarray
    to_reset: np.ndarray | None
    recorded: np.ndarray
    tick: int = 0
    observations: Columns = ()
    ended: np.ndarray = dataclasses.field(default_factory=lambda: NO_LANES)
    end_types: np.ndarray | list[int] = dataclasses.field(default_factory=list)
    quotas: np.ndarray | None = None
    active: np.ndarray | None = None
    next_limit_tick: int = 0
    has_open_episodes: bool = False
    policy_is_new: bool = True
    chosen: tuple[Columns, InfoColumns] | None = None

    def stepping(self, resetting: np.ndarray) -> np.ndarray:
        """bool `[lanes]`: those that are neither idle, nor spend the latest tick on a reset."""
        mask = np.empty(len(self.lane_numbers), bool)
        mask.fill(self.active is None)
        if self.active is not None:
            mask[self.active] = True
        mask[resetting] = False
        return mask

    @classmethod
    def before_reset(cls, recording: Recording, lane_numbers: np.ndarray) -> "LoopState":
        """The state in which no lane has an episode yet, at the recording's first tick."""
        n_lanes = len(lane_numbers)
        return cls(
            recording,
            lane_numbers,
            episode_start_ticks=np.zeros(n_lanes, np.int64),
            to_reset=np.arange(n_lanes),
            recorded=lane_numbers,
            tick=recording.first_tick,
        )
