"""The jobs that samplers deal to workers."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from trajkit._loop.destination import Destination, join_in_place
from trajkit.data import TrajectoryBatch
from trajkit.sampler._batches import Samples, join, size_of
from trajkit.sampler._runner import Report
from trajkit.sampler._scheduling.hosted import HostedWorker

# Rollouts are joined this often, since a small batch takes more memory than the steps in it.
_BATCHES_IN_BLOCK = 64


class Episodes(NamedTuple):
    """`quotas[i]` whole episodes in lane i, for a worker that takes quotas.

    After `budget` steps, each lane's present episode is its last.
    """

    quotas: np.ndarray
    budget: int | None = None

    def run(self, worker: HostedWorker, report: Report | None) -> Samples:
        assert worker.runner is not None
        return worker.runner.episodes(self.quotas, report, self.budget)


class Rollouts(NamedTuple):
    """So many of the worker's rollouts, or as many as reach `budget` steps."""

    n_rollouts: int
    budget: int | None = None

    def run(self, worker: HostedWorker, report: Report | None) -> Samples:
        if self.n_rollouts == 1:
            return worker.rollout()
        join_batches = _joiner(worker.destination)
        blocks: list[Samples] = []
        batches: list[Samples] = []
        steps = 0
        for _ in range(self.n_rollouts):
            if len(batches) == _BATCHES_IN_BLOCK:
                blocks.append(join_batches(batches))
                batches = []
            batches.append(worker.rollout())
            steps += size_of(batches[-1])
            if self.budget is not None and steps >= self.budget:
                break
            if report is not None:
                report(steps)
        return join_batches(blocks + batches)


class Trajectories(NamedTuple):
    """The first so many trajectories of as many rollouts as that takes."""

    n_trajectories: int

    def run(self, worker: HostedWorker, report: Report | None) -> Samples:
        batches: list[TrajectoryBatch] = []
        while (missing := self.n_trajectories - sum(map(len, batches))) > 0:
            batch = cast(TrajectoryBatch, worker.rollout())
            batches.append(batch if len(batch) <= missing else batch[:missing])
        return join(batches)


def _joiner(destination: Destination | None) -> Callable[..., Samples]:
    """How to join batches that will have been put in `destination`, which is still empty."""
    if destination is None:
        return join
    return functools.partial(join_in_place, arrays=dict(destination.free))
