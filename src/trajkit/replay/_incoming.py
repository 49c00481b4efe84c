"""Either kind of batch in the one form that the store takes, and a dataset in pieces."""

from collections.abc import Hashable
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from trajkit.data import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import (
    STEP_FIELDS,
    TERMINAL,
    Columns,
    columns,
    frames_before,
    inner_terminals,
    n_frames,
    split_at_terminals,
    starts_mid_episode,
    stored,
    unknown_bootstraps,
)
from trajkit.replay import _layout, _links
from trajkit.replay._links import EPISODE_ID, LENGTH, NONE, PLAN_ROWS, SOURCE, START_STEP
from trajkit.replay._place import Place


class Kept(NamedTuple):
    """A buffer's options that say what it keeps of a batch."""

    frame_stack: int
    env_infos: tuple[Hashable, ...]
    agent_infos: tuple[Hashable, ...]
    keep_prev: bool


class Incoming:
    """N trajectories of S steps. Each row of a TimeStepBatch is a trajectory.

    Attributes:
        steps: The `[S, ...]` columns to keep, except the observations.
        observations: `[S, ...]`.
        first_observations: `[N, ...]`.
        last_observations: `[N, ...]`.
        earlier: `[N, frame_stack - 1, ...]` observations, if the batch's history has so many.
        trajectories: The batch, if it is a TrajectoryBatch. Only frame stacks need it.
        plan: `[PLAN_ROWS, N]`, as `_links` describes, with what the batch says filled in.
        has_lanes: Whether the plan has streams, lanes and lane steps.
        has_tensors: Whether any column may be a tensor.
    """

    earlier: Columns | None = None
    has_lanes = False

    def __init__(self, batch: TrajectoryBatch | TimeStepBatch, kept: Kept, place: Place) -> None:
        frame_stack, env_keys, agent_keys, keep_prev = kept
        self.has_tensors = has_tensors = bool(batch._on_device)
        fields = batch._stored_fields() if has_tensors else vars(batch)
        self.steps: dict[str, Any] = {
            "actions": fields["actions"],
            "rewards": _layout.as_rewards(fields["rewards"]),
            "step_types": fields["step_types"],
            "env_infos": _layout.choose(fields["env_infos"], env_keys) if env_keys else {},
            "agent_infos": _layout.choose(fields["agent_infos"], agent_keys) if agent_keys else {},
        }
        self.observations = fields["observations"]
        self.plan = plan = np.zeros((PLAN_ROWS, len(batch)), np.int64)
        if isinstance(batch, TimeStepBatch):
            if frame_stack > 1 or keep_prev:
                option = "keep_prev=True" if keep_prev else f"frame_stack={frame_stack}"
                raise ValueError(
                    f"A buffer with {option} needs to know what came before each step, which a "
                    "TimeStepBatch does not say. Add the TrajectoryBatch instead."
                )
            self.last_observations = fields["next_observations"]
            plan[LENGTH], plan[START_STEP] = 1, NONE
        else:
            self.trajectories = batch
            self.last_observations = fields["last_observations"]
            self._plan_trajectories(batch)
            if "last_observation_known" in fields:
                plan[_links.LAST_IS_UNKNOWN] = ~batch.last_observation_known
            if keep_prev:
                self.steps["prev_actions"] = stored(batch, "prev_actions")
                self.steps["prev_rewards"] = _layout.as_rewards(batch.prev_rewards)
            if frame_stack > 1:
                earlier = (fields["history"] or {}).get("observations")
                if earlier is not None and n_frames(earlier) >= frame_stack - 1:
                    self.earlier = place.accept(columns.take(earlier, np.s_[:, 1 - frame_stack :]))
        if has_tensors:
            self.steps = place.accept(self.steps)
            self.observations = place.accept(self.observations)
            self.last_observations = place.accept(self.last_observations)
        self.first_observations = self.observations
        if plan.shape[1] < len(fields["rewards"]):
            self.first_observations = columns.take(self.observations, self.trajectories._starts)

    def _plan_trajectories(self, batch: TrajectoryBatch) -> None:
        plan, provenance = self.plan, batch.provenance
        plan[LENGTH] = batch.lengths
        if provenance is None:
            plan[START_STEP] = NONE
        else:
            plan[EPISODE_ID] = provenance["episode_id"]
            plan[START_STEP] = provenance["start_step"]
            if "stream_id" in provenance:
                self.has_lanes = True
                plan[_links.STREAM], plan[_links.LANE] = provenance["stream_id"], provenance["lane"]
                plan[_links.LANE_STEP] = provenance["lane_step"]
        if np.count_nonzero(is_hand_built := plan[START_STEP] < 0):
            plan[EPISODE_ID, is_hand_built], plan[_links.LANE_STEP, is_hand_built] = 0, NONE
            # An episode of one step has no FIRST to show where it starts.
            is_lone_ending = batch.step_types[batch._starts] >= TERMINAL
            is_start = is_lone_ending & ~starts_mid_episode(batch)
            plan[START_STEP, is_hand_built] = np.where(is_start, 0, NONE)[is_hand_built]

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
        earlier = columns.take(self.earlier, trajectories)
        return trajectories[~columns.equal_rows(frames, earlier, len(trajectories))]

    def count_real_frames(self, trajectories: np.ndarray) -> np.ndarray:
        """How many of the `earlier` frames of each are not the zeros before its episode's start."""
        assert self.earlier is not None
        depth = n_frames(self.earlier)
        frames = columns.take(self.earlier, trajectories)
        frames = columns.map_leaves(
            lambda leaf: leaf.reshape(len(leaf) * depth, *leaf.shape[2:]), frames
        )
        count = len(trajectories) * depth
        is_real = ~columns.equal_rows(frames, columns.zeros(frames, count), count)
        counts = np.logical_or.accumulate(is_real.reshape(-1, depth), 1).sum(1)
        return np.clip(self.plan[START_STEP, trajectories], counts, depth)


