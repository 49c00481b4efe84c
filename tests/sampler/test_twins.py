"""Envs whose seed cannot be reached are refused if they give the same data. Others are not."""

import functools
import zlib

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.envs.everywhere import IN_PROCESSES, no_warning, open_sampler
from tests.envs.self_resetting import Drifting, Undeclared
from tests.sampler.multi_agent.games import Scripted
from tests.sampler.parts import zeros
from trajkit import Collector, evaluate
from trajkit.envs import GridWorldEnv
from trajkit.sampler import LocalSampler

TWINS = "Workers 0 and 1 (start the same|give identical).*lambda seed.*ignores_seed = True"


class Opaque:
    """A generator that trajkit cannot know, as one in C++ is."""

    def __init__(self, seed):
        self.key = seed

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        self.key = zlib.crc32(str(self.key).encode())
        return getattr(np.random.default_rng(self.key), method)


class Pool(Undeclared):
    """As EnvPool, it takes a seed only when it is made. With `whole`, starts are all 0."""

    def __init__(self, seed=42, whole=False):
        super().__init__("next step", (9, 9), spread=not whole)
        self.metadata = {"autoreset_mode": "NextStep"}
        self.np_random, self.whole = Opaque(seed), whole

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def observe(self):
        return super().observe() + self.whole * self.np_random.integers(9, size=(2, 1))


class OwnSeed(Drifting):
    def __init__(self, seed=42):
        super().__init__(spread=1, length=5)
        self.np_random = Opaque(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset()


class Declared(OwnSeed):
    ignores_seed = True


class Cycling(Drifting):
    """Its episodes start at `start(1)`, `start(2)` and so on."""

    def __init__(self, start=lambda number: number / 2):
        super().__init__(length=3)
        self.start, self.n_episodes = start, 0

    def begin(self):
        self.n_episodes += 1
        self.time, self.at = 0, np.full(2, self.start(self.n_episodes), float)


class FewStarts(Drifting):
    def begin(self):
        self.time, self.at = 0, np.full(2, self.np_random.choice([0.1, 0.7]))


def fixed_tasks():
    starts = [0.3, 0.1, 0.7, 0.2]
    return SyncVectorEnv([functools.partial(Cycling, lambda _, at=at: at) for at in starts])


def coin(observations):
    return np.random.randint(2, size=len(observations))


def run(env, ticks, exact=False, n_workers=2, **options):
    with open_sampler(env, ticks, n_workers=n_workers, **options) as sampler:
        for _ in range(40 if ticks == 1 else 3):
            if ticks or not exact:
                sampler.obtain_samples(0, 1 if ticks else 120, None)
            else:
                sampler.obtain_exact_trajectories(4, None)


@pytest.mark.parametrize("ticks", [None, 1, 40])
@pytest.mark.parametrize("env", [Pool, functools.partial(Pool, whole=True), OwnSeed])
def test_envs_that_ignore_the_seed_are_refused(env, ticks):
    with pytest.raises(ValueError, match=TWINS):
        run(env, ticks, exact=isinstance(env, functools.partial))


def test_a_random_policy_does_not_hide_identical_starts():
    with pytest.raises(ValueError, match=TWINS):
        run(Pool, 40, policy=coin)


@pytest.mark.parametrize("kind", IN_PROCESSES)
def test_workers_in_processes_are_refused_in_the_caller(kind):
    with pytest.raises(ValueError, match=TWINS):
        run(lambda: Pool(whole=True), 40, kind=kind)


def test_twin_lanes_are_refused_until_they_get_other_envs():
    with Collector(OwnSeed, coin, steps=80, n_envs=2) as collector:
        for _ in range(2):
            with pytest.raises(ValueError, match="Lanes 0 and 1 of worker 0"):
                collector.collect()
        assert collector.collect(lambda seed: OwnSeed(seed)).n_steps == 80


class OwnSeedGame(Scripted):
    def __init__(self, seed=42):
        super().__init__(ann="aT", bob="aT")
        self.rng = Opaque(seed)

    def reset(self, seed=None, options=None):
        observations, infos = super().reset()
        return {name: self.rng.random(2, np.float32) for name in observations}, infos


@pytest.mark.parametrize("whole_episodes", [False, True])
def test_twin_games_are_refused(whole_episodes):
    options = {"steps": 40, "n_envs": 2, "whole_episodes": whole_episodes, "seed": 0}
    with Collector(lambda seed: OwnSeedGame(seed), coin, **options) as collector:
        collector.collect()
        with pytest.raises(ValueError, match="start the same episodes"):
            collector.collect(OwnSeedGame)


@pytest.mark.parametrize("layout", [{"n_envs": 2}, {"n_workers": 2}])
def test_an_evaluation_never_counts_an_episode_twice(layout):
    options = {"seed": 0, "sampler_class": LocalSampler, **layout}
    with pytest.raises(ValueError, match="start the same episodes"):
        evaluate(zeros, OwnSeed, 16, **options)
    batch = evaluate(zeros, lambda seed: OwnSeed(seed), 16, **options)
    assert len(np.unique(batch.last_observations, axis=0)) == 16
    assert len(evaluate(zeros, Declared, 16, **options)) == 16


@pytest.mark.parametrize("ticks", [None, 1, 40])
@pytest.mark.parametrize(
    "env",
    [
        lambda seed: Pool(seed),
        lambda seed: Pool(seed, whole=True),
        lambda seed: OwnSeed(seed),
        lambda: SyncVectorEnv([Drifting] * 2),
        lambda: SyncVectorEnv([FewStarts] * 2),
        fixed_tasks,
        Declared,
        Drifting,
        Cycling,
        lambda: Cycling(lambda number: number / 10),
        lambda: Cycling(lambda number: [0.1, 0.7, 0.3][number % 3]),
        GridWorldEnv,
    ],
)
def test_seeded_deterministic_and_declared_envs_are_not(env, ticks):
    with no_warning():
        run(env, ticks, n_envs=2, max_episode_length=20 if env is GridWorldEnv else None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", IN_PROCESSES)
def test_the_declaration_comes_back_from_a_process(kind):
    run(Declared, 40, kind=kind, n_envs=2)
