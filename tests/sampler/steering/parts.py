"""Envs with things to set and to call. Worker processes import this module."""

import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

from tests.sampler.parts import Constant, Counting, fragments
from trajkit.sampler import (
    CentralSampler,
    LocalSampler,
    MultiprocessingSampler,
    RaySampler,
    VecSampler,
)

REMOTE = [
    pytest.param(MultiprocessingSampler, marks=pytest.mark.slow),
    pytest.param(CentralSampler, marks=pytest.mark.slow),
    pytest.param(RaySampler, marks=pytest.mark.ray),
]
in_processes = pytest.mark.parametrize("kind", REMOTE, indirect=True)
every_sampler = pytest.mark.parametrize("kind", [LocalSampler, VecSampler, *REMOTE], indirect=True)
but_ray = pytest.mark.parametrize("kind", [LocalSampler, VecSampler, *REMOTE[:2]], indirect=True)


class Steered(Counting):
    """Pays `reward`, and starts each episode at the `level` that it has at its reset."""

    level = 0

    def __init__(self, length=10):
        super().__init__(length)
        self.events, self.bag, self._odds = [], None, 0.5

    @property
    def odds(self):
        return self._odds

    @odds.setter
    def odds(self, value):
        if value > 1:
            raise ArithmeticError("odds are at most 1")
        self._odds = value

    def reset(self, *, seed=None, options=None):
        self.events.append("reset")
        return super().reset(seed=seed)[0], {"level": self.level}

    def note(self, *words, **more):
        self.events.append((*words, *more.values(), self.reward, self.count))

    def harder(self):
        self.level += 1

    def keep(self, bag):
        self.bag = bag
        return bag

    def invert(self):
        self.reward = 1 / self.level

    def inverse(self):
        return 1 / self.level

    def lock(self):
        self.level = 99
        return threading.Lock()

    def pid(self):
        return os.getpid()

    def press_ctrl_c(self, pid):
        if self.level:
            os.kill(pid, signal.SIGINT)
        self.reward = 7.0

    def die_once(self, path):
        if self.level and not path.exists():
            path.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.level


def wrapped():
    return gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(Steered()), 20)


def four_lanes(make_sampler, kind=LocalSampler, env=wrapped, n_ticks=3):
    return make_sampler(Constant(), env, kind, n_workers=2, **fragments(2, n_ticks))


def rewards_of(sampler, env_update=None):
    """Each lane's in the next batch, in which they must not change."""
    rewards = sampler.obtain_samples(0, 1, None, env_update).to_time_major().rewards
    assert (rewards == rewards[0]).all()
    return rewards[0].tolist()


class Native(gymnasium.vector.VectorEnv):
    """Pays each lane `scale * levels[lane]`, in arrays that `convert` makes."""

    def __init__(self, n=2, convert=np.asarray):
        self.metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}
        self.num_envs, self.convert = n, convert
        self.single_observation_space = self.single_action_space = Box(-np.inf, np.inf, (1,))
        self.observation_space = self.action_space = Box(-np.inf, np.inf, (n, 1))
        self.scale, self.levels = 1.0, convert(np.ones(n, np.int32))
        self.goals, self.names = convert(np.zeros((n, 3), np.float32)), ["a"] * n

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.convert(np.zeros((self.num_envs, 1), np.float32)), {}

    def step(self, actions):
        self.count += 1
        seen = self.convert(np.full((self.num_envs, 1), self.count, np.float32))
        never = self.convert(np.zeros(self.num_envs, bool))
        return seen, self.scale * self.levels, never, never, {}

    def double(self):
        self.levels = self.levels * 2
        return self.levels

    def fail(self):
        raise LookupError("no such terrain")
