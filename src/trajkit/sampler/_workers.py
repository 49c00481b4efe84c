"""Workers: a policy, its envs, and the loop between them."""

import abc
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from trajkit._util.arguments import check_count, check_limit
from trajkit._util.streams import ENVS, POLICY, seed_sequence
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.envs._shared import BatchedEnv
from trajkit.policies._shared import BatchedPolicy, PolicyGroup, batched, copy_policy, is_policy
from trajkit.sampler._env_updates import ExistingEnvUpdate
from trajkit.sampler._lanes import Lanes
from trajkit.sampler._ledger import Origin
from trajkit.sampler._loop import Loop

_TICKS_BETWEEN_REPORTS = 256
_PHASES = ("start_rollout", "step_rollout", "collect_rollout")


class Worker(abc.ABC):
    """What a sampler asks of a worker. Subclass it for a way of sampling that is all your own.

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

    def collect_rollout(self) -> TrajectoryBatch:
        """The steps since `start_rollout`."""
        raise NotImplementedError(f"{type(self).__name__} must define collect_rollout, or rollout")

    def rollout(self) -> TrajectoryBatch:
        """Start, step until complete, and collect."""
        self.start_rollout()
        while not self.step_rollout():
            pass
        return self.collect_rollout()

    def shutdown(self) -> None:  # noqa: B027 - there may be nothing to release
        """Release what the worker holds."""


class ForEachGroup:
    """Agent updates for a worker that stands in for several: one for each group of its lanes."""

    def __init__(self, updates: Iterable[Any]) -> None:
        self.updates = list(updates)


class LoopWorker(Worker):
    """What trajkit's own workers share. A rollout is one episode in each lane."""

    _ticks_per_rollout: int | None = None

    def __init__(
        self, *, seed: int | None, max_episode_length: int | None, worker_number: int
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._n_envs = 1
        self._policy_seeds = np.random.default_rng(seed_sequence(seed, worker_number, POLICY))
        env_seeds = np.random.default_rng(seed_sequence(seed, worker_number, ENVS))
        self._lanes = Lanes(self._max_episode_length, env_seeds)
        self._policy: BatchedPolicy | None = None
        self._env: BatchedEnv | None = None
        self._loop: Loop | None = None
        self._origin = Origin(worker_number)
        self._is_rolling = False

    @property
    def agent(self) -> Any:
        """The policy, or None."""
        return self._policy and self._policy.policy

    @agent.setter
    def agent(self, policy: Any) -> None:
        LoopWorker.update_agent(self, policy)

    @property
    def env(self) -> Any:
        """The first lane's env, or the VectorEnv, or None."""
        return self._lanes.envs[0] if self._lanes.envs else None

    @env.setter
    def env(self, env: Any) -> None:
        LoopWorker.update_env(self, env if env is None else ExistingEnvUpdate(env))

    def update_agent(self, agent_update: Any) -> None:
        """Take a policy, which is used as given, or parameters. None changes nothing."""
        if isinstance(agent_update, ForEachGroup):
            self._update_groups(agent_update.updates)
        elif is_policy(agent_update):
            self._set_policy(self._seeded(agent_update))
        elif agent_update is not None:
            if self._policy is None or isinstance(agent_update, type | str):
                raise TypeError(
                    "Expected a policy (an instance with get_action or get_actions, or a "
                    f"function), or later its parameters, but got {agent_update!r:.200}"
                )
            self._policy.set_param_values(agent_update)

    def update_env(self, env_update: Any) -> None:
        """Take an env in any form, or a list with one for each lane. Open episodes are dropped."""
        if is_nothing(env_update):
            return
        self._env = self._lanes.update(env_update, self._n_envs)
        if type(self._policy) is PolicyGroup:
            self._policy = self._policy.resized(len(self._env.limits))
        if self._loop is not None:
            self._origin = self._origin._replace(first_id=self._origin.first_id + self._loop.n_ids)
        self._loop, self._is_rolling = None, False

    def start_rollout(self) -> None:
        """Begin a rollout. Steps that were never collected are dropped, with their episodes."""
        loop = self._ready_loop()
        loop.start(None if self._ticks_per_rollout else np.ones(len(loop.env.limits), np.int64))
        self._is_rolling = True

    def step_rollout(self) -> bool:
        """Take one tick. Returns whether the rollout is complete."""
        loop = self._rolling_loop()
        is_done = self._guarded(loop.run, 1)
        if self._ticks_per_rollout:
            return loop.n_ticks >= self._ticks_per_rollout and loop.has_steps
        return is_done

    def collect_rollout(self) -> TrajectoryBatch:
        """The steps since `start_rollout`. Episodes that have not ended are cut."""
        loop = self._rolling_loop()
        if not loop.has_steps:
            raise RuntimeError("There is nothing to collect: call step_rollout first")
        self._is_rolling = False
        return self._guarded(self._collect, loop)

    def rollout(self) -> TrajectoryBatch:
        """Start, step until complete, and collect."""
        if self._overrides(*_PHASES):
            return super().rollout()
        if self._ticks_per_rollout:
            return self._fragments()
        return self._episodes(np.ones(len(self._ready_loop().env.limits), np.int64))

    def shutdown(self) -> None:
        """Close the envs that the worker made or copied."""
        self._env = self._loop = None
        self._lanes.close()

    def _episodes(self, quotas: Any, report: Callable[[int], None] | None = None) -> Any:
        """`quotas[i]` whole episodes in lane i. `report` hears of the steps so far."""
        loop = self._ready_loop()
        loop.start(quotas)
        while not self._guarded(loop.run, _TICKS_BETWEEN_REPORTS):
            if report is not None:
                report(loop.n_steps)
        return self._guarded(self._collect, loop)

    def _fragments(self) -> Any:
        loop = self._ready_loop()
        try:
            loop.start()
            loop.run(self._ticks_per_rollout or 1)
            while not loop.has_steps:
                loop.run(1)
            return self._collect(loop)
        except BaseException:
            loop.abandon()
            raise

    def _collect(self, loop: Loop) -> Any:
        return loop.collect(self._origin)

    def _guarded(self, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return function(argument)
        except BaseException:
            self._ready_loop().abandon()
            self._is_rolling = False
            raise

    def _spec(self) -> EnvSpec | None:
        return None if self._env is None else self._env.spec

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(LoopWorker, name) for name in methods)

    def _ready_loop(self) -> Loop:
        if self._loop is None:
            if self._policy is None or self._env is None:
                missing = "update_agent" if self._policy is None else "update_env"
                raise ValueError(f"A worker needs a policy and an env, but has had no {missing}")
            self._loop = Loop(self._env, self._policy)
        if self._lanes.reclaim():
            self._loop.abandon()
        return self._loop

    def _rolling_loop(self) -> Loop:
        if not self._is_rolling:
            raise RuntimeError("No rollout is under way: call start_rollout first")
        return self._ready_loop()

    def _seeded(self, policy: Any) -> BatchedPolicy:
        adapted = batched(policy)
        adapted.seed(int(self._policy_seeds.integers(2**31)))
        return adapted

    def _set_policy(self, policy: BatchedPolicy) -> None:
        self._policy = policy
        if self._loop is not None:
            self._guarded(self._loop.set_policy, policy)

    def _update_groups(self, updates: list[Any]) -> None:
        n_lanes = self._n_envs if self._env is None else len(self._env.limits)
        present = self._policy.members if type(self._policy) is PolicyGroup else None
        members = []
        for index, update in enumerate(updates):
            if is_policy(update):
                members.append(self._seeded(update))
                continue
            if self._policy is None:
                raise TypeError(f"Expected a policy for each worker, but got {update!r:.200}")
            members.append(present[index] if present else self._seeded(copy_policy(self.agent)))
            if update is not None:
                members[-1].set_param_values(update)
        if members != present:
            self._set_policy(PolicyGroup(members, 1).resized(n_lanes))


class DefaultWorker(LoopWorker):
    """One lane. A rollout is one episode. The arguments are Worker's."""


class VecWorker(LoopWorker):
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
        self._n_envs = check_count("n_envs", n_envs)


class FragmentWorker(LoopWorker):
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
        self._n_envs = check_count("n_envs", n_envs)
        self._ticks_per_rollout = check_count("timesteps_per_call", timesteps_per_call)


def takes_quotas(worker: Any) -> bool:
    """Whether a sampler may drive the worker's loop itself, rather than call its `rollout`."""
    return isinstance(worker, LoopWorker) and not worker._overrides("rollout", *_PHASES)


def is_nothing(env_update: Any) -> bool:
    """Whether an env update, or a list of them, changes no lane."""
    if isinstance(env_update, list | tuple) and env_update:
        return all(each is None for each in env_update)
    return env_update is None
