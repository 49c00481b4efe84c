"""The worker that plays evaluation episodes, and its job."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._stepping.assembly import Origin
from trajkit._stepping.loop import ENDLESS, Loop
from trajkit._util.streams import (
    ENVS,
    EPISODE,
    GLOBALS,
    POLICY,
    GlobalStreams,
    derived_seed,
    seed_sequence,
)
from trajkit.data import TrajectoryBatch
from trajkit.evaluation._deterministic import acting
from trajkit.evaluation._single import check_single, single_env
from trajkit.evaluation._tasks import join_tasks, widest_spec, with_episode_ids
from trajkit.policies._shared import Policy
from trajkit.sampler import Worker
from trajkit.sampler._shared import HostedWorker, Lanes, Report


class PlayBlocks(NamedTuple):
    """The job of an EpisodeWorker. A block is the numbers of episodes that run side by side."""

    blocks: Sequence[range]

    def run(self, worker: HostedWorker, report: Report | None) -> TrajectoryBatch:
        return cast(EpisodeWorker, worker.worker).play(self.blocks)


class EpisodeWorker(Worker):
    """Plays the episodes that it is told to, each from its own seeds."""

    def __init__(
        self,
        *,
        entropy: int,
        n_lanes: int,
        deterministic: bool,
        seed: int | None,
        max_episode_length: int | None,
        worker_number: int,
    ) -> None:
        super().__init__(
            seed=seed, max_episode_length=max_episode_length, worker_number=worker_number
        )
        self._entropy = entropy
        self._n_lanes = n_lanes
        self._deterministic = deterministic
        self._made: dict[int, tuple[Lanes, Loop]] = {}

    def update_agent(self, agent_update: Policy) -> None:
        self._policy = acting(agent_update, self._deterministic)

    def update_env(self, env_update: Sequence[object]) -> None:
        self._envs = env_update

    def play(self, blocks: Sequence[range]) -> TrajectoryBatch:
        return join_tasks([self._play(block) for block in blocks])

    def shutdown(self) -> None:
        for lanes, _ in self._made.values():
            lanes.close()

    def _play(self, block: range) -> TrajectoryBatch:
        loop = self._loop(block[0] % len(self._envs))

        def play() -> TrajectoryBatch:
            loop.env.seed([self._seed_of(episode, ENVS) for episode in block])
            self._policy.seed(self._seed_of(block[0], POLICY))
            loop.start((np.arange(self._n_lanes) < len(block)).astype(np.int64))
            loop.set_policy(self._policy)  # so that all its lanes are reset, whatever came before
            while not loop.run(ENDLESS):
                pass
            return loop.collect(Origin(self._worker_number))

        streams = GlobalStreams(seed_sequence(self._entropy, block[0], EPISODE, GLOBALS))
        return with_episode_ids(streams.run(play), block)

    def _loop(self, index: int) -> Loop:
        if index not in self._made:
            seeds = seed_sequence(self._entropy, index, ENVS)
            lanes = Lanes(self._max_episode_length, np.random.default_rng(seeds))
            lanes.adapt = single_env
            # A constructor may draw, too.
            env = GlobalStreams(seeds).run(lanes.update, self._envs[index], self._n_lanes)
            self._made[index] = lanes, Loop(env, self._policy)
            check_single(lanes.envs[0])
            # Spaces that cannot be joined are refused now, not after the last episode.
            _, first_loop = next(iter(self._made.values()))
            widest_spec([first_loop.env.spec, env.spec])
        return self._made[index][1]

    def _seed_of(self, episode: int, purpose: int) -> int:
        return derived_seed(self._entropy, episode, EPISODE, purpose)
