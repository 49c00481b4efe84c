"""The interface through which jobs reach a worker, whether it is trajkit's or the user's."""

from collections.abc import Mapping
from typing import NamedTuple

from trajkit._loop.destination import Destination
from trajkit.data import TrajectoryBatch
from trajkit.sampler._batches import Samples
from trajkit.sampler._lanes import Options
from trajkit.sampler._scheduling.custom import Numbering
from trajkit.sampler._totalling import Totaller, with_totals
from trajkit.sampler._workers import Worker, runner_of, takes_quotas

# The episode ids of one incarnation of a worker span at most 2 ** this.
_ID_BITS = 40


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
        self,
        worker: Worker[Samples],
        incarnation: int,
        n_merged: int,
        options: Options,
        stream: int,
    ) -> None:
        self.worker = worker
        self.runner = runner_of(worker)
        self.takes_quotas = takes_quotas(worker)
        first_id = incarnation << _ID_BITS
        self._numbering = Numbering(first_id, stream)
        self._totaller = Totaller()
        self._context = JobContext()
        self.destination: Destination | None = None
        if self.runner is not None:
            self.runner.options = options
            self.runner.n_envs *= n_merged
            self.runner.origin = self.runner.origin._replace(first_id=first_id)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if "_numbering" not in state:  # stored by 0.2, whose batches from here had no stream
            first_id, n_ids = vars(self).pop("_first_id"), vars(self).pop("_n_ids")
            self._numbering, self._totaller = Numbering(first_id, None, n_ids), Totaller()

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
        """One of the worker's rollouts, with provenance and totals."""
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
        if batch.provenance is None or self.runner is None:
            _, first_lane, policy_version, _ = self._context
            batch = self._numbering.numbered(batch, first_lane, policy_version)
        return with_totals(batch, self._totaller.add(batch))
