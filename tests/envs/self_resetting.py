"""Homemade envs that reset themselves without saying so, and right ones that look like them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space


class Drifting(gymnasium.Env):
    """Drifts away from its start. `resets` says how it resets itself, if it does."""

    def __init__(self, resets=None, spread=0.0, length=12, flag="truncated", nested=False):
        self.space = Box(-np.inf, np.inf, (2,), np.float64)
        self.observation_space = Dict(at=self.space) if nested else self.space
        self.action_space = Discrete(2)
        self.resets, self.spread, self.length = resets, spread, length
        self.flag, self.nested = flag, nested

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.begin()
        return self.observe(), {}

    def begin(self):
        self.time, self.at = 0, self.np_random.uniform(-1, 1, 2) * self.spread

    def observe(self):
        return {"at": self.at.copy()} if self.nested else self.at.copy()

    def step(self, action):
        if self.resets == "next step" and self.time >= self.length:
            self.begin()
            return self.observe(), 0.0, False, False, {}
        self.time += 1
        self.at += 1 + action
        done, info = self.time >= self.length, {}
        if done and self.resets == "with an info":
            info["terminal_observation"] = self.observe()
        if done and self.resets in ("inline", "with an info"):
            self.begin()
        flags = done and self.flag == "terminated", done and self.flag == "truncated"
        return self.observe(), 1.0, *flags, info


class CallsReset(Drifting):
    def step(self, action):
        observation, *results = super().step(action)
        if any(results[1:3]):
            start, _ = self.reset()
            observation = observation if self.resets == "after observing" else start
        return observation, *results


class Bandit(gymnasium.Env):
    """Draws its next context by calling reset, which loses nothing."""

    def __init__(self, length=1):
        self.observation_space, self.action_space = Box(0, 1, (2,), np.float64), Discrete(2)
        self.length, self.time = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = (options or {}).get("time", 0)
        return self.np_random.random(2), {}

    def step(self, action):
        context, _ = self.reset(options={"time": self.time + 1})
        return context, float(action), self.time >= self.length, False, {}


class Clock(Drifting):
    """Comes round to its start as its episode ends, and does not reset."""

    def step(self, action):
        observation, *results = super().step(action)
        return observation * (self.time < self.length), *results


class Turning(Drifting):
    """Turns on the spot, and so passes its start every four steps and ends on it."""

    def observe(self):
        return np.full(2, self.time % 4, float)


class Native(VectorEnv):
    """Counts up from a start. Lane i's episodes have `lengths[i]` steps. `says` may be false."""

    def __init__(
        self, resets, lengths=(12, 12), pay=1.0, spread=0.0, freezes=False, says="NextStep"
    ):
        self.metadata, self.num_envs = {"autoreset_mode": says} if says else {}, len(lengths)
        self.single_observation_space = Box(-np.inf, np.inf, (1,), np.float64)
        self.single_action_space = Discrete(2)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.resets, self.lengths, self.pay = resets, np.array(lengths), pay
        self.spread, self.freezes = spread, freezes

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.start = np.zeros(self.num_envs, int), np.zeros(self.num_envs)
        self.begin(self.time == 0)
        return self.observe(), {}

    def begin(self, mask):
        self.time[mask] = 0
        self.start[mask] = self.np_random.random(mask.sum()) * self.spread

    def observe(self):
        return (self.start + self.time)[:, None]

    def step(self, actions):
        was_done = self.time >= self.lengths
        self.time += not (self.freezes and was_done.any())
        rewards = np.full(self.num_envs, self.pay)
        if self.resets == "next step":
            self.begin(was_done)
            rewards[was_done] = 0
        done = self.time >= self.lengths
        if self.resets == "same step":
            self.begin(done)
        return self.observe(), rewards, done & False, done, {}


class Undeclared(Native):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, says=None)
