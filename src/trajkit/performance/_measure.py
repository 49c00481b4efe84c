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
    Totals,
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
_KEYS = tuple(key for key in logged.READ_KEYS if key not in logged.TASK_KEYS)
_LOGGED_KEYS = frozenset(logged.READ_KEYS + logged.EPISODE_KEYS)
_FIRST = np.zeros(1, np.intp)
_CARRIED_AS = {"successes": "success", "task_names": "task_name", "task_ids": "task_id"}

UNKNOWN_PAST = (
    "its start was stored without episode totals, or its rewards or a logged info were replaced. "
    "Give every batch, in order, to one trajkit.performance.EpisodeTracker(discount), and log "
    "tracker.update(batch)."
)


def ended_episodes(
    batch: TrajectoryBatch, discount: float, *, with_tasks: bool
) -> EpisodeStatistics:
    """A sampler's episodes that end in the batch, each whole, and all hand-built trajectories."""
    is_carried, lacks_past = pasts(batch)
    if lacks_past.any():
        raise ValueError(_describe_unknown(batch, int(lacks_past.argmax())))
    infos = logged.fetch(stored(batch, "episode_infos"), logged.EPISODE_KEYS)
    rows = (has_ending(batch) | ~from_sampler(batch)).nonzero()[0]
    return with_reset_infos(
        measure(batch, discount, infos, with_tasks=with_tasks, rows=rows, is_carried=is_carried)
    )


def pasts(batch: TrajectoryBatch) -> tuple[np.ndarray, np.ndarray]:
    """bool `[N]` each: the endings of episodes begun earlier that carry totals, and the others."""
    is_late = has_ending(batch) & starts_mid_episode(batch) & from_sampler(batch)
    spans = batch.episode_totals.get("span")
    is_carried = is_late & (False if spans is None else spans[:, 1] > 0)
    return is_carried, is_late ^ is_carried


def measure(
    batch: TrajectoryBatch,
    discount: float,
    episode_infos: InfoColumns,
    *,
    with_tasks: bool,
    rows: np.ndarray | None = None,
    is_carried: np.ndarray | None = None,
) -> EpisodeStatistics:
    """The statistics of each trajectory's own steps. A score is the episode's, where it has one.

    Args:
        batch: Of N trajectories.
        discount: For the discounted returns.
        episode_infos: `[N, ...]`: those to keep.
        with_tasks: Whether to read the task infos.
        rows: The trajectories to give, ascending. By default, all.
        is_carried: bool `[N]`: those among them that get the figures of their whole episode.
    """
    keys = logged.READ_KEYS if with_tasks else _KEYS
    infos = logged.select(stored(batch, "env_infos"), keys)
    tasks = logged.select(episode_infos, logged.TASK_KEYS if with_tasks else ())
    own = {}
    if infos or tasks:
        infos |= logged.fetch(infos, logged.STEP_KEYS)
        for misfit in (*logged.misfits(infos), *logged.misfits(tasks)):
            # Not an error: the env may mean something else by this key, and the rest is of use.
            warnings.warn(misfit, stacklevel=1)
        own = logged.totals_of(infos, batch._starts)
    places, count = Places.of(batch.provenance, len(batch)), len(batch)
    lengths, shape = batch.lengths.astype(np.int64), (count, *batch.rewards.shape[1:])
    arrays = {
        "returns": np.empty(shape),
        "discounted_returns": np.empty(shape),
        "lengths": lengths,
        "terminated": batch.step_types[batch._stops - 1] == TERMINAL,
        "successes": own.get("success"),
        "task_names": own.get("task_name", np.empty(count, object)),
        "task_ids": own.get("task_id", np.empty(count, object)),
        "episode_ids": places.episode_id,
        "lanes": places.lane,
        "scores": _scores(batch, infos, own.get("score"), places.start_step),
        "stream_ids": places.stream_id if "stream_id" in (batch.provenance or ()) else None,
        "game_ids": logged.game_ids(episode_infos),
    }
    summed = np.arange(count) if rows is None else rows
    if is_carried is not None and len(late := is_carried.nonzero()[0]):
        summed = summed[~is_carried[summed]]
        for name, values in _whole_figures(batch, late, discount).items():
            column = arrays[name]
            arrays[name] = column = columns.zeros(values, count) if column is None else column
            column[late] = values
    if len(summed):
        sums = _sum_rewards(batch.rewards, batch._starts[summed], lengths[summed], discount)
        arrays["returns"][summed], arrays["discounted_returns"][summed] = sums
    if rows is not None and len(rows) < count:
        arrays = {name: each if each is None else each[rows] for name, each in arrays.items()}
        episode_infos = columns.take(episode_infos, rows)
    return EpisodeStatistics(discount, **arrays, episode_infos=episode_infos)


