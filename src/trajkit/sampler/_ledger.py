"""Where trajectories begin and end, and the batch that this makes of a tape."""

from typing import Any, NamedTuple

import numpy as np

from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import (
    TIMEOUT,
    Columns,
    columns,
    concatenate_infos,
    first_non_finite,
    frames_before,
    tidy_infos,
)
from trajkit.sampler._tape import Tape

# An outcome is False (timed out), True (terminated) or CUT, so that the last step's type is
# TIMEOUT - outcome, unless that is less than the type which the step has anyway.
CUT = 3


class Origin(NamedTuple):
    """What a worker adds to its own numbers, to make a batch's provenance."""

    worker_number: int = 0
    first_id: int = 0
    first_lane: int = 0
    policy_version: int = 0


class Ledger:
    """What is known of the trajectories on the tape, and of the episodes that outlast it.

    An episode is known by its lane and its birth: the tick of its first step.

    Args:
        spec: The batches' spec.
        n_lanes: How many lanes there are.

    Attributes:
        endings: For the loop to append to, when trajectories end or are cut: the next tick; their
            lanes; and for each, its birth, outcome, last observation and final infos (or None).
    """

    def __init__(self, spec: EnvSpec, n_lanes: int) -> None:
        self._spec = spec
        self._n_lanes = n_lanes
        self.endings: list[tuple[Any, ...]] = []
        self._reset_infos: list[tuple[np.ndarray, dict[Any, Any]]] = []
        self._before: dict[str, Any] = {}

    def begin(self, tick: int, lanes: np.ndarray, infos: dict[Any, Any]) -> None:
        """Keep the reset infos of the episodes that begin at `tick`."""
        self._reset_infos.append((lanes + tick * self._n_lanes, infos))

    def assemble(
        self, tape: Tape, first_tick: int, n_frames: int, origin: Origin
    ) -> TrajectoryBatch:
        """The batch of all that has ended or been cut, lane by lane.

        Args:
            tape: The steps.
            first_tick: The tick at which the tape starts.
            n_frames: How many earlier observations `history` is to have.
            origin: For provenance and messages.
        """
        width = self._n_lanes
        stop_ticks, lanes, births, outcomes, last_observations, last_infos = self._take_endings()
        start_ticks = np.maximum(births, first_tick)
        start_steps = start_ticks - births
        is_later = start_steps.astype(bool)
        lengths = stop_ticks - start_ticks
        if tape.n_ticks == 1 and len(lanes) == width:
            fields, last_rows = tape.read(None), lanes
            step_types = np.maximum(is_later, TIMEOUT - outcomes, dtype=np.int8)
        else:
            stops = lengths.cumsum()
            starts, last_rows = stops - lengths, stops - 1
            # A row's slot is a tick after that of the row before, unless it starts a trajectory.
            firsts = (start_ticks - first_tick) * width + lanes
            firsts[1:] -= firsts[:-1] + (lengths[:-1] - 1) * width
            slots = np.full(stops[-1], width)
            slots[starts] = firsts
            fields = tape.read(slots.cumsum(out=slots))
            step_types = np.ones(len(slots), np.int8)
            step_types[starts] = is_later
            step_types[last_rows] = np.maximum(step_types[last_rows], TIMEOUT - outcomes)

        rewards = fields["rewards"] = _as_floats(fields["rewards"], origin)
        if (row := first_non_finite(rewards)) is not None:
            index = np.searchsorted(last_rows, row)
            step = start_steps[index] + lengths[index] - 1 - (last_rows[index] - row)
            raise ValueError(
                f"Rewards must be finite, but got {rewards[row]} in worker {origin.worker_number}, "
                f"lane {lanes[index]}, step {step} of the episode"
            )
        episodes = births * width + lanes
        return TrajectoryBatch._trusted(
            self._spec,
            **fields,
            step_types=step_types,
            last_observations=last_observations,
            lengths=lengths,
            episode_infos=self._episode_infos(episodes, outcomes) if self._reset_infos else {},
            last_agent_infos=last_infos,
            history=self._history(fields, lanes, is_later, lengths, last_rows, n_frames),
            provenance={
                "episode_id": episodes + origin.first_id,
                "start_step": start_steps,
                "lane": lanes + origin.first_lane,
                "policy_version": np.array(origin.policy_version).repeat(len(lanes)),
            },
        )

    def _take_endings(self) -> tuple[Any, ...]:
        """The endings as columns, lane by lane and then in time."""
        endings, self.endings = self.endings, []
        if len(endings) == 1:
            tick, lanes, births, outcomes, observations, infos = endings[0]
            return tick, lanes, births, np.asarray(outcomes, np.int8), observations, infos or {}
        ticks, lanes, births, outcomes, observations, infos = zip(*endings)
        sizes = list(map(len, lanes))
        joined = (
            np.repeat(ticks, sizes),
            np.concatenate(lanes),
            np.concatenate(births),
            np.concatenate(outcomes, dtype=np.int8),
            columns.concatenate(observations, "observations"),
            concatenate_infos(infos, sizes) if infos[0] is not None else {},
        )
        # numpy sorts small integers by radix, which is several times as fast.
        keys = joined[1].astype(np.min_scalar_type(self._n_lanes))
        return columns.take(joined, keys.argsort(kind="stable"))

    def _episode_infos(self, episodes: np.ndarray, outcomes: np.ndarray) -> dict[Any, Any]:
        """Each trajectory's reset infos. Those of unfinished episodes are kept for their rest."""
        keys, parts = zip(*self._reset_infos)
        known = np.concatenate(keys)
        order = known.argsort()
        rows = order[np.searchsorted(known, episodes, sorter=order).clip(max=len(known) - 1)]
        lacking = known[rows] != episodes
        sizes = list(map(len, keys))
        if lacking.any():
            rows[lacking] = len(known)
            parts, sizes = (*parts, {}), [*sizes, 1]
        infos = tidy_infos(columns.take(concatenate_infos(parts, sizes), rows))
        going_on = np.flatnonzero((outcomes == CUT) & ~lacking)
        self._reset_infos = []
        if infos and len(going_on):
            self._reset_infos.append((episodes[going_on], columns.take(infos, going_on)))
        return infos

    def _history(
        self,
        fields: dict[str, Any],
        lanes: np.ndarray,
        is_later: np.ndarray,
        lengths: np.ndarray,
        last_rows: np.ndarray,
        n_frames: int,
    ) -> dict[str, Any]:
        """What came before each trajectory. Keeps the same of each lane for the next batch."""
        flat = {"action": fields["actions"], "reward": fields["rewards"]}
        if self._before:
            history = {key: columns.take(part, lanes) for key, part in self._before.items()}
            if len(fresh := (~is_later).nonzero()[0]):
                for part in history.values():
                    _blank(part, fresh)
        else:
            history = columns.zeros(flat, len(lanes))
            if n_frames:
                history["observations"] = columns.map_leaves(
                    lambda leaf: np.zeros((len(lanes), n_frames, *leaf.shape[1:]), leaf.dtype),
                    fields["observations"],
                )
        if last_rows is lanes:
            latest, self._before = lanes, flat
        else:
            # A lane without a trajectory has no episode to go on with, so any row will do for it.
            latest = np.searchsorted(lanes, np.arange(self._n_lanes), "right") - 1
            self._before = columns.take(flat, last_rows[latest])
        if n_frames:
            stops = last_rows[latest] + 1
            self._before["observations"] = frames_before(
                fields["observations"],
                history["observations"],
                latest,
                stops - lengths[latest],
                stops,
            )
        return history


def _blank(part: Columns, rows: np.ndarray) -> None:
    if type(part) is np.ndarray and part.dtype.kind in "biuf":
        part[rows] = 0
    else:
        columns.put(part, rows, columns.zeros(part, 1))


def _as_floats(rewards: np.ndarray, origin: Origin) -> np.ndarray:
    if rewards.dtype.kind not in "biuf" or rewards.ndim > 2 or not rewards.size:
        raise ValueError(
            f"A reward must be a number or a vector of numbers, but the env in worker "
            f"{origin.worker_number} gave {rewards[0]!r}, in a column of dtype {rewards.dtype}"
        )
    return rewards if rewards.dtype.kind == "f" else rewards.astype(np.float64)
