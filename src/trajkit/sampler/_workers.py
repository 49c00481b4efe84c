"""The public workers."""

import abc
import warnings
from typing import Any, Generic, cast

from trajkit._util.arguments import check_count, check_limit
from trajkit.data import TrajectoryBatch
from trajkit.sampler._batches import Samples, SamplesT
from trajkit.sampler._env_updates import ExistingEnvUpdate
from trajkit.sampler._old_pickles import upgraded_worker_state
from trajkit.sampler._policy_holder import ForEachGroup as ForEachGroup  # 0.1's pickles name it
from trajkit.sampler._runner import Runner

_PHASES = ("start_rollout", "step_rollout", "collect_rollout")


class Worker(abc.ABC, Generic[SamplesT]):
    """What a sampler asks of a worker. Subclass it to write your own sampling loop.

    A sampler calls only `update_agent`, `update_env`, `rollout` and `shutdown`.

    Args:
        seed: The factory's seed, which all its workers share. Combine it with `worker_number`.
        max_episode_length: The factory's limit, or None.
        worker_number: From 0 to `n_workers - 1`.
    """

    def __init__(
        self, *, seed: int | None, max_episode_length: int | None, worker_number: int
    ) -> None:
        self._seed = seed
        self._max_episode_length = check_limit(max_episode_length)
        self._worker_number = worker_number

    @abc.abstractmethod
    def update_agent(self, agent_update: Any) -> None:
        """Take a policy, or parameters for the present one. None changes nothing."""

    @abc.abstractmethod
    def update_env(self, env_update: Any) -> None:
        """Take an env, a constructor, an id or an EnvUpdate. None changes nothing."""

    def start_rollout(self) -> None:
        """Begin a rollout."""
        raise NotImplementedError(f"{type(self).__name__} must define start_rollout, or rollout")

    def step_rollout(self) -> bool:
        """Take one tick. Returns whether the rollout is complete."""
        raise NotImplementedError(f"{type(self).__name__} must define step_rollout, or rollout")

    def collect_rollout(self) -> SamplesT:
        """The steps since `start_rollout`."""
        raise NotImplementedError(f"{type(self).__name__} must define collect_rollout, or rollout")

    def rollout(self) -> SamplesT:
        """Start, step until complete, and collect."""
        self.start_rollout()
        while not self.step_rollout():
            pass
        return self.collect_rollout()

    def shutdown(self) -> None:
        """Release what the worker holds."""


class LoopWorker(Worker[SamplesT]):
    """What trajkit's own workers share. A rollout is one episode in each lane."""

    def __init__(
        self, *, seed: int | None, max_episode_length: int | None, worker_number: int
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._runner = Runner(seed, self._max_episode_length, worker_number)
        _warn_of_garage_names(self)

    @property
    def agent(self) -> Any:
        """The policy, or None."""
        return self._runner.policy.agent

    @agent.setter
    def agent(self, policy: object) -> None:
        self._runner.update_agent(policy)

    @property
    def env(self) -> Any:
        """The first lane's env, or the VectorEnv, or None."""
        return next(iter(self._runner.lanes.envs), None)

    @env.setter
    def env(self, env: object) -> None:
        self._runner.update_env(env if env is None else ExistingEnvUpdate(env))

    def update_agent(self, agent_update: object) -> None:
        """Take a policy, which is used as given, or parameters. None changes nothing."""
        self._runner.update_agent(agent_update)

    def update_env(self, env_update: object) -> None:
        """Take an env in any form, or a list with one for each lane. Open episodes are dropped."""
        self._runner.update_env(env_update)

    def start_rollout(self) -> None:
        """Begin a rollout. Steps that were never collected are dropped, with their episodes."""
        self._runner.start_rollout()

    def step_rollout(self) -> bool:
        """Take one tick. Returns whether the rollout is complete."""
        return self._runner.step_rollout()

    def collect_rollout(self) -> SamplesT:
        """The steps since `start_rollout`. Episodes that have not ended are cut."""
        return cast(SamplesT, self._runner.collect_rollout())

    def rollout(self) -> SamplesT:
        """Start, step until complete, and collect."""
        if _overrides(self, *_PHASES):
            return super().rollout()
        return cast(SamplesT, self._runner.rollout())

    def shutdown(self) -> None:
        """Close the envs that the worker made or copied."""
        self._runner.close()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state if "_runner" in state else upgraded_worker_state(state))


class DefaultWorker(LoopWorker[TrajectoryBatch]):
    """One lane. A rollout is one episode. The arguments are Worker's."""


class VecWorker(LoopWorker[TrajectoryBatch]):
    """Several lanes, with one policy call a tick. A rollout is one episode in each.

    Args:
        n_envs: The number of lanes. A VectorEnv's `num_envs` overrides it.
    """

    def __init__(
        self,
        *,
        seed: int | None,
        max_episode_length: int | None,
        worker_number: int,
        n_envs: int = 8,
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._runner.n_envs = check_count("n_envs", n_envs)


class FragmentWorker(LoopWorker[TrajectoryBatch]):
    """Several lanes. A rollout is a fixed number of ticks, and episodes go on across rollouts.

    Args:
        n_envs: The number of lanes. A VectorEnv's `num_envs` overrides it.
        timesteps_per_call: The ticks in a rollout. A VectorEnv that resets in the next step
            spends some of them on that, and so gives fewer rows.
    """

    def __init__(
        self,
        *,
        seed: int | None,
        max_episode_length: int | None,
        worker_number: int,
        n_envs: int = 8,
        timesteps_per_call: int = 1,
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._runner.n_envs = check_count("n_envs", n_envs)
        self._runner.ticks_per_rollout = check_count("timesteps_per_call", timesteps_per_call)


def runner_of(worker: Worker[Samples]) -> Runner | None:
    """What is inside one of trajkit's workers, or a subclass of one."""
    return worker._runner if isinstance(worker, LoopWorker) else None


def with_runner(worker: Worker[SamplesT], runner: Runner) -> Worker[SamplesT]:
    """A new built-in worker, with `runner` put inside it."""
    assert isinstance(worker, LoopWorker)
    worker._runner = runner
    return worker


def takes_quotas(worker: Worker[Samples]) -> bool:
    """Whether a sampler may use the worker's runner itself, rather than call its `rollout`."""
    return isinstance(worker, LoopWorker) and not _overrides(worker, "rollout", *_PHASES)


def _warn_of_garage_names(worker: Worker[Samples]) -> None:
    """garage 2021 calls the phases `start_episode` and so on. Nothing here would call those."""
    for ours in _PHASES:
        theirs = ours.replace("rollout", "episode")
        if hasattr(worker, theirs) and not _overrides(worker, "rollout", *_PHASES):
            warnings.warn(
                f"{type(worker).__name__}.{theirs} is never called. Name it {ours}.", stacklevel=1
            )


def _overrides(worker: Worker[Samples], *methods: str) -> bool:
    return any(getattr(type(worker), name) is not getattr(LoopWorker, name) for name in methods)
