"""The Lanes of an engine whose envs are in other processes."""

from collections.abc import Iterator, Sequence

from trajkit._engine.agent_updates import ByWorker
from trajkit._engine.games.roster import Roster
from trajkit._engine.lanes import Group
from trajkit._engine.protocol import Setup
from trajkit._state import State
from trajkit.sampler._remote_envs.group_env import GroupEnv
from trajkit.sampler._remote_envs.processes import EnvProcesses
from trajkit.sampler._remote_envs.requests import Requests


class RemoteLanes:
    """Lanes in one group or, with `overlap`, in two that take turns. Updates are ByWorkers."""

    def __init__(
        self, requests: Requests, overlap: bool, setup: Setup, state: State | None
    ) -> None:
        self.n_groups = 2 if overlap else 1
        self.envs: list[object] = []
        self.roster: Roster | None = None
        self._requests = requests
        self._processes = EnvProcesses(requests, setup, overlap, state)
        self._form_groups(state["groups"] if state else [])

    @property
    def has_vector_env(self) -> bool:
        return any(facts.is_vector_env for facts in self._processes.facts)

    def update(self, update: object) -> None:
        assert isinstance(update, ByWorker)
        self._processes.update(update)
        self._form_groups([None] * self.n_groups)

    def seed(self, seeds: Sequence[int], later: Sequence[Iterator[int]] = ()) -> None:
        for env in self._envs:
            env.seed([seeds[lane] for lane in env.lane_numbers if lane < len(seeds)])

    def begin(self) -> bool:
        self._requests.find_lost()
        for env in self._envs:
            env.note_losses()
        return False

    def capture(self) -> list[str]:
        return self._processes.capture()

    def state(self) -> State:
        return {**self._processes.state(), "groups": [env.state() for env in self._envs]}

    def resume(self) -> bool:
        """Lanes whose envs were not captured start new episodes, as after the loss of a worker."""
        self._processes.resume()
        return True

    def close(self) -> None:
        self._form_groups([])
        self._requests.pool.stop()

    def _form_groups(self, states: Sequence[State | None]) -> None:
        envs = [GroupEnv(self._processes, group, state) for group, state in enumerate(states)]
        self._envs = [env for env in envs if len(env.limits)]
        self.groups = [Group(env, env.lane_numbers, env.worker_numbers) for env in self._envs]
        self.worker_starts = tuple(self._processes.first_lanes()[:-1]) or (0,)
