"""Playing rounds of an evaluation, as plans with quotas and a seed for each episode."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trajkit._engine.protocol import Capacity, Engine, Plan, Seeds
from trajkit._engine.samples import Samples
from trajkit._engine.tasks import TaskEngine
from trajkit._util.global_generators import GlobalStreams
from trajkit._util.seeds import ENVS, EPISODE, GLOBALS, POLICY, RESTART, derived_seed, seed_sequence
from trajkit.data import EnvSpec
from trajkit.evaluation._deterministic import executing
from trajkit.evaluation._results import join_results, numbered
from trajkit.evaluation._rounds import Round, spread
from trajkit.evaluation._tasks import widest_spec
from trajkit.evaluation._video import FrameWriter
from trajkit.sampler import MultiAgentWorker


class TaskWorker(MultiAgentWorker):
    """Has a TaskEngine, which plays any kind of env if its factory lets it."""

    _ENGINE = TaskEngine
    _WHY_NOT_MERGED = (
        "To evaluate with VecSampler or CentralSampler, give the class itself as sampler_class, "
        "and its options as keywords"
    )


class PlayRounds(NamedTuple):
    """A worker's job. It runs beside the engine, since only there can a VectorEnv be told.

    Attributes:
        entropy: Every seed comes from it. A factory's seed would change when a worker is replaced.
        n_due: How many of `rounds` to play now. A VectorEnv plays all of its own at once.
        deterministic: As for `evaluate`.
        add_frame: Is called with the env at each step of the first lane's first episode.
        on_progress: Is called when a lane goes on to another episode of its round.
        n_processes: Counts those that CentralSampler has started, so that a loss shows.
        rounds: All that the worker has left to play.
    """

    entropy: int
    n_due: int
    deterministic: bool
    add_frame: FrameWriter | None = None
    on_progress: Callable[[], object] | None = None
    n_processes: Callable[[], int] = int
    rounds: Sequence[Round] = ()

    def run(self, engine: Engine) -> Samples:
        results, finished = [], set()
        specs: dict[int, EnvSpec] = {}
        is_central = not isinstance(engine, TaskEngine)
        for due in self.rounds[: self.n_due]:
            if due.task in finished:
                continue
            if isinstance(engine, TaskEngine):  # CentralSampler's has one task
                wrap = functools.partial(executing, deterministic=self.deterministic)
                # A constructor may draw, too.
                streams = GlobalStreams(seed_sequence(self.entropy, due.task, ENVS))
                # An env may take a seed only from its constructor, so each worker's get others.
                seed = self.entropy if due.first == due.task else self._seed(due.first, RESTART)
                streams.run(engine.select, due.task, len(due.lanes), seed, wrap)
            capacity = engine.capacity()
            if isinstance(capacity.spec, EnvSpec) and due.task not in specs:
                # Spaces that cannot be joined are refused now, not after the last episode.
                specs[due.task] = capacity.spec
                widest_spec([next(iter(specs.values())), capacity.spec])
            if capacity.has_vector_env:
                self._check_vector_env(is_central)
                finished.add(due.task)
                own = [each for each in self.rounds if each.task == due.task]
                episodes = sorted(k for each in own for lane in each.lanes for k in lane)
                due = spread(due.task, episodes, capacity.n_lanes)
            n_processes = None
            while n_processes != (n_processes := self.n_processes()):  # a loss spoils the round
                plan = self._plan(due, capacity)
                streams = GlobalStreams(seed_sequence(self.entropy, due.first, EPISODE, GLOBALS))
                samples = engine.run(plan) if is_central else streams.run(engine.run, plan)
            results.append(numbered(samples, due, capacity.n_lanes))
        return join_results(results)

    def _check_vector_env(self, is_central: bool) -> None:
        if self.add_frame is not None:
            raise ValueError(
                "A video needs a single env, but got a VectorEnv. Give the env's id or a "
                "constructor of one."
            )
        if is_central:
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
