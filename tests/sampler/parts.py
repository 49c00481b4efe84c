"""Envs and policies whose right answers are plain to see. Importing them does not import torch."""

import random

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from trajkit.sampler import FragmentWorker


def fragments(n_envs=1, timesteps_per_call=1):
    """Keywords for `make_sampler`."""
    arguments = {"n_envs": n_envs, "timesteps_per_call": timesteps_per_call}
    return {"worker_class": FragmentWorker, "worker_args": arguments}


def zeros(observations):
    """A policy that always takes the first of the discrete actions."""
    rows = next(iter(observations.values())) if isinstance(observations, dict) else observations
    return np.zeros(len(rows), np.int64)


class Counting(gymnasium.Env):
    """Observes 0, 1, 2, ..., pays `reward`, and terminates on step `length`, if that is set."""

    def __init__(self, length=3, reward=1.0):
        self.observation_space = Box(0, np.inf, (1,), np.float32)
        self.action_space = Box(-np.inf, np.inf, (1,), np.float64)
        self.length, self.reward, self.is_closed = length, reward, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.array([self.count], np.float32), self.reward, self.count == self.length, False, {}

    def set_task(self, task):
        self.reward = task

    def close(self):
        self.is_closed = True


class Drawing(Counting):
    """Reports a draw from each generator that an env might use."""

    def step(self, action):
        draws = {
            "own": self.np_random.random(),
            "space": self.action_space.sample()[0],
            "python": random.random(),
            "numpy": np.random.random(),
        }
        return *super().step(action)[:4], draws


class Constant:
    """Its action is its one parameter. A negative one is an error when it acts."""

    def __init__(self, value=0.0):
        self.value, self.total_steps = np.array([value]), -1

    def get_actions(self, observations):
        if self.value < 0:
            raise ArithmeticError("the value is negative")
        count = len(observations)
        return np.tile(self.value, (count, 1)), {"total": np.full(count, self.total_steps)}

    def get_param_values(self):
        return {"value": self.value}

    def set_param_values(self, values):
        self.value = values["value"]

    def set_total_steps(self, steps):
        self.total_steps = steps


def value(number):
    """Parameters for Constant."""
    return {"value": np.array([float(number)])}


class Remembering:
    """Acts with the sum of the observations and rewards of its episode so far."""

    def reset(self, do_resets=None):
        do_resets = np.ones(1, bool) if do_resets is None else do_resets
        self.sums = np.where(do_resets, 0.0, getattr(self, "sums", 0.0))

    def get_actions(self, observations):
        self.sums = self.sums + observations[:, 0]
        return self.sums[:, None], {}

    def observe(self, actions, rewards):
        self.sums = self.sums + rewards

    def final_info(self, observations, mask):
        return {"next": self.sums + observations[:, 0]}

    def get_state(self):
        return self.sums

    def set_state(self, state):
        self.sums = state


class OldGym:
    """Counts, with gym's first API. It times out at `limit`, and terminates at 5."""

    observation_space, action_space = Discrete(9), Discrete(2)

    def __init__(self, limit):
        self.limit, self.seeds = limit, []

    def seed(self, seed):
        self.seeds.append(seed)

    def reset(self):
        self.count = 0
        return 0

    def step(self, action):
        self.count += 1
        info = {"TimeLimit.truncated": self.count != 5} if self.count == self.limit else {}
        return self.count, 1, self.count in (5, self.limit), info


class Obedient(Counting):
    """An episode lasts `factor` times the action, and says how many its lane has begun."""

    def __init__(self, factor=1):
        super().__init__()
        self.factor, self.n_begun = factor, 0

    def reset(self, *, seed=None, options=None):
        self.n_begun += 1
        return super().reset(seed=seed)[0], {"number": self.n_begun}

    def step(self, action):
        self.length = int(self.factor * action[0])
        return super().step(action)


class Scheduled(Constant):
    """Changes by itself, with no update."""

    def set_total_steps(self, steps):
        self.value = np.array([2.0 if steps < 2000 else 100.0])
