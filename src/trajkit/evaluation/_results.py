"""Numbering, joining and ordering what rounds give: a batch, or one for each agent of a game."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from trajkit._engine.samples import Samples, join
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import FrozenDict
from trajkit.evaluation._rounds import Round
from trajkit.evaluation._tasks import join_tasks

_STREAM_KEYS = ("stream_id", "lane_step")  # no evaluation episode follows on from another


def numbered(samples: Samples, played: Round, n_lanes: int) -> Samples:
    """With the evaluation's numbers as `episode_id`, or for games as `game_id`."""
    numbers = np.array([episode for lane in played.lanes for episode in lane])
    if isinstance(samples, TrajectoryBatch):  # which is lane by lane, and then in time
        return _with_provenance(samples, episode_id=numbers)
    ids = np.unique(np.concatenate([np.zeros(0, np.int64), *map(_numbers_in, samples.values())]))
    if len(ids) != len(numbers):
        raise ValueError("A game ended before any of its agents had acted")
    # A game's id is its first tick, times the number of lanes, plus its lane.
    by_id = numbers[(ids % n_lanes).argsort(kind="stable").argsort()]
    renumbered = {}
    for name, batch in samples.items():
        infos = {**batch.episode_infos, "game_id": by_id[ids.searchsorted(_numbers_in(batch))]}
        renumbered[name] = _replaced(batch, episode_infos=infos)
    return FrozenDict(renumbered)


def episodes_in(samples: Samples) -> set[int]:
    """The numbers of its episodes, or of its games."""
    if isinstance(samples, TrajectoryBatch):
        return set(_episode_ids(samples).tolist())
    return {number for batch in samples.values() for number in _numbers_in(batch).tolist()}


def join_results(results: Sequence[Samples]) -> Samples:
    """End to end."""
    batches = [each for each in results if isinstance(each, TrajectoryBatch)]
    if not batches:
        return join(results)
    if len(batches) < len(results):
        raise ValueError("A list of envs must be all games, or all envs with one agent")
    return join_tasks(batches)


def in_order(results: Sequence[Samples]) -> Samples:
    """Joined, with trajectory k as episode k. An agent's trajectories go game by game."""
    samples = join_results(results)
    if isinstance(samples, TrajectoryBatch):
        return _sorted(samples, _episode_ids(samples))
    ordered, n_ids = {}, 0
    for name, batch in samples.items():
        ids = np.arange(n_ids, n_ids := n_ids + len(batch))
        ordered[name] = _with_provenance(_sorted(batch, _numbers_in(batch)), episode_id=ids)
    return FrozenDict(ordered)


def in_one_lane(batch: TrajectoryBatch) -> TrajectoryBatch:
    """As if the episodes had been played one after another, so that no layout shows."""
    return _with_provenance(batch, lane=np.zeros(len(batch), np.int64))


def _episode_ids(batch: TrajectoryBatch) -> np.ndarray:
    assert batch.provenance is not None
    return batch.provenance["episode_id"]


def _numbers_in(agent_batch: TrajectoryBatch) -> np.ndarray:
    return cast(np.ndarray, agent_batch.episode_infos["game_id"])


def _sorted(batch: TrajectoryBatch, keys: np.ndarray) -> TrajectoryBatch:
    return batch if (np.diff(keys) >= 0).all() else batch[keys.argsort(kind="stable")]


def _with_provenance(batch: TrajectoryBatch, **changes: np.ndarray) -> TrajectoryBatch:
    kept = {key: own for key, own in (batch.provenance or {}).items() if key not in _STREAM_KEYS}
    return _replaced(batch, provenance={**kept, **changes})


def _replaced(batch: TrajectoryBatch, **fields: object) -> TrajectoryBatch:
    return TrajectoryBatch._trusted(batch.env_spec, **{**batch._stored_fields(), **fields})
