"""Evaluation with one policy call a tick for all workers: in CentralSampler or VecSampler."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._util.streams import ENVS, EPISODE, POLICY, derived_seed
from trajkit.data import TrajectoryBatch
from trajkit.evaluation._single import refuse_vector_env
from trajkit.evaluation._tasks import with_episode_ids
from trajkit.sampler import Sampler
from trajkit.sampler._shared import HostedWorker, Report, run_jobs


class PlaySeeded(NamedTuple):
    """The job of playing these episodes side by side, each in an env seeded from its number."""

    entropy: int
    episodes: range
    n_lanes: int

    def run(self, worker: HostedWorker, report: Report | None) -> TrajectoryBatch:
        runner, first = worker.runner, self.episodes[0]
        assert runner is not None
        if runner.has_vector_env:
            refuse_vector_env()
        runner.seed_envs([derived_seed(self.entropy, k, EPISODE, ENVS) for k in self.episodes])
        runner.seed_policy(derived_seed(self.entropy, first, EPISODE, POLICY))
        quotas = (np.arange(self.n_lanes) < len(self.episodes)).astype(np.int64)
        return with_episode_ids(cast(TrajectoryBatch, runner.episodes(quotas)), self.episodes)


def play_merged(
    make_sampler: Callable[[object], Sampler],
    envs: Sequence[object],
    n_episodes: int,
    n_lanes: int,
    entropy: int,
) -> Iterator[TrajectoryBatch]:
    """The episodes in blocks of `n_lanes`, env by env. Episode k is in `envs[k % len(envs)]`."""
    for index, env in enumerate(envs[:n_episodes]):
        episodes = range(index, n_episodes, len(envs))
        with make_sampler(env) as sampler:
            for start in range(0, len(episodes), n_lanes):
                job = PlaySeeded(entropy, episodes[start : start + n_lanes], n_lanes)
                yield run_jobs(sampler, {0: job})[0]
