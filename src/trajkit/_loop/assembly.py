"""Turning a recording into a batch, for all rows at once."""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trajkit._loop.carried import history_of, next_history, take_reset_infos
from trajkit._loop.ledger import Fragments
from trajkit._loop.recording import CUT, Endings, Recording
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    MID,
    Columns,
    InfoColumns,
    columns,
    concatenate_infos,
    first_non_finite,
)


class Origin(NamedTuple):
    """What a worker adds to the loop's own numbers, to make a batch's provenance.

    Attributes:
        worker_number: For messages.
        first_id: Is added to the episode numbers.
        first_lane: Is added to the lanes.
        policy_version: That of the whole batch.
        worker_starts: For messages: each worker's first lane, where the loop runs those of several.
        stream: With `first_id`, it makes the `stream_id`. None leaves that and `lane_step` out.
    """

    worker_number: int = 0
    first_id: int = 0
    first_lane: int = 0
    policy_version: int = 0
    worker_starts: tuple[int, ...] = (0,)
    stream: int | None = None

    def name_of(self, lane: int) -> str:
        """As in "worker 1, lane 3"."""
        index = bisect.bisect(self.worker_starts, lane) - 1
        return f"worker {self.worker_number + index}, lane {lane - self.worker_starts[index]}"


def assemble(
    recording: Recording,
    spec: EnvSpec,
    n_ticks: int,
    n_frames: int,
    origin: Origin,
    has_false_records: Callable[[], bool],
    final_infos_of: Callable[[Columns], InfoColumns] | None = None,
) -> TrajectoryBatch:
    """The batch of all trajectories that have ended or been cut, lane by lane.

    The recording then holds only what the next batch needs of the episodes that go on.

    Args:
        recording: With at least one ending.
        spec: The batch's.
        n_ticks: How many it spans.
        n_frames: How many earlier observations `history` is to have.
        origin: For provenance and messages.
        has_false_records: The env's. It is asked only if there are records of episodes.
        final_infos_of: Gives the agent infos of last observations, if the endings lack them.
    """
    ends = _take_endings(recording)
    if recording.device is not None:
        last = columns.to_device(ends.last_observations, recording.device)
        ends = ends._replace(last_observations=last)
    if final_infos_of is not None:
        ends = ends._replace(last_agent_infos=final_infos_of(ends.last_observations))
    lanes, end_types = ends.lanes, np.asarray(ends.end_types, np.int8)
    is_one_step = n_ticks == 1 and _all_have_stepped(recording, lanes)
    start_ticks = np.maximum(ends.episode_start_ticks, recording.first_tick)
    start_steps = start_ticks - ends.episode_start_ticks
    lengths = _repeated(1, len(lanes)) if is_one_step else ends.stop_ticks - start_ticks
    is_continued = start_steps.astype(bool)
    steps = recording.steps.read(lanes, start_ticks, lengths)
    rewards = checked_rewards(steps.rewards, origin, lanes, start_steps, lengths)
    steps = steps if rewards is steps.rewards else steps._replace(rewards=rewards)
    episodes = recording.episode_numbers(ends.episode_start_ticks, lanes)
    optional = _mark_unknown_finals(recording, episodes, ends) if recording.without_final else {}
    after_gaps = None
    if recording.after_gaps:
        after_gaps = np.isin(episodes, np.concatenate(recording.after_gaps))
        recording.after_gaps = []

    # A first row is FIRST (0), or MID (1) if its episode began earlier. An ending outranks both.
    if is_one_step:  # the rows need no sorting or searching
        step_types = np.maximum(is_continued, end_types)
        history = history_of(recording.history, steps, None, is_continued, n_frames)
        recording.history = next_history(None, steps, history, lanes, lengths, lanes)
        totals = recording.ledger.add_tick(lanes, start_steps, end_types, rewards, steps.env_infos)
    else:
        last_rows = lengths.cumsum() - 1
        step_types = np.full(len(rewards), MID, np.int8)
        step_types[last_rows - lengths + 1] = is_continued
        step_types[last_rows] = np.maximum(step_types[last_rows], end_types)
        history = history_of(recording.history, steps, lanes, is_continued, n_frames)
        recording.history = next_history(
            recording.n_lanes, steps, history, lanes, lengths, last_rows
        )
        fragments = Fragments(lanes, start_steps, lengths, end_types, rewards, steps.env_infos)
        totals = recording.ledger.add(fragments, after_gaps)
    if "episode" in steps.env_infos and has_false_records():
        totals["false_record"] = end_types != CUT
    if totals:
        optional["episode_totals"] = totals
    provenance = {
        "episode_id": episodes + origin.first_id if origin.first_id else episodes,
        "start_step": start_steps,
        "lane": lanes + origin.first_lane,
        "policy_version": _repeated(origin.policy_version, len(lanes)),
    }
    if origin.stream is not None:
        provenance["stream_id"] = _repeated(origin.stream + origin.first_id, len(lanes))
        provenance["lane_step"] = _count_lane_steps(
            recording, lanes, lengths, after_gaps, is_one_step
        )
    return TrajectoryBatch._trusted(
        spec,
        **steps._asdict(),
        step_types=step_types,
        last_observations=ends.last_observations,
        lengths=lengths,
        episode_infos=take_reset_infos(recording, episodes, end_types),
        last_agent_infos=ends.last_agent_infos,
        history=history,
        provenance=provenance,
        **optional,
    )


