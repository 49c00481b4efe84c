"""Deciding beforehand who samples what, so that neither timing nor length picks the episodes."""

import math
from collections.abc import Sequence

import numpy as np

from trajkit._engine.protocol import Capacity, Plan
from trajkit._state import State

_MOST_STEPS = 1.8  # the budgets of a call, as a multiple of the steps that it asks for
_STORED = ("cursor", "exact_cursor", "mean_length", "weight", "n_unmeasured", "worker_means")


class Dealer:
    """Turns a number of steps into waves of plans, one for each worker that has a share.

    Whole episodes are dealt to the lanes in turn, as many as the recent mean length calls for. Two
    rules keep a batch near its size when that mean is out of date, and neither picks episodes by
    their length. After an update, and until every lane has played, a wave is small enough even if
    all its episodes reach the limit. And each later plan has a budget of steps, after which it
    finishes its open episodes and starts no more.
    """

    def __init__(self) -> None:
        self._cursor = 0  # the turn of the lane that is dealt the next episode
        self._exact_cursor = 0  # the same for `exactly`
        self._capacities: Sequence[Capacity] = ()
        self._widths: list[int] = []
        self._dealt: dict[int, int] = {}  # each worker's episodes, or rollouts, in the last wave
        self._budgets: dict[int, int] = {}
        self._mean_length: float | None = None
        self._weight = self._n_unmeasured = 0
        self._worker_means: dict[int, float] = {}

    def state(self) -> State:
        """Whose turn it is, and what is known of the episodes' lengths."""
        return {name: getattr(self, f"_{name}") for name in _STORED}

    def load(self, state: State) -> None:
        """Go on from there, after any `set_capacities`."""
        vars(self).update({f"_{name}": state[name] for name in _STORED})

    def set_capacities(self, capacities: Sequence[Capacity]) -> None:
        """Take the workers' capacities, at the start and after each change of envs."""
        if len({capacity.n_ticks is None for capacity in capacities}) > 1:
            raise ValueError("A sampler's workers must all give fragments, or all whole episodes")
        self._capacities = capacities
        self._widths = [capacity.n_lanes if capacity.takes_quotas else 1 for capacity in capacities]
        # The first lane of every worker comes before any second one, so that all share the work.
        lanes = sorted(
            (lane, worker) for worker, width in enumerate(self._widths) for lane in range(width)
        )
        self._turns = np.argsort([worker for _, worker in lanes], kind="stable")
        self._steps_per_round = sum(capacity.steps_per_rollout for capacity in capacities)
        limits = [getattr(capacity.spec, "max_episode_length", None) for capacity in capacities]
        self._longest: float | None = None
        if all(limits):
            # A rollout that is dealt whole has an episode in each lane.
            self._longest = max(filter(None, limits)) * (capacities[0].n_lanes // self._widths[0])
        self._mean_length, self._weight = self._longest, 0
        self._worker_means = {}
        self.expect_other_lengths()

    def expect_other_lengths(self) -> None:
        """The policy or the envs have changed."""
        self._n_unmeasured = sum(self._widths)

    def wave(self, count: int, n_steps: int, default_limit: int | None) -> dict[int, Plan]:
        """Plans for what `n_steps` lack of `count`. Give `update_mean_length` their results."""
        remaining = count - n_steps
        if self._steps_per_round:
            n_rollouts = -(-remaining // self._steps_per_round)
            return {
                worker: Plan(None, capacity.n_ticks, n_rollouts)
                for worker, capacity in enumerate(self._capacities)
            }
        n_lanes, longest = len(self._turns), self._longest or default_limit
        n_dealt = math.ceil(remaining / (self._mean_length or default_limit or remaining))
        if self._n_unmeasured > 0:
            n_dealt = min(n_dealt, n_lanes + int(remaining // longest if longest else 0))
        each, extra = divmod(n_dealt, n_lanes)
        quotas = each + ((self._turns - self._cursor) % n_lanes < extra)
        self._cursor = (self._cursor + extra) % n_lanes
        shares = np.split(quotas, np.cumsum(self._widths[:-1], dtype=int))
        self._dealt = {
            worker: int(share.sum()) for worker, share in enumerate(shares) if share.any()
        }
        self._budgets = self._share_out(_MOST_STEPS * count - n_steps)
        return {
            worker: Plan(shares[worker], budget=self._budgets.get(worker))
            if self._capacities[worker].takes_quotas
            else Plan(n_rollouts=n_rollouts, budget=self._budgets.get(worker))
            for worker, n_rollouts in self._dealt.items()
        }

    def update_mean_length(self, sizes: Sequence[int]) -> None:
        """Learn how long episodes are from the steps that each plan of the last wave gave."""
        if not any(sizes):
            raise ValueError("The workers' episodes have no steps in them")
        if self._steps_per_round:
            return
        n_steps, n_dealt = sum(sizes), sum(self._dealt.values())
        # Waves count by their steps, so a small one that tops a call up hardly moves the mean.
        known = (self._mean_length or 0) * self._weight
        self._mean_length = (known + n_steps * n_steps / n_dealt) / (self._weight + n_steps)
        self._weight = max(n_steps, self._weight) // 2
        if self._n_unmeasured > 0:  # the earlier waves may say nothing of these episodes
            self._mean_length = max(self._mean_length, n_steps / n_dealt)
        self._n_unmeasured -= n_dealt
        for (worker, count), size in zip(self._dealt.items(), sizes):
            # Quick to rise and slow to fall, so that luck in a small wave leaves no tight budget.
            mean, before = size / count, self._worker_means.get(worker, 0)
            self._worker_means[worker] = max(mean, (mean * count + before * 16) / (count + 16))
            if size >= self._budgets.get(worker, math.inf):
                self._worker_means.clear()
                self.expect_other_lengths()
                break

    def _share_out(self, n_steps: float) -> dict[int, int]:
        """Each plan's budget: a part of `n_steps`, by the steps that it is expected to take."""
        if self._n_unmeasured > 0:  # the wave is too small to need any
            return {}
        means = self._worker_means
        expected = {worker: count * means[worker] for worker, count in self._dealt.items()}
        scale = n_steps / sum(expected.values())
        return {worker: math.ceil(scale * steps) for worker, steps in expected.items()}

    def exactly(self, count: int, n_groups: int) -> dict[int, Plan]:
        """Plans for `count` episodes from each worker, or each that a worker stands in for."""
        if self._steps_per_round and not all(
            capacity.takes_quotas for capacity in self._capacities
        ):
            raise ValueError(
                "A FragmentWorker with a rollout of its own cannot give whole episodes. Use "
                "obtain_samples, or another worker_class."
            )
        plans: dict[int, Plan] = {}
        for worker, capacity in enumerate(self._capacities):
            groups = n_groups if capacity.n_lanes % n_groups == 0 else 1
            width = capacity.n_lanes // groups
            each, extra = divmod(count * n_groups // groups, width)
            quotas = np.tile(
                each + ((np.arange(width) - self._exact_cursor) % width < extra), groups
            )
            plans[worker] = Plan(quotas if capacity.takes_quotas else np.array([count]))
        self._exact_cursor += count * n_groups // groups
        return plans
