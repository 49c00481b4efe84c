"""The tick engine of an evaluation, which goes back and forth between several envs."""

from collections.abc import Callable, Sequence
from typing import cast

from trajkit._engine.local_lanes import LocalLanes
from trajkit._engine.protocol import Setup
from trajkit._engine.stage import Stage
from trajkit._engine.ticks import MakeLanes, TickEngine
from trajkit._state import State
from trajkit.policies._shared import Policy, copy_policy


class TaskEngine(TickEngine):
    """Its env update is a list with an env for each task. Call `select` before `run`."""

    def __init__(
        self, setup: Setup, state: State | None = None, make_lanes: MakeLanes = LocalLanes
    ) -> None:
        super().__init__(setup, state, make_lanes)
        self._stages: dict[int, Stage] = {}

    def update(self, envs: Sequence[object] = (), agents: Sequence[object] = ()) -> None:
        if envs:
            self._task_envs = cast(Sequence[object], envs[-1])
        if agents:
            self._given_policy = cast(Policy, agents[-1])

    def select(self, task: int, n_envs: int, seed: int, wrap: Callable[[Policy], Policy]) -> None:
        """Go on in the lanes of a task, which are made the first time.

        Args:
            task: Its place in the list.
            n_envs: Its lanes, unless it is a VectorEnv.
            seed: With `task`, it decides the seeds that constructors get.
            wrap: Gives the policy that acts, from the one that was given.
        """
        n_lanes = self._n_lanes
        if task not in self._stages:
            if n_envs > 1:  # such tasks come one after another, and would keep too many envs
                self.close()
            setup = self._setup._replace(seed=seed, worker_number=task, n_envs=n_envs)
            stage = Stage(setup, LocalLanes(setup))
            stage.update(self._task_envs[task])
            self._stages[task] = stage
        self._stage = self._stages[task]
        are_games = self._stage.lanes.roster is not None
        if self._plays_games not in (None, are_games):
            raise ValueError("A list of envs must be all games, or all envs with one agent")
        self._plays_games = are_games
        if self._n_lanes != n_lanes:  # a policy need not cope with such a change
            policy = self._given_policy
            self._update_policies(wrap(copy_policy(policy) if self._task_envs[1:] else policy))

    def close(self) -> None:
        while self._stages:
            self._stages.popitem()[1].close()