def _all_have_stepped(recording: Recording, lanes: np.ndarray) -> bool:
    """Whether there is a row and a trajectory for each lane, and nothing was lost."""
    is_complete = not (recording.after_gaps or recording.without_final)
    return is_complete and recording.steps.n_rows == len(lanes) == recording.n_lanes


@functools.lru_cache(8)
def _repeated(value: int, count: int) -> np.ndarray:
    """Batches can share it, since they make it read-only."""
    column = np.empty(count, np.int64)
    column.fill(value)
    return column


def _take_endings(recording: Recording) -> Endings:
    """All the endings, lane by lane and then in time."""
    endings, recording.endings = recording.endings, []
    if len(endings) == 1:
        return endings[0]
    stop_ticks, lanes, start_ticks, end_types, observations, infos = zip(*endings)
    sizes = list(map(len, lanes))
    all_lanes = np.concatenate(lanes)
    # numpy sorts small integers by radix, which is several times as fast.
    order = all_lanes.astype(np.min_scalar_type(recording.n_lanes)).argsort(kind="stable")
    return Endings(
        np.repeat(stop_ticks, sizes)[order],
        all_lanes[order],
        np.concatenate(start_ticks)[order],
        np.concatenate(end_types, dtype=np.int8)[order],
        columns.take(columns.concatenate(observations, "observations"), order),
        columns.take(concatenate_infos(infos, sizes), order),
    )


def _count_lane_steps(
    recording: Recording,
    lanes: np.ndarray,
    lengths: np.ndarray,
    after_gaps: np.ndarray | None,
    is_one_step: bool,
) -> np.ndarray:
    """`[N]`: the steps that each trajectory's lane took before it. A gap counts as one."""
    before = recording.lane_steps
    if before is None:
        before = np.zeros(recording.n_lanes, np.int64)
    if is_one_step:
        recording.lane_steps = before + lengths
        return before
    spans = lengths if after_gaps is None else lengths + after_gaps
    totals = np.bincount(lanes, spans, recording.n_lanes).astype(np.int64)
    recording.lane_steps = before + totals
    return spans.cumsum() - lengths + (recording.lane_steps - totals.cumsum())[lanes]


def _mark_unknown_finals(
    recording: Recording, episodes: np.ndarray, ends: Endings
) -> dict[str, Columns]:
    """`last_observation_known`. What the policy said of the zeros in their place is erased."""
    is_unknown = np.isin(episodes, np.concatenate(recording.without_final))
    recording.without_final = []
    if not is_unknown.any():
        return {}
    columns.put(ends.last_agent_infos, is_unknown, columns.zeros(ends.last_agent_infos, 1))
    return {"last_observation_known": ~is_unknown}


def checked_rewards(
    rewards: np.ndarray,
    origin: Origin,
    lanes: np.ndarray,
    start_steps: np.ndarray,
    lengths: np.ndarray,
) -> np.ndarray:
    """The `[S, ...]` rewards of these `[N]` trajectories, as floats."""
    kind = rewards.dtype.kind
    if kind not in "biuf" or rewards.ndim > 2 or not rewards.size:
        raise ValueError(
            f"A reward must be a number or a vector of numbers, but the env in worker "
            f"{origin.worker_number} gave {rewards[0]!r}, in a column of dtype {rewards.dtype}"
        )
    if kind != "f":
        return rewards.astype(np.float64)
    if (row := first_non_finite(rewards)) is not None:
        stops = lengths.cumsum()
        index = stops.searchsorted(row, "right")
        step = start_steps[index] + lengths[index] - (stops[index] - row)
        raise ValueError(
            f"Rewards must be finite, but got {rewards[row]} in {origin.name_of(lanes[index])}, "
            f"step {step} of the episode"
        )
    return rewards
