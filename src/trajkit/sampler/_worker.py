"""The public workers."""

import abc
import functools
from typing import Any, ClassVar, Generic, cast

from trajkit._engine.env_updates import ExistingEnvUpdate
from trajkit._engine.local_lanes import LocalLanes
from trajkit._engine.protocol import GameOptions, Plan, Setup
from trajkit._engine.samples import Samples, SamplesT
from trajkit._engine.ticks import MakeLanes, TickEngine
from trajkit._state import State, Stateful
from trajkit._util.arguments import check_count, check_limit
from trajkit.data import TrajectoryBatch

_PHASES = ("start_rollout", "step_rollout", "collect_rollout")


class Worker(Stateful, abc.ABC, Generic[SamplesT]):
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


class BuiltInWorker(Worker[SamplesT]):
    """What trajkit's own workers share: they pass each call on to an engine.

    The engine is made at its first use, unless a sampler has had it made with `start_engine`.
    """

    _STORED = ("_seed", "_max_episode_length", "_worker_number")
    _NOT_STORED = ("_engine_setup", "_engine_state", "_tick_engine")
    _ENGINE: ClassVar[type[TickEngine]] = TickEngine
    _WHY_NOT_MERGED: ClassVar[str | None] = None

    def __init__(
        self, *, seed: int | None, max_episode_length: int | None, worker_number: int
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._engine_setup = Setup(seed, self._max_episode_length, worker_number)
        self._engine_state: State | None = None  # from unpickling until the engine is made
        _refuse_garage_names(self)

    @property
    def agent(self) -> Any:
        """The policy, or None."""
        return self._tick_engine.agent

    @agent.setter
    def agent(self, policy: object) -> None:
        self._tick_engine.update(agents=[policy])

    @property
    def env(self) -> Any:
        """The first lane's env, or the VectorEnv, or None."""
        return next(iter(self._tick_engine.envs), None)

    @env.setter
    def env(self, env: object) -> None:
        self._tick_engine.update([env if env is None else ExistingEnvUpdate(env)])

    def update_agent(self, agent_update: object) -> None:
        """Take a policy, which is used as given, or parameters. None changes nothing."""
        self._tick_engine.update(agents=[agent_update])

    def update_env(self, env_update: object) -> None:
        """Take an env in any form, or a list with one for each lane. Open episodes are dropped."""
        self._tick_engine.update([env_update])

    def start_rollout(self) -> None:
        """Begin a rollout. Steps that were never collected are dropped, with their episodes."""
        self._tick_engine.start_rollout()

    def step_rollout(self) -> bool:
        """Take one tick. Returns whether the rollout is complete."""
        return self._tick_engine.step_rollout()

    def collect_rollout(self) -> SamplesT:
        """The steps since `start_rollout`. Episodes that have not ended are cut."""
        return cast(SamplesT, self._tick_engine.collect_rollout())

    def rollout(self) -> SamplesT:
        """Start, step until complete, and collect."""
        if overrides(self, *_PHASES):
            return super().rollout()
        return cast(SamplesT, self._tick_engine.run(Plan(n_ticks=self._engine_setup.n_ticks)))

    def shutdown(self) -> None:
        """Close the envs that the worker made or copied."""
        self._tick_engine.close()

    @functools.cached_property
    def _tick_engine(self) -> TickEngine:
        engine, self._engine_state = TickEngine(self._engine_setup, self._engine_state), None
        return engine

    def _to_state(self) -> State:
        setup, engine = self._engine_setup, vars(self).get("_tick_engine")
        return {
            **super()._to_state(),
            "n_envs": setup.n_envs,
            "n_ticks": setup.n_ticks,
            "games": setup.games and setup.games._asdict(),
            "engine": self._engine_state if engine is None else engine.state(),
        }

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        arguments = self._seed, self._max_episode_length, self._worker_number
        games = state["games"] and GameOptions(**state["games"])
        self._engine_setup = Setup(*arguments, state["n_envs"], state["n_ticks"], games)
        self._engine_state = state["engine"]


class DefaultWorker(BuiltInWorker[TrajectoryBatch]):
    """One lane. A rollout is one episode. The arguments are Worker's."""


class VecWorker(BuiltInWorker[TrajectoryBatch]):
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
        self._engine_setup = self._engine_setup._replace(n_envs=check_count("n_envs", n_envs))


class FragmentWorker(BuiltInWorker[TrajectoryBatch]):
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
        self._engine_setup = self._engine_setup._replace(
            n_envs=check_count("n_envs", n_envs),
            n_ticks=check_count("timesteps_per_call", timesteps_per_call),
        )


def start_engine(
    worker: BuiltInWorker[Samples], setup: Setup, make_lanes: MakeLanes, is_new: bool
) -> TickEngine:
    """Make the engine of a new or unpickled worker, with what its sampler adds to its setup."""
    state = worker._engine_state
    if early := vars(worker).get("_tick_engine"):  # a subclass's own code has used one
        state = early.state()
        if is_new:
            state["first_id"] += setup.first_id
            state["lanes"]["n_envs"] *= setup.n_merged
        if make_lanes is not LocalLanes:  # its envs cannot be here
            early.close()
            state = None
    engine = worker._ENGINE(setup, state, make_lanes)
    if early and state is None:
        engine.update(agents=[early.agent])
    worker._tick_engine, worker._engine_state = engine, None
    return engine


def has_own_rollout(worker: Worker[Samples]) -> bool:
    """Whether a sampler must call its `rollout`, and cannot give plans to an engine in it."""
    return not isinstance(worker, BuiltInWorker) or overrides(worker, "rollout", *_PHASES)


def overrides(worker: Worker[Samples], *methods: str) -> bool:
    """Whether any of these methods is not that of the built-in workers."""
    return any(getattr(type(worker), name) is not getattr(BuiltInWorker, name) for name in methods)


def _refuse_garage_names(worker: Worker[Samples]) -> None:
    """garage 2021 calls the phases `start_episode` and so on. Nothing here would call those."""
    for ours in _PHASES:
        theirs = ours.replace("rollout", "episode")
        if hasattr(worker, theirs) and not overrides(worker, ours, "rollout"):
            raise TypeError(
                f"{type(worker).__name__}.{theirs} would never be called. Name it {ours}; or, if "
                "it is a helper of your own, give it another name."
            )