def usable_steps(batch: TrajectoryBatch) -> TrajectoryBatch | None:
    """Ended at every TERMINAL, and without the steps that would bootstrap from a lost observation.

    None if no step is left.
    """
    may_have_some = (
        len(batch.lengths) < len(batch.rewards) and TERMINAL in batch.step_types.tobytes()
    )
    if may_have_some and len(rows := inner_terminals(batch)):
        batch = TrajectoryBatch._trusted(batch.env_spec, **split_at_terminals(batch, rows))
    if "last_observation_known" not in vars(batch) or not len(cut := unknown_bootstraps(batch)):
        return batch
    dropped = batch._stops[cut] - 1
    if len(dropped) == batch.n_steps:
        return None
    fields = batch._stored_fields()
    fields["lengths"] = lengths = batch.lengths.astype(np.int64)
    fields["last_observation_known"] = known = batch.last_observation_known.copy()
    lengths[cut] -= 1
    known[cut] = True
    fields["last_observations"] = columns.put(
        columns.clone(fields["last_observations"]),
        cut,
        columns.take(fields["observations"], dropped),
    )
    rows, left = np.delete(np.arange(batch.n_steps), dropped), np.flatnonzero(lengths)
    for name, value in fields.items():
        if value is not None:
            fields[name] = columns.take(value, rows if name in STEP_FIELDS else left)
    return TrajectoryBatch._trusted(batch.env_spec, **fields)


@runtime_checkable
class DatasetLike(Protocol):
    """A `trajkit.io.Dataset` or `trajkit.io.Episodes`. This package does not import `io`."""

    def _parts(self) -> list[tuple[int, int]]:
        """The trajectories and the bytes of each part, such as an append."""

    def __getitem__(self, index: slice, /) -> TrajectoryBatch: ...


def pieces_of(dataset: DatasetLike) -> list[slice]:
    """Runs of trajectories. None spans two appends, as joining those could drop history."""
    parts = dataset._parts()
    firsts = accumulate((count for count, _ in parts), initial=0)
    return [
        slice(first + rows.start, first + rows.stop)
        for first, (count, size) in zip(firsts, parts)
        for rows in columns.chunks(count, size // count)
    ]
