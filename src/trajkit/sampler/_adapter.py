"""The one adapter that makes an engine of a worker whose class is the user's."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

from trajkit._engine.commands import carry_out, replay
from trajkit._engine.protocol import Capacity, Command, Context, Packed, Plan, Report, Result
from trajkit._engine.rollouts import repeat
from trajkit._engine.samples import Samples, join
from trajkit._engine.ticks import TickEngine
from trajkit._engine.totalling import Totaller, with_totals
from trajkit._live import uncaptured
from trajkit._loop.destination import Destination
from trajkit._state import State
from trajkit.data import TrajectoryBatch
from trajkit.envs._shared import ignores_seed, layers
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
        self._numbering = numbering if state is None else Numbering(**state["numbering"])
        self._totaller = Totaller(state and state["totals"])
        self._are_envs_new = True  # until a Command is replayed

    def update(self, envs: Sequence[object] = (), agents: Sequence[object] = ()) -> None:
        for update in envs:
            if isinstance(update, Command):
                self._replay(update)
            else:
                self._worker.update_env(update)
            self._are_envs_new = not isinstance(update, Command)
        for update in agents:
            self._worker.update_agent(update)

    def capacity(self) -> Capacity:
        capacity = self._inner.capacity() if self._inner else Capacity()
        if self._inner is None:
            envs = [self._worker, *self._own_envs()]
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

    def steer(self, command: Packed) -> list[list[Result]]:
        if self._inner and self._inner.envs:
            return self._inner.steer(command)
        problem = f"has no env that can be found. Keep it in {type(self._worker).__name__}.env"
        results = carry_out(cast(Command, command), self._own_envs())
        return [results or [Result(error=AttributeError(problem))]]

    def capture(self) -> list[str]:
        return self._inner.capture() if self._inner else uncaptured([self._worker])

    def state(self) -> State:
        return {"numbering": dataclasses.asdict(self._numbering), "totals": self._totaller.state()}

    def resume(self, is_exact: bool) -> None:
        if self._inner:
            self._inner.resume(is_exact)

    def close(self) -> None:
        self._worker.shutdown()

    def _own_envs(self) -> list[Any]:
        """Its `envs` or its `env`; failing those, the ones that its attributes hold."""
        worker = self._worker
        named = [[getattr(worker, name, None)] for name in ("envs", "env")]
        for kept in *named, list(getattr(worker, "__dict__", {}).values()):
            kept += [env for each in kept if isinstance(each, list | tuple) for env in each]
            envs = {id(each): each for each in kept if _is_env(each)}
            wrapped = {id(layer) for env in envs.values() for layer in list(layers(env))[1:]}
            if envs:
                return [env for key, env in envs.items() if key not in wrapped]
        return []

    def _replay(self, command: Command) -> None:
        """As built-in lanes do."""
        if self._inner and self._inner.envs:
            return self._inner.update([command])
        for env in self._own_envs() if self._are_envs_new else ():
            with contextlib.suppress(Exception):
                env.reset()
        replay(command, self._own_envs(), lambda env: True)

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


def _is_env(value: object) -> bool:
    """An optimizer or a policy may have `step` too."""
    names = "step", "reset", "observation_space"
    return not isinstance(value, type) and all(hasattr(value, name) for name in names)
