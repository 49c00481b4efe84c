"""Reducing a batch to a few figures for each episode that ends in it."""

import dataclasses
import warnings

import numpy as np

from trajkit.data import TrajectoryBatch
from trajkit.data._shared import (
    TERMINAL,
    InfoColumns,
    InfoMapping,
    Places,
    columns,
    from_sampler,
    has_ending,
    logged,
    starts_mid_episode,
    stored,
    totals,
)
from trajkit.performance._statistics import EpisodeStatistics

# Steps reduced at a time. Temporaries of this size stay in the cache.
_BLOCK = 2**15
# Rewards that weigh less than this, beside an episode's first, are lost in its sum's rounding.
_NEGLIGIBLE = 1e-14

UNKNOWN_PAST = (
    "its start was stored without episode totals, or its rewards or a logged info were replaced. "
    "Give every batch, in order, to one trajkit.performance.EpisodeTracker(discount), and log "
    "tracker.update(batch)."
)


def ended_episodes(
    batch: TrajectoryBatch, discount: float, *, with_tasks: bool
) -> EpisodeStatistics:
    """A sampler's episodes that end in the batch, each whole, and all hand-built trajectories."""
    infos = logged.fetch(stored(batch, "episode_infos"), logged.EPISODE_KEYS)
    episodes = measure(batch, discount, infos, with_tasks=with_tasks)
    if batch.provenance is not None and not batch.is_whole.all():
        episodes, lacks_past = with_earlier_steps(batch, episodes)
        if lacks_past.any():
            raise ValueError(_describe_unknown(batch, int(lacks_past.argmax())))
        episodes = episodes[has_ending(batch) | ~from_sampler(batch)]
    return with_reset_infos(episodes)


def measure(
    batch: TrajectoryBatch, discount: float, episode_infos: InfoColumns, *, with_tasks: bool
) -> EpisodeStatistics:
    """The statistics of each trajectory's own steps. A score is the episode's, where it has one."""
    keys = [
        key for key in (*logged.STEP_KEYS, "episode") if with_tasks or key not in logged.TASK_KEYS
    ]
    infos = logged.select(stored(batch, "env_infos"), keys)
    infos |= logged.fetch(infos, logged.STEP_KEYS)
    tasks = logged.select(episode_infos, logged.TASK_KEYS if with_tasks else ())
    for misfit in (*logged.misfits(infos), *logged.misfits(tasks)):
        # Not an error: the env may mean something else by this key, and the rest is still of use.
        warnings.warn(misfit, stacklevel=1)
    own, no_tasks = logged.totals_of(infos, batch._starts), np.empty(len(batch), object)
    returns, discounted_returns = _sum_rewards(batch.rewards, batch.lengths, discount)
    places = Places.of(batch.provenance, len(batch))
    return EpisodeStatistics(
        discount=discount,
        returns=returns,
        discounted_returns=discounted_returns,
        lengths=batch.lengths.astype(np.int64),
        terminated=batch.step_types[batch._stops - 1] == TERMINAL,
        successes=own.get("success"),
        task_names=own.get("task_name", no_tasks),
        task_ids=own.get("task_id", no_tasks),
        episode_ids=places.episode_id,
        lanes=places.lane,
        scores=_scores(batch, infos, own.get("score"), places.start_step),
        stream_ids=places.stream_id if "stream_id" in (batch.provenance or ()) else None,
        game_ids=logged.game_ids(episode_infos),
        episode_infos=episode_infos,
    )


