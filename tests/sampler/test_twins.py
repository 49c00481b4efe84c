"""Workers whose envs have one seed warn, and deterministic envs do not."""

import functools

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.envs.everywhere import IN_PROCESSES, no_warning, one_warning, open_sampler
from tests.envs.self_resetting import Drifting, Undeclared
from trajkit.envs import GridWorldEnv

TWINS = "Workers 0 and 1 give identical"


class Pool(Undeclared):
    """As EnvPool, it takes a seed only when it is made. With `whole`, starts are all 0."""

    def __init__(self, seed=42, whole=False):
        super().__init__("next step", (9, 9), spread=not whole)
        self.metadata = {"autoreset_mode": "NextStep"}
        self.np_random, self.whole = np.random.default_rng(seed), whole

    def reset(self, *, seed=None, options=None):
        return super().reset()

    def observe(self):
        return super().observe() + self.whole * self.np_random.integers(9, size=(2, 1))


class OwnSeed(Drifting):
    def __init__(self, seed=42):
        super().__init__(spread=1, length=5)
        self.np_random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset()


class Cycling(Drifting):
    n_episodes = 0

    def begin(self):
        self.n_episodes += 1
        self.time, self.at = 0, np.full(2, self.n_episodes / 2)


def coin(observations):
    return np.random.randint(2, size=len(observations))


def run(env, ticks, exact=False, **options):
    with open_sampler(env, ticks, n_workers=2, **options) as sampler:
        for _ in range(40 if ticks == 1 else 3):
            if ticks or not exact:
                sampler.obtain_samples(0, 1 if ticks else 120, None)
            else:
                sampler.obtain_exact_trajectories(4, None)


@pytest.mark.parametrize("ticks", [None, 1, 40])
@pytest.mark.parametrize("env", [Pool, functools.partial(Pool, whole=True), OwnSeed])
def test_envs_that_ignore_the_seed_warn_once(env, ticks):
    with one_warning(TWINS):
        run(env, ticks, exact=isinstance(env, functools.partial))


def test_a_random_policy_does_not_hide_identical_starts():
    with one_warning(TWINS):
        run(Pool, 40, policy=coin)


@pytest.mark.parametrize("kind", IN_PROCESSES)
def test_workers_in_processes_warn_in_the_caller(kind):
    with one_warning(TWINS):
        run(lambda: Pool(whole=True), 40, kind=kind)


@pytest.mark.parametrize("ticks", [None, 1, 40])
@pytest.mark.parametrize(
    "env",
    [
        lambda seed: Pool(seed),
        lambda seed: Pool(seed, whole=True),
        lambda seed: OwnSeed(seed),
        lambda: SyncVectorEnv([Drifting] * 2),
        Drifting,
        Cycling,
        GridWorldEnv,
    ],
)
def test_seeded_and_deterministic_envs_do_not(env, ticks):
    with no_warning():
        run(env, ticks, max_episode_length=20 if env is GridWorldEnv else None)
