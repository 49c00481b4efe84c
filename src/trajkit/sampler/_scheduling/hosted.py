"""The interface through which jobs reach a worker, whether it is trajkit's or the user's."""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from trajkit._stepping.destination import Destination
from trajkit.data import TrajectoryBatch
from trajkit.data._shared import starts_mid_episode
from trajkit.sampler._batches import Samples
from trajkit.sampler._lanes import Options
from trajkit.sampler._workers import Worker, runner_of, takes_quotas

# The episode ids of one incarnation of a worker span at most 2 ** this.
_ID_BITS = 40
# A user's worker does not say how many lanes it has, so their numbers are 2 ** this apart.
_LANE_BITS = 20


class JobContext(NamedTuple):
    """What only the sampler knows.

    Attributes:
        total_steps: The steps in all batches so far.
        first_lane: The worker's first, among those of all workers.
        policy_version: For provenance.
        has_gap: Whether steps that the worker took never reached the user.
    """

    total_steps: int = 0
    first_lane: int = 0
    policy_version: int = 0
    has_gap: bool = False


class HostedWorker:
    """A worker in a sampler.

    Attributes:
        worker: The worker, whose public methods take updates.
        runner: What is inside it, if it is one of trajkit's or a subclass.
        destination: Memory for the large columns of the present job, if it has any.
        takes_quotas: Whether jobs may use the runner directly: no rollout method is overridden.
    """

    def __init__(
        self, worker: Worker[Samples], incarnation: int, n_merged: int, options: Options
    ) -> None:
        self.worker = worker
        self.runner = runner_of(worker)
        self.takes_quotas = takes_quotas(worker)
        self._first_id = incarnation << _ID_BITS
        self._n_ids = 0
        self._context = JobContext()
        self.destination: Destination | None = None
        if self.runner is not None:
            self.runner.options = options
            self.runner.n_envs *= n_merged
            self.runner.origin = self.runner.origin._replace(first_id=self._first_id)

    def begin_job(self, context: JobContext) -> None:
        """Pass the context on to the worker and its policy."""
        self._context, runner = context, self.runner
        if runner is None:
            policy = getattr(self.worker, "agent", None)
            if set_total_steps := getattr(policy, "set_total_steps", None):
                set_total_steps(context.total_steps)
            return
        old, (total_steps, first_lane, policy_version, has_gap) = runner.origin, context
        if old.first_lane != first_lane or old.policy_version != policy_version:
            runner.origin = old._replace(first_lane=first_lane, policy_version=policy_version)
        if has_gap:
            runner.drop_open_episodes()
        runner.set_total_steps(total_steps)

    def rollout(self) -> Samples:
        """One of the worker's rollouts, with provenance."""
        if self.takes_quotas and self.runner is not None:
            return self.runner.rollout(self.destination)
        batch = self.worker.rollout()
        if isinstance(batch, Mapping):
            return batch
        if not isinstance(batch, TrajectoryBatch):
            raise TypeError(
                f"{type(self.worker).__name__}.rollout must return a TrajectoryBatch, but "
                f"returned a {type(batch).__name__}"
            )
        if batch.provenance is not None and self.runner is not None:
            return batch
        # The user's worker may reuse its arrays.
        fields = copy.deepcopy({**batch._stored_fields(), "provenance": self._provenance_of(batch)})
        return TrajectoryBatch._trusted(batch.env_spec, **fields)

    def _provenance_of(self, batch: TrajectoryBatch) -> dict[str, np.ndarray] | None:
        """What the worker gave, or else new ids, made unique in the sampler. None if unknown."""
        own = batch.provenance
        if own is None:
            if starts_mid_episode(batch).any():
                return None
            ids = np.arange(self._n_ids, self._n_ids + len(batch))
            own = {"episode_id": ids, "start_step": 0 * ids, "lane": 0 * ids}
            self._n_ids += len(batch)
        return {
            "episode_id": own["episode_id"].astype(np.int64) + self._first_id,
            "start_step": own["start_step"],
            "lane": self._context.first_lane + (own["lane"].astype(np.int64) << _LANE_BITS),
            "policy_version": np.full(len(batch), self._context.policy_version),
        }
