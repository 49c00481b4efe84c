"""Playing rounds of an evaluation, as plans with quotas and a seed for each episode."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from trajkit._engine.env_updates import Task
from trajkit._engine.protocol import Capacity, Engine, Packed, Plan, Seeds
from trajkit._engine.samples import Samples
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import ENVS, EPISODE, GLOBALS, POLICY, derived_seed, seed_sequence
from trajkit.data import EnvSpec
from trajkit.evaluation._deterministic import executing
from trajkit.evaluation._results import join_results, numbered
from trajkit.evaluation._rounds import Round, spread
from trajkit.evaluation._tasks import widest_spec
from trajkit.evaluation._video import FrameWriter
from trajkit.policies._shared import Policy


class PlayRounds(NamedTuple):
    """A worker's job. It runs beside the engine, since only there can a VectorEnv be told.

    Attributes:
        entropy: Every seed comes from it. A factory's seed would change when a worker is replaced.
        n_due: How many of `rounds` to play now. A VectorEnv plays all of its own at once.
        envs: Each task's. Empty if the engine has its envs and its policy already.
        policy: The user's.
        deterministic: As for `evaluate`.
        add_frame: Is called with the env at each step of the first lane's first episode.
        on_progress: Is called when a lane goes on to another episode of its round.
        rounds: All that the worker has left to play.
    """

    entropy: int
    n_due: int
    envs: Sequence[Packed]
    policy: Packed | None
    deterministic: bool
    add_frame: FrameWriter | None = None
    on_progress: Callable[[], object] | None = None
    rounds: Sequence[Round] = ()

    def run(self, engine: Engine) -> Samples:
        results, finished = [], set()
        specs: dict[int, EnvSpec] = {}
        for due in self.rounds[: self.n_due]:
            if due.task in finished:
                continue
            capacity = self._set_up(engine, due)
            if isinstance(capacity.spec, EnvSpec) and due.task not in specs:
                # Spaces that cannot be joined are refused now, not after the last episode.
                specs[due.task] = capacity.spec
                widest_spec([next(iter(specs.values())), capacity.spec])
            if capacity.has_vector_env:
                self._check_vector_env()
                finished.add(due.task)
                own = [each for each in self.rounds if each.task == due.task]
                episodes = sorted(k for each in own for lane in each.lanes for k in lane)
                due = spread(due.task, episodes, capacity.n_lanes)
            plan = self._plan(due, capacity)
            streams = GlobalStreams(seed_sequence(self.entropy, due.first, EPISODE, GLOBALS))
            samples = streams.run(engine.run, plan) if self.envs else engine.run(plan)
            results.append(numbered(samples, due, capacity.n_lanes))
        return join_results(results)

    def _set_up(self, engine: Engine, due: Round) -> Capacity:
        """Give the engine the round's envs, and a policy."""
        before = engine.capacity()
        if self.policy is None:
            return before
        task = Task(due.task, self.envs[due.task], len(due.lanes), self.entropy)
        # A constructor may draw, too.
        GlobalStreams(seed_sequence(self.entropy, due.task, ENVS)).run(engine.update, [task])
        capacity = engine.capacity()
        # A policy need not cope with a change in its number of lanes.
        if before.spec is None or before.n_lanes != capacity.n_lanes:
            engine.update(agents=[executing(cast(Policy, self.policy.open()), self.deterministic)])
        return capacity

    def _check_vector_env(self) -> None:
        if self.add_frame is not None:
            raise ValueError(
                "A video needs a single env, but got a VectorEnv. Give the env's id or a "
                "constructor of one."
            )
        if not self.envs:
            raise ValueError(
                "Evaluation in CentralSampler needs single envs, but got a VectorEnv. Leave "
                "sampler_class out."
            )

    def _plan(self, due: Round, capacity: Capacity) -> Plan:
        firsts = [lane[0] for lane in due.lanes if lane]
        if capacity.has_vector_env:  # whose idle lanes step too
            firsts += firsts[:1] * (capacity.n_lanes - len(firsts))
        seeds = Seeds(
            self._seed(due.first, POLICY),
            [self._seed(episode, ENVS) for episode in firsts],
            [self._later_seeds(lane[1:]) for lane in due.lanes],
        )
        quotas = np.zeros(capacity.n_lanes, np.int64)
        quotas[: len(due.lanes)] = list(map(len, due.lanes))
        return Plan(quotas, seeds=seeds, watch=self.add_frame)

    def _later_seeds(self, episodes: Sequence[int]) -> Iterator[int]:
        for episode in episodes:
            if self.on_progress is not None:
                self.on_progress()
            yield self._seed(episode, ENVS)

    def _seed(self, episode: int, purpose: int) -> int:
        return derived_seed(self.entropy, episode, EPISODE, purpose)