def with_earlier_steps(
    batch: TrajectoryBatch, own: EpisodeStatistics
) -> tuple[EpisodeStatistics, np.ndarray]:
    """With the whole episode's figures for each trajectory that ends one which began before it.

    Also returns bool `[N]`: those of them that carry no totals, and so keep their own figures.
    """
    carried, is_late = batch.episode_totals, has_ending(batch) & starts_mid_episode(batch)
    is_late &= from_sampler(batch)
    if "rewards" not in carried or batch.provenance is None:
        return own, is_late
    is_known = is_late & (carried["span"][:, 1] > 0)
    if not len(rows := np.flatnonzero(is_known)):
        return own, is_late

    rewards, counts = totals.flat_rewards(columns.take(carried, rows))
    discount = own.discount
    lengths = batch.provenance["start_step"][rows].astype(np.int64) + own.lengths[rows]
    returns, discounted = _sum_rewards(rewards, counts, discount)
    if "later_rewards" in carried:
        returns += carried["later_rewards"][rows]
    if (is_long := counts < lengths).any():
        discounted[is_long & (discount**counts > _NEGLIGIBLE)] = np.nan
    whole = {
        "returns": returns,
        "discounted_returns": returns if discount == 1 else discounted,
        "lengths": lengths,
    }
    for name, key in (
        ("successes", "success"),
        ("task_names", "task_name"),
        ("task_ids", "task_id"),
    ):
        if key in carried:
            whole[name] = carried[key][rows]
    arrays = {name: array for name in whole if (array := getattr(own, name)) is not None}
    return own._with(**totals.put(arrays, len(own), rows, whole)), is_late & ~is_known


def with_reset_infos(episodes: EpisodeStatistics) -> EpisodeStatistics:
    """With the pay before an agent's first turn, and the reset's task where no step named one."""
    infos = episodes.episode_infos
    if not infos or not len(episodes):
        return episodes
    tasks = {"task_name": episodes.task_names, "task_id": episodes.task_ids}
    names, ids = logged.with_reset_tasks(tasks, infos).values()
    episodes = dataclasses.replace(episodes, task_names=names, task_ids=ids)
    if (pay := logged.early_pay(infos)) is None:
        return episodes
    returns, discounted = (
        (own.T + pay).T for own in (episodes.returns, episodes.discounted_returns)
    )
    return dataclasses.replace(episodes, returns=returns, discounted_returns=discounted)


def _describe_unknown(batch: TrajectoryBatch, index: int) -> str:
    start = f"Trajectory {index} ends an episode whose earlier steps are unknown: "
    if Places.of(batch.provenance, len(batch)).start_step[index] >= 0:
        return start + UNKNOWN_PAST
    return start + (
        "its worker gave no provenance. Have the worker give provenance=, by which the sampler and "
        "EpisodeTracker join fragments."
    )


def _scores(
    batch: TrajectoryBatch, infos: InfoMapping, sums: np.ndarray | None, start_steps: np.ndarray
) -> np.ndarray | None:
    """float64 `[N]`: the sum of EnvPool's raw rewards, else RecordEpisodeStatistics' return."""
    carried = batch.episode_totals
    if sums is None and "score" not in carried and "episode" not in infos:
        return None
    ends = has_ending(batch)
    lengths = np.maximum(start_steps, 0) + batch.lengths.astype(np.int64)
    recorded = logged.recorded_scores(infos, batch._stops - 1, lengths)
    if recorded is not None:
        recorded[~ends | carried.get("false_record", False)] = np.nan
    if sums is None and "score" not in carried:
        return None if recorded is None or np.isnan(recorded).all() else recorded
    sums = np.full(len(batch), np.nan) if sums is None else sums
    sums = np.where(ends, totals.game_scores(batch, infos, sums), sums)
    return (
        sums if recorded is None or recorded.ndim > 1 else np.where(np.isnan(sums), recorded, sums)
    )


def _sum_rewards(
    flat: np.ndarray, lengths: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each trajectory's plain and discounted sum, in float64."""
    stops = lengths.cumsum(dtype=np.int64)
    starts = np.concatenate([[0], stops[:-1]])
    powers = discount ** np.arange(int(lengths.max()), dtype=np.float64)
    powers = powers.reshape(-1, *[1] * (flat.ndim - 1))
    plain, discounted = np.empty((2, len(lengths), *flat.shape[1:]))
    edges = [0, *(np.flatnonzero(np.diff(starts // _BLOCK)) + 1).tolist(), len(lengths)]
    for block in map(slice, edges, edges[1:]):
        first_row = starts[block.start]
        rewards = flat[first_row : stops[block.stop - 1]].astype(np.float64)
        offsets = starts[block] - first_row
        plain[block] = np.add.reduceat(rewards, offsets)
        rewards *= powers.take(columns.ranges(np.zeros_like(offsets), lengths[block]), 0)
        discounted[block] = np.add.reduceat(rewards, offsets)
    return plain, discounted
