"""Either kind of batch, in the one form that the store takes."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from trajkit.data import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import Columns, columns, frames_before, n_frames
from trajkit.replay import _layout
from trajkit.replay._links import EPISODE_ID, LENGTH, NONE, PLAN_ROWS, SOURCE, START_STEP


class Incoming:
    """N trajectories of S steps. Each row of a TimeStepBatch is a trajectory.

    Attributes:
        steps: The `[S, ...]` columns to keep, but for the observations.
        observations: `[S, ...]`.
        first_observations: `[N, ...]`.
        last_observations: `[N, ...]`.
        earlier: `[N, frame_stack - 1, ...]` observations, if the batch's history has so many.
        trajectories: The batch, if it is a TrajectoryBatch. Only frame stacks need it.
        plan: `[PLAN_ROWS, N]`, as `_links` describes, with lengths and provenance filled in.
    """

    def __init__(
        self,
        batch: TrajectoryBatch | TimeStepBatch,
        frame_stack: int,
        env_keys: tuple[Hashable, ...],
        agent_keys: tuple[Hashable, ...],
        keep_prev: bool,
    ) -> None:
        self.steps: dict[str, Any] = {
            "actions": batch.actions,
            "rewards": _layout.as_rewards(batch.rewards),
            "step_types": batch.step_types,
            "env_infos": _layout.choose(batch.env_infos, env_keys) if env_keys else {},
            "agent_infos": _layout.choose(batch.agent_infos, agent_keys) if agent_keys else {},
        }
        self.observations = self.first_observations = batch.observations
        self.earlier: Columns | None = None
        self.plan = plan = np.zeros((PLAN_ROWS, len(batch)), np.int64)
        if isinstance(batch, TimeStepBatch):
            if frame_stack > 1 or keep_prev:
                option = "keep_prev=True" if keep_prev else f"frame_stack={frame_stack}"
                raise ValueError(
                    f"A buffer with {option} needs to know what came before each step, which a "
                    "TimeStepBatch does not say. Add the TrajectoryBatch instead."
                )
            self.last_observations = batch.next_observations
            plan[LENGTH], plan[START_STEP] = 1, NONE
            return

        self.trajectories = batch
        self.last_observations = batch.last_observations
        plan[LENGTH] = batch.lengths
        if plan.shape[1] < len(batch.rewards):
            self.first_observations = columns.take(batch.observations, batch._starts)
        if batch.provenance is None:
            plan[START_STEP] = NONE
        else:
            plan[EPISODE_ID] = batch.provenance["episode_id"]
            plan[START_STEP] = np.maximum(batch.provenance["start_step"], NONE, dtype=np.int64)
        if keep_prev:
            self.steps["prev_actions"] = batch.prev_actions
            self.steps["prev_rewards"] = _layout.as_rewards(batch.prev_rewards)
        if frame_stack > 1:
            earlier = (batch.history or {}).get("observations")
            if earlier is not None and n_frames(earlier) >= frame_stack - 1:
                self.earlier = columns.take(earlier, np.s_[:, 1 - frame_stack :])

    def all_observations(self) -> list[Columns]:
        """Columns that show the layout of each kind of observation here."""
        kinds = [self.observations, self.last_observations]
        return kinds if self.earlier is None else [*kinds, columns.take(self.earlier, np.s_[:, 0])]

    def joined(self) -> np.ndarray:
        """bool `[N]`: the trajectories that, by the plan, continue an earlier step."""
        return (self.plan[SOURCE] != NONE) & (self.plan[START_STEP] != NONE)

    def frames_up_to(self, rows: np.ndarray) -> Columns:
        """The `frame_stack - 1` observations that end with each of `rows`. Needs `earlier`."""
        assert self.earlier is not None
        owners = np.searchsorted(self.trajectories._stops, rows, "right")
        starts = self.trajectories._starts[owners]
        return frames_before(self.observations, self.earlier, owners, starts, rows + 1)

    def contradicted(self, trajectories: np.ndarray, frames: Columns) -> np.ndarray:
        """Those of `trajectories` whose `earlier` is not their row of `frames`."""
        assert self.earlier is not None
        claimed = columns.take(self.earlier, trajectories)
        if columns.equal(claimed, frames):
            return trajectories[:0]
        pairs = (columns.take((claimed, frames), row) for row in range(len(trajectories)))
        return trajectories[[not columns.equal(*pair) for pair in pairs]]