def plain_endings(batch: TrajectoryBatch, discount: float) -> EpisodeStatistics | None:
    """The episodes that end in a tick of a sampler's, in a fifth of the time that `measure` takes.

    None unless all carry their rewards, and there is nothing else to log.
    """
    carried, places, infos = batch.episode_totals, batch.provenance, batch.episode_infos
    if (
        carried.keys() != {"rewards", "span"}
        or len(batch) != batch.n_steps
        or places is None
        or not _LOGGED_KEYS.isdisjoint((*batch.env_infos, *infos))
    ):
        return None
    rows = (batch.step_types >= TERMINAL).nonzero()[0]
    lengths = places["start_step"][rows].astype(np.int64) + 1
    sums = np.empty((2, len(rows), *batch.rewards.shape[1:]))
    for index, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist())):
        start, stop = carried["span"][row].tolist()
        if stop - start != length:
            return None
        rewards = carried["rewards"][row][start:stop].astype(np.float64)
        sums[0, index] = np.add.reduceat(rewards, _FIRST)[0]  # which rounds as `measure` does
        sums[1, index] = np.add.reduceat((rewards.T * discount ** np.arange(length)).T, _FIRST)[0]
    no_tasks = columns.freeze(np.empty(len(rows), object))
    ids, lanes, streams = (
        places[key][rows].astype(np.int64, copy=False) if key in places else None
        for key in ("episode_id", "lane", "stream_id")
    )
    assert ids is not None and lanes is not None
    terminated = batch.step_types[rows] == TERMINAL
    return EpisodeStatistics(
        *(discount, sums[0], sums[1], lengths, terminated, None, no_tasks, no_tasks, ids, lanes),
        stream_ids=streams,
        episode_infos=columns.take(infos, rows),
    )


def with_earlier_steps(
    batch: TrajectoryBatch, own: EpisodeStatistics
) -> tuple[EpisodeStatistics, np.ndarray]:
    """With the whole episode's figures for each trajectory that ends one which began before it.

    Also returns bool `[N]`: those of them that carry no totals, and so keep their own figures.
    """
    is_carried, lacks_past = pasts(batch)
    infos = own.episode_infos
    return measure(batch, own.discount, infos, with_tasks=False, is_carried=is_carried), lacks_past


def _whole_figures(batch: TrajectoryBatch, rows: np.ndarray, discount: float) -> Totals:
    """Those that these trajectories carry, by their names in EpisodeStatistics."""
    assert batch.provenance is not None
    carried = columns.take(batch.episode_totals, rows)
    cells, (starts, stops) = carried["rewards"], carried["span"].T
    rewards, counts = cells[0], stops - starts
    if len(set(map(id, cells))) > 1:
        rewards, starts = totals.flat_rewards(carried)[0], counts.cumsum() - counts
    lengths = np.add(batch.provenance["start_step"][rows], batch.lengths[rows], dtype=np.int64)
    returns, discounted = _sum_rewards(rewards, starts, counts, discount)
    if "later_rewards" in carried:
        returns += carried["later_rewards"]
    if (is_long := counts < lengths).any():
        discounted[is_long & (discount**counts > _NEGLIGIBLE)] = np.nan
    return {
        "returns": returns,
        "discounted_returns": returns if discount == 1 else discounted,
        "lengths": lengths,
        **{name: carried[key] for name, key in _CARRIED_AS.items() if key in carried},
    }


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
    flat: np.ndarray, starts: np.ndarray, lengths: np.ndarray, discount: float
) -> tuple[np.ndarray, np.ndarray]:
    """The plain and the discounted sum of so many rows from each start, in float64."""
    stops = lengths.cumsum()
    places = stops - lengths  # if they lay end to end
    powers = discount ** np.arange(lengths.max(), dtype=np.float64)
    powers = powers.reshape(-1, *[1] * (flat.ndim - 1))
    plain, discounted = np.empty((2, len(lengths), *flat.shape[1:]))
    edges = [0, *(np.diff(places // _BLOCK).nonzero()[0] + 1).tolist(), len(lengths)]
    for block in map(slice, edges, edges[1:]):
        offsets, firsts = places[block] - places[block.start], starts[block]
        steps = columns.ranges(np.zeros_like(offsets), lengths[block])
        if (firsts - offsets == firsts[0]).all():
            rewards = flat[firsts[0] : firsts[0] + len(steps)].astype(np.float64)
        else:
            rewards = flat.take(steps + firsts.repeat(lengths[block]), 0)
            rewards = rewards.astype(np.float64, copy=False)
        plain[block] = np.add.reduceat(rewards, offsets)
        rewards *= powers.take(steps, 0)
        discounted[block] = np.add.reduceat(rewards, offsets)
    return plain, discounted
