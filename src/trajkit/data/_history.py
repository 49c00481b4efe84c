"""What came before a step: `history`, the `prev_*` columns, and cutting trajectories."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._columns import Columns, ColumnsT
from trajkit.data._infos import concatenate_infos, mask_key
from trajkit.data._step_type import MID

if TYPE_CHECKING:
    from trajkit.data._trajectory_batch import TrajectoryBatch

SOURCES = {"action": "actions", "reward": "rewards", "observations": "observations"}
"""The flat column that each part of a history leads up to."""


def starts_mid_episode(batch: TrajectoryBatch) -> np.ndarray:
    """bool `[N]`: the trajectories that are known not to start at a reset."""
    first_types = batch.step_types[batch._starts]
    mid_episode = first_types == MID
    if batch.provenance is not None:
        mid_episode |= batch.provenance["start_step"] > 0
    elif batch.history and len(lone := np.flatnonzero(first_types > MID)):
        # A lone ending may be a whole episode, but not if something came before it.
        for _, before in columns.leaves(columns.take(batch.history, lone)):
            blank = columns.zeros(before, 1)
            mid_episode[lone] |= (before != blank).reshape(len(lone), -1).any(1)
    return mid_episode


def known_history(batch: TrajectoryBatch) -> dict[str, Columns]:
    """The batch's history, with zeros for a missing action or reward where those are right."""
    history = batch.history or {}
    if ("action" in history and "reward" in history) or starts_mid_episode(batch).any():
        return history
    blank = columns.zeros({"action": batch.actions, "reward": batch.rewards}, len(batch))
    return {**blank, **history}


def without_blanks(history: dict[str, Columns] | None) -> dict[str, Columns]:
    """The parts that are not all zeros, which say no more than missing ones."""
    return {
        key: part
        for key, part in (history or {}).items()
        if any(np.count_nonzero(leaf) for _, leaf in columns.leaves(part))
    }


def previous(batch: TrajectoryBatch, key: str, flat: ColumnsT) -> ColumnsT:
    """The action or the reward (`key`) before each step, given the batch's column of them."""
    history = known_history(batch)
    if key not in history:
        raise ValueError(
            f"prev_{key}s is unknown: trajectory {starts_mid_episode(batch).argmax()} is a "
            f"fragment that starts in mid-episode, and the batch has no history[{key!r}]. Give "
            f"history=; replace({key}s=...) drops the old one."
        )
    shifted = columns.map_leaves(lambda leaf: np.roll(leaf, 1, 0), flat)
    return columns.put(shifted, batch._starts, history[key])


def concatenate(batches: Sequence[TrajectoryBatch]) -> dict[str, Columns] | None:
    """The history of the batches end to end, as far as it is known for all of them."""
    histories = [batch.history or columns.EMPTY for batch in batches]
    joined: dict[str, Columns] = {}
    for key in SOURCES:
        parts = [history[key] for history in histories if key in history]
        if not parts or (key == "observations" and len(set(map(n_frames, parts))) > 1):
            continue
        if len(parts) < len(batches):
            lacking = [batch for batch, history in zip(batches, histories) if key not in history]
            if any(starts_mid_episode(batch).any() for batch in lacking):
                continue
            parts = [
                history[key] if key in history else columns.zeros(parts[0], len(batch))
                for batch, history in zip(batches, histories)
            ]
        joined[key] = columns.concatenate(parts, f"history[{key!r}]")
    return joined or None


def n_frames(frames: Columns) -> int:
    """The k of `[N, k, ...]` earlier observations."""
    return next(columns.leaves(frames))[1].shape[1]


def frames_before(
    observations: ColumnsT,
    earlier: Columns,
    owners: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
) -> ColumnsT:
    """The k observations before each of `rows`, oldest first.

    Row `rows[i]` is in, or one past, trajectory `owners[i]`, which begins at row `starts[i]` and
    has the k observations `earlier[owners[i]]` before that.
    """
    depth = n_frames(earlier)
    wanted = rows[:, None] + np.arange(-depth, 0)
    outside = np.nonzero(wanted < starts[:, None])
    slots = (wanted - starts[:, None] + depth)[outside]
    return columns.put(
        columns.take(observations, np.maximum(wanted, 0)),
        outside,
        columns.take(earlier, (owners[outside[0]], slots)),
    )


def chunk(batch: TrajectoryBatch, length: int) -> dict[str, Columns | None]:
    """The `[N, ...]` fields of the batch cut into pieces of at most `length` steps."""
    counts = -(-batch.lengths.astype(np.int64) // length)
    owners = np.repeat(np.arange(len(batch)), counts)
    offsets = columns.ranges(np.zeros_like(counts), counts) * length
    starts = batch._starts[owners] + offsets
    stops = np.minimum(starts + length, batch._stops[owners])
    later = np.flatnonzero(offsets)  # pieces that start at a new cut; `later - 1` end at one
    cuts = starts[later]

    fields: dict[str, Columns] = {
        "lengths": stops - starts,
        "last_observations": columns.put(
            columns.take(batch.last_observations, owners),
            later - 1,
            columns.take(batch.observations, cuts),
        ),
        "episode_infos": columns.take(batch.episode_infos, owners),
    }
    if batch.last_agent_infos and len(cuts):
        wanted = {*batch.last_agent_infos, *map(mask_key, batch.last_agent_infos)}
        shared = {key: column for key, column in batch.agent_infos.items() if key in wanted}
        joined = concatenate_infos(
            [batch.last_agent_infos, columns.take(shared, cuts)], [len(batch), len(cuts)]
        )
        source = owners.copy()
        source[later - 1] = len(batch) + np.arange(len(cuts))
        fields["last_agent_infos"] = columns.take(joined, source)
    if batch.provenance is not None:
        provenance = columns.take(batch.provenance, owners)
        start_steps = provenance["start_step"].astype(np.int64) + offsets  # uint64 gives floats
        fields["provenance"] = {**provenance, "start_step": start_steps}
    history: dict[str, Columns] = {}
    for key, before in known_history(batch).items():
        flat = getattr(batch, SOURCES[key])
        if key == "observations":
            history[key] = frames_before(flat, before, owners, batch._starts[owners], starts)
        else:
            history[key] = columns.put(
                columns.take(before, owners), later, columns.take(flat, cuts - 1)
            )
    return {**fields, "history": history or None}
