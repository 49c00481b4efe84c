"""The Lanes of an engine whose envs are in other processes."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from trajkit._engine.games.roster import Roster
from trajkit._engine.lanes import Group
from trajkit._engine.protocol import Packed, Result, Setup
from trajkit._engine.samples import Samples
from trajkit._engine.stage import Policies, Stage
from trajkit._live import deep_copy
from trajkit._loop.assembly import Origin
from trajkit._loop.recording import Recording
from trajkit._state import State
from trajkit.data import TrajectoryBatch
from trajkit.policies._shared import restore_policy
from trajkit.sampler._remote_envs.group_env import GroupEnv
from trajkit.sampler._remote_envs.processes import EnvProcesses
from trajkit.sampler._remote_envs.requests import Requests


class RemoteLanes:
    """Lanes in one group or, with `overlap`, in two that take turns."""

    def __init__(
        self, requests: Requests, overlap: bool, setup: Setup, state: State | None
    ) -> None:
        self.n_groups = 2 if overlap else 1
        self.envs: list[object] = []
        self.roster: Roster | None = None
        self._requests, self._setup = requests, setup
        self._processes = EnvProcesses(requests, setup, overlap, state)
        self._form_groups(state["groups"] if state else [])

    @property
    def has_vector_env(self) -> bool:
        return any(facts.is_vector_env for facts in self._processes.facts)

    @property
    def ignores_seed(self) -> bool:
        return any(facts.ignores_seed for facts in self._processes.facts)

    def update(self, update: object) -> None:
        self._processes.update(cast(Packed, update))
        self._form_groups([None] * self.n_groups)

    def seed(self, seeds: Sequence[int], later: Sequence[Iterator[int]] = ()) -> None:
        for env in self._envs:
            env.seed([seeds[lane] for lane in env.lane_numbers if lane < len(seeds)])

    def begin(self) -> bool:
        self._requests.find_lost()
        for env in self._envs:
            env.note_losses()
        return False

    def make_up(
        self,
        samples: Samples,
        n_ticks: int,
        origin: Origin,
        recording: Recording,
        policies: Policies,
    ) -> Samples:
        """A lost worker's lanes do the rollout again, in episodes that are then dropped."""
        batch, n_lanes = cast(TrajectoryBatch, samples), recording.n_lanes
        while batch.n_steps < n_ticks * n_lanes and not self._envs[0].has_reset_ticks:
            counts = np.bincount(_lanes_of(batch), batch.lengths, n_lanes)
            short = np.flatnonzero(counts < n_ticks)
            lanes = np.concatenate([env.give_up(short) for env in self._envs])
            again = self._repeat(lanes, n_ticks, origin, recording, policies)
            batch = TrajectoryBatch.concatenate(batch, again)
            is_kept = ~np.isin(_lanes_of(batch), lanes)
            is_kept[-len(again) :] = True
            order = _lanes_of(batch).argsort(kind="stable")
            batch = batch[order[is_kept[order]]]
        return batch

    def steer(self, command: Packed) -> list[list[Result]]:
        return self._processes.steer(command)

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

    def _repeat(
        self, lanes: np.ndarray, n_ticks: int, origin: Origin, main: Recording, policies: Policies
    ) -> TrajectoryBatch:
        """The latest ticks of `lanes`, in a loop and with policies that leave the others' alone."""
        view = copy.copy(self)
        view._form_groups([None] * self.n_groups)
        copies = [[restore_policy(deep_copy(each.stored())) for each in own] for own in policies]
        seeds = np.random.default_rng([origin.stream or 0, main.first_tick])
        for policy in itertools.chain.from_iterable(copies):
            policy.seed(int(seeds.integers(2**31)))
        loop = Stage(self._setup, view).make_loop(copies)
        loop.start(np.isin(np.arange(main.n_lanes), lanes) * (n_ticks + 1))
        loop.recording.lane_steps = main.lane_steps
        loop.recording.skip_a_step(lanes)
        loop.run(n_ticks)
        while not loop.has_steps:
            loop.run(1)
        # Its episodes take the ids of those that they replace, in the same stream.
        shift = (main.first_tick - n_ticks) * main.n_lanes
        stream = None if origin.stream is None else origin.stream - shift
        batch = loop.collect(origin._replace(first_id=origin.first_id + shift, stream=stream))
        main.lane_steps = loop.recording.lane_steps
        return batch

    def _form_groups(self, states: Sequence[State | None]) -> None:
        envs = [GroupEnv(self._processes, group, state) for group, state in enumerate(states)]
        self._envs = [env for env in envs if len(env.limits)]
        self.groups = [Group(env, env.lane_numbers, env.worker_numbers) for env in self._envs]
        self.worker_starts = tuple(self._processes.first_lanes()[:-1]) or (0,)


def _lanes_of(batch: TrajectoryBatch) -> np.ndarray:
    assert batch.provenance is not None
    return batch.provenance["lane"]
