"""Deciding beforehand who samples what, so that neither timing nor length picks the episodes."""

import math
from collections.abc import Sequence

import numpy as np

from trajkit.sampler._scheduling.jobs import Episodes, Rollouts, Trajectories
from trajkit.sampler._scheduling.messages import Job, Layout


class Dealer:
    """Turns a number of steps into waves of jobs, one for each worker that has a share."""

    def __init__(self) -> None:
        self.knows_layouts = False
        self._cursor = 0  # the turn of the lane that is dealt the next episode
        self._exact_cursor = 0  # the same for `exactly`
        self._layouts: Sequence[Layout] = ()

    def set_layouts(self, layouts: Sequence[Layout]) -> None:
        """Take the workers' layouts, at the start and after each change of envs."""
        if len({layout.steps_per_round is None for layout in layouts}) > 1:
            raise ValueError("A sampler's workers must all give fragments, or all whole episodes")
        self.knows_layouts = True
        self._layouts = layouts
        self._widths = [layout.n_lanes if layout.takes_quotas else 1 for layout in layouts]
        # The first lane of every worker comes before any second one, so that all share the work.
        lanes = sorted(
            (lane, worker) for worker, width in enumerate(self._widths) for lane in range(width)
        )
        self._turns = np.argsort([worker for _, worker in lanes], kind="stable")
        self._steps_per_round = sum(layout.steps_per_round or 0 for layout in layouts)
        limits = [getattr(layout.spec, "max_episode_length", None) for layout in layouts]
        self._mean_length: float | None = None
        if all(limits):
            # A rollout that is dealt whole has an episode in each lane.
            self._mean_length = max(filter(None, limits)) * (layouts[0].n_lanes // self._widths[0])
        self._weight = self._dealt = 0

    def wave(self, remaining: int, default_limit: int | None) -> dict[int, Job]:
        """Jobs for about `remaining` steps. Call `update_mean_length` with how many they gave."""
        if self._steps_per_round:
            job = Rollouts(-(-remaining // self._steps_per_round))
            return dict.fromkeys(range(len(self._layouts)), job)
        self._dealt = math.ceil(remaining / (self._mean_length or default_limit or remaining))
        n_lanes = len(self._turns)
        each, extra = divmod(self._dealt, n_lanes)
        quotas = each + ((self._turns - self._cursor) % n_lanes < extra)
        self._cursor = (self._cursor + extra) % n_lanes
        shares = np.split(quotas, np.cumsum(self._widths[:-1], dtype=int))
        return {
            worker: Episodes(share) if layout.takes_quotas else Rollouts(int(share[0]))
            for worker, (layout, share) in enumerate(zip(self._layouts, shares))
            if share.any()
        }

    def update_mean_length(self, n_steps: int) -> None:
        """Learn from the last wave how long episodes are."""
        if not self._steps_per_round:
            # Waves count by their steps, so a small one that tops a call up hardly moves the mean.
            known = (self._mean_length or 0) * self._weight
            self._mean_length = (known + n_steps * n_steps / self._dealt) / (self._weight + n_steps)
            self._weight = max(n_steps, self._weight) // 2

    def exactly(self, count: int, n_groups: int) -> dict[int, Job]:
        """Jobs for `count` episodes from each worker, or each group that a worker stands in for."""
        if self._steps_per_round and not all(layout.takes_quotas for layout in self._layouts):
            raise ValueError(
                "A FragmentWorker with a rollout of its own cannot give whole episodes. Use "
                "obtain_samples, or another worker_class."
            )
        jobs: dict[int, Job] = {}
        for worker, layout in enumerate(self._layouts):
            groups = n_groups if layout.n_lanes % n_groups == 0 else 1
            width = layout.n_lanes // groups
            each, extra = divmod(count * n_groups // groups, width)
            quotas = np.tile(
                each + ((np.arange(width) - self._exact_cursor) % width < extra), groups
            )
            jobs[worker] = Episodes(quotas) if layout.takes_quotas else Trajectories(count)
        self._exact_cursor += count * n_groups // groups
        return jobs
