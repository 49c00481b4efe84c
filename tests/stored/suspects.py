"""A user's envs that trajkit warns of. Stored files name them, so they must stay as they are."""

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

from tests.stored.parts import Stroll, Strolls


class Looping(Stroll):
    """Each of its episodes of three steps ends on its first observation."""

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(2, self.time % 3, np.float32), 1.0, self.time == 3, False, {}


class Relapsing(Stroll):
    """From its third episode on, `step` calls `reset`."""

    n_endings = 0

    def step(self, action):
        place, reward, terminated, truncated, info = super().step(action)
        self.n_endings += terminated or truncated
        if (terminated or truncated) and self.n_endings >= 3:
            place, _ = self.reset()
        return place, reward, terminated, truncated, info


class Hasty(Strolls):
    """Declares no mode, pays nothing, and resets in the same step, after four."""

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((3, 2), np.float32), {}

    def step(self, actions):
        self.time = (self.time + 1) % 4
        ended = np.full(3, self.time == 0)
        places = np.full((3, 2), self.time, np.float32)
        return places, np.zeros(3), ended, ended & False, {}


class Freezing(Strolls):
    """While a lane resets, the others repeat their observations."""

    def __init__(self):
        super().__init__("NextStep")

    def step(self, actions):
        return super().step(actions * 0 - 0.125 if (self.left == 0).any() else actions * 0 + 1)


class Generous(Strolls):
    """From its twelfth tick on, it pays for its resets."""

    n_ticks = 0

    def step(self, actions):
        self.n_ticks += 1
        place, rewards, *rest = super().step(actions)
        return place, rewards + (self.n_ticks >= 12), *rest


class Mortal(Strolls):
    """Each episode costs a life."""

    def reset(self, *, seed=None, options=None):
        self.lives = np.full(3, 99)
        return super().reset(seed=seed)[0], {"lives": self.lives}

    def step(self, actions):
        place, rewards, terminated, truncated, _ = super().step(actions)
        self.lives = self.lives - (ended := terminated | truncated)
        return place, rewards, ended, ended & False, {"lives": self.lives}


def looping_lanes():
    return SyncVectorEnv([Looping] * 2)


def scaled_lanes():
    return gymnasium.wrappers.vector.NormalizeReward(Strolls("NextStep"))
