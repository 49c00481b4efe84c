"""The one adapter that makes an engine of a worker whose class is the user's."""

from collections.abc import Mapping, Sequence
from typing import cast

from trajkit._engine.protocol import Capacity, Context, Plan, Report
from trajkit._engine.rollouts import repeat
from trajkit._engine.samples import Samples, join
from trajkit._engine.ticks import TickEngine
from trajkit._engine.totalling import Totaller, with_totals
from trajkit._live import uncaptured
from trajkit._loop.destination import Destination
from trajkit._state import State
from trajkit.data import TrajectoryBatch
from trajkit.envs._shared import ignores_seed
from trajkit.sampler._numbering import Numbering
from trajkit.sampler._worker import Worker, has_own_rollout


class WorkerAdapter:
    """An Engine that calls a worker's public methods, and adds provenance and totals.

    A worker with a rollout of its own is one lane to it, whose quota is a number of trajectories.

    Args:
        worker: It is not in the state.
        inner: The engine in it, if it is a subclass of a built-in one.
        numbering: For its batches.
        state: To go on from.
    """

    def __init__(
        self,
        worker: Worker[Samples],
        inner: TickEngine | None,
        numbering: Numbering,
        state: State | None,
    ) -> None:
        self._worker, self._inner = worker, inner
        self._has_own_rollout = has_own_rollout(worker)
        self._numbering = numbering if state is None else Numbering.from_state(state["numbering"])
        self._totaller = Totaller(state and state["totals"])

    def update(self, envs: Sequence[object] = (), agents: Sequence[object] = ()) -> None:
        for update in envs:
            self._worker.update_env(update)
        for update in agents:
            self._worker.update_agent(update)

    def capacity(self) -> Capacity:
        capacity = self._inner.capacity() if self._inner else Capacity()
        if self._inner is None:  # its envs are wherever it keeps them
            kept = list(getattr(self._worker, "__dict__", {}).values())
            kept += [env for each in kept if isinstance(each, list | tuple) for env in each]
            envs = [self._worker, *(each for each in kept if hasattr(each, "step"))]
            capacity = capacity._replace(ignores_seed=any(map(ignores_seed, envs)))
        return capacity._replace(takes_quotas=False) if self._has_own_rollout else capacity

    def run(
        self, plan: Plan, report: Report | None = None, destination: Destination | None = None
    ) -> Samples:
        if self._inner and not self._has_own_rollout:
            return self._inner.run(plan, report, destination)
        context = cast(Context, plan.context)
        policy = getattr(self._worker, "agent", None)
        if self._inner:
            self._inner.take_context(context)
        elif set_total_steps := getattr(policy, "set_total_steps", None):
            set_total_steps(context.total_steps)
        if plan.quotas is None:
            return repeat(lambda: self._rollout(context), plan, report)
        batches: list[TrajectoryBatch] = []
        while (missing := plan.quotas.sum() - sum(map(len, batches))) > 0:
            batch = cast(TrajectoryBatch, self._rollout(context))
            batches.append(batch if len(batch) <= missing else batch[:missing])
        return join(batches)

    def capture(self) -> list[str]:
        return self._inner.capture() if self._inner else uncaptured([self._worker])

    def state(self) -> State:
        return {"numbering": self._numbering.state(), "totals": self._totaller.state()}

    def resume(self, is_exact: bool) -> None:
        if self._inner:
            self._inner.resume(is_exact)

    def close(self) -> None:
        self._worker.shutdown()

    def _rollout(self, context: Context) -> Samples:
        batch = self._worker.rollout()
        if isinstance(batch, Mapping):
            return batch
        if not isinstance(batch, TrajectoryBatch):
            raise TypeError(
                f"{type(self._worker).__name__}.rollout must return a TrajectoryBatch, but "
                f"returned a {type(batch).__name__}"
            )
        if batch.provenance is None or self._inner is None:
            batch = self._numbering.numbered(batch, context.first_lane, context.policy_version)
        return with_totals(batch, self._totaller.add(batch))
