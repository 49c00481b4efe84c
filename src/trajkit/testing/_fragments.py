"""Made-up episodes, cut as a sampler would cut them."""

import collections

import numpy as np

from trajkit._util.arguments import check_count
from trajkit.data import TrajectoryBatch
from trajkit.testing._builders import make_trajectory_batch


def make_fragments(
    episodes: TrajectoryBatch | None = None, *, n_envs: int = 2, ticks: int = 8, stream_id: int = 0
) -> list[TrajectoryBatch]:
    """The batches of fragments that a Collector would give, if its envs played these episodes.

    They have a sampler's history, provenance and `episode_totals`. Episode i has the `episode_id`
    i, and goes to the first lane that is free. Near the end, lanes that have run out give no steps.

    Args:
        episodes: Whole ones. By default `make_trajectory_batch()`.
        n_envs: The number of lanes.
        ticks: The steps that each lane takes in a batch.
        stream_id: Give each made-up sampler its own.
    """
    episodes = make_trajectory_batch() if episodes is None else episodes
    if not isinstance(episodes, TrajectoryBatch):
        raise TypeError(f"episodes must be a TrajectoryBatch, but got {episodes!r:.60}")
    if not episodes.is_whole.all():
        raise ValueError(
            f"episodes must be whole, but trajectory {episodes.is_whole.argmin()} is not"
        )
    ticks, clocks = check_count("ticks", ticks), np.zeros(check_count("n_envs", n_envs), np.int64)
    lanes, lane_steps = np.empty((2, len(episodes)), np.int64)
    for index, length in enumerate(episodes.lengths.tolist()):
        lanes[index] = lane = clocks.argmin()
        lane_steps[index] = clocks[lane]
        clocks[lane] += length
    zeros = np.zeros_like(lanes)
    played = episodes.replace(
        provenance={
            "episode_id": np.arange(len(episodes)),
            "start_step": zeros,
            "lane": lanes,
            "policy_version": zeros,
            "stream_id": zeros + check_count("stream_id", stream_id, 0),
            "lane_step": lane_steps,
        }
    )
    pieces = collections.defaultdict(list)
    for index in lanes.argsort(kind="stable").tolist():
        first, length = int(lane_steps[index]), int(episodes.lengths[index])
        for number in range(first // ticks, (first + length - 1) // ticks + 1):
            start = number * ticks - first
            pieces[number].append(played.cut(index, max(start, 0), min(start + ticks, length)))
    return [TrajectoryBatch.concatenate(*pieces[number]) for number in sorted(pieces)]
