"""Two groups of lanes that take turns: one steps while the policy acts for the other."""

from collections.abc import Sequence

import numpy as np

from trajkit._loop.assembly import Origin
from trajkit._loop.loop import Loop
from trajkit._loop.recording import Recording
from trajkit.data import TrajectoryBatch


class OverlappedLoops:
    """Runs a Loop for each group, in a fixed order, and is driven as one Loop is.

    Args:
        loops: They share one Recording, in which each has its own lanes.
    """

    def __init__(self, loops: Sequence[Loop]) -> None:
        self.loops = list(loops)

    @property
    def recording(self) -> Recording:
        return self.loops[0].recording

    @property
    def n_ids(self) -> int:
        return max(loop.n_ids for loop in self.loops)

    @property
    def n_ticks(self) -> int:
        return max(loop.n_ticks for loop in self.loops)

    @property
    def has_steps(self) -> bool:
        return any(loop.has_steps for loop in self.loops)

    def drop_open_episodes(self) -> None:
        self._align_ticks()
        for loop in self.loops:
            loop.drop_open_episodes()

    def start(self, quotas: np.ndarray | None = None) -> None:
        if self.n_ticks:
            self.drop_open_episodes()
        for loop in self.loops:
            loop.start(None if quotas is None else quotas[loop.state.lane_numbers])

    def finish_open_episodes(self) -> None:
        for loop in self.loops:
            loop.finish_open_episodes()

    def run(self, n_ticks: int) -> bool:
        running = [loop for loop in self.loops if not loop.is_done]
        for loop in running:
            loop.choose_actions(is_last=n_ticks == 1)
        for ticks_left in reversed(range(n_ticks)):
            for loop in running:
                try:
                    result = loop.env.finish_step()
                except Exception:
                    loop.check_actions()  # NaN actions may be the cause
                    raise
                if not loop.take_results(result) and ticks_left:
                    loop.choose_actions(is_last=ticks_left == 1)
            running = [loop for loop in running if not loop.is_done]
            if not running:
                return True
        for loop in running:
            loop.check_actions()  # an episode of NaN actions may never end
        return False

    def collect(self, origin: Origin) -> TrajectoryBatch:
        for loop in self.loops:
            loop.cut_open_episodes()
        self._align_ticks()
        return max(self.loops, key=lambda loop: loop.n_frames).assemble(origin)

    def _align_ticks(self) -> None:
        """A group that met its quotas early skips ahead, so episode ids are those of one loop."""
        tick = max(loop.state.tick for loop in self.loops)
        for loop in self.loops:
            loop.state.tick = tick
