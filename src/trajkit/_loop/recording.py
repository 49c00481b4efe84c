"""What the stepping loop writes down: steps, and where trajectories begin and end."""

import dataclasses
from typing import NamedTuple

import numpy as np

from trajkit._loop.ledger import Ledger
from trajkit._loop.recorder import Recorder
from trajkit.data._shared import Columns, InfoColumns, tensors

CUT = -1
"""In place of TERMINAL or TIMEOUT: the batch ends here, and the episode goes on."""


class Endings(NamedTuple):
    """Trajectories that ended, or were cut. Each field has a row for each.

    Attributes:
        stop_ticks: The tick after the last step. One int may stand for all.
        lanes: Where they were played.
        episode_start_ticks: The tick of the episode's first step, perhaps in an earlier batch.
        end_types: TERMINAL, TIMEOUT or CUT.
        last_observations: What followed the last action.
        last_agent_infos: What the policy's `final_info` gave.
    """

    stop_ticks: np.ndarray | int
    lanes: np.ndarray
    episode_start_ticks: np.ndarray
    end_types: np.ndarray | list[int]
    last_observations: Columns
    last_agent_infos: InfoColumns


@dataclasses.dataclass(slots=True)
class Recording:
    """One batch in the making, and what the episodes in it need from earlier batches.

    Attributes:
        steps: Holds the steps.
        n_lanes: The number of lanes.
        ledger: The open episodes' rewards and figures before `first_tick`, by lane.
        first_tick: The tick at which the batch starts.
        endings: In the order of time. Steps that lead to no ending never reach the batch.
        reset_infos: Episode numbers, and the columns of those episodes' reset infos.
        history: `[lanes, ...]`: each lane's latest action, reward and frames before `first_tick`.
        lane_steps: `[lanes]`: the steps before `first_tick`, and one for each gap. None for zeros.
        after_gaps: The numbers of the episodes before which a lane's steps were lost.
        without_final: The numbers of the episodes whose final observation the env has lost.
        device: Where the batch's observations are kept. None for numpy arrays.
        expected_ticks: The length of the next batches, if all lanes are likely to step throughout.
    """

    steps: Recorder
    n_lanes: int
    ledger: Ledger
    first_tick: int = 0
    endings: list[Endings] = dataclasses.field(default_factory=list)
    reset_infos: list[tuple[np.ndarray, InfoColumns]] = dataclasses.field(default_factory=list)
    history: dict[str, Columns] = dataclasses.field(default_factory=dict)
    without_final: list[np.ndarray] = dataclasses.field(default_factory=list)
    device: tensors.Device | None = None
    expected_ticks: int | None = None
    lane_steps: np.ndarray | None = None
    after_gaps: list[np.ndarray] = dataclasses.field(default_factory=list)

    def clear(self, first_tick: int) -> None:
        """Drop the batch so far, and all that is known of the open episodes."""
        self.steps.clear()
        self.ledger.restart()
        self.first_tick, self.endings, self.reset_infos, self.history = first_tick, [], [], {}
        self.without_final, self.after_gaps = [], []

    def skip_a_step(self, lanes: np.ndarray) -> None:
        """Mark a gap in these lanes, before their next trajectory."""
        if self.lane_steps is not None:
            self.lane_steps = self.lane_steps.copy()
            self.lane_steps[lanes] += 1

    def episode_numbers(self, start_ticks: np.ndarray | int, lanes: np.ndarray) -> np.ndarray:
        """A number for each episode that no other episode of this loop has."""
        return start_ticks * self.n_lanes + lanes
