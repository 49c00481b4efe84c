"""Envs that worker processes import. Apart from the tests, so that they need not import pytest."""

import os
import signal

import numpy as np

from tests.sampler.parts import Drawing


class Erratic(Drawing):
    """Draws its lengths, and has an info on some steps of some episodes only."""

    def __init__(self):
        super().__init__()
        self.reward = np.random.random()

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 7))
        return observation, {"long": True} if self.length > 4 else {}

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "late": 0.5} if self.count == 4 else info


class Fatal(Erratic):
    """Kills its process in the first episode of 5 steps or more, once for each fuse."""

    def __init__(self, fuses):
        super().__init__()
        self.fuses = fuses

    def step(self, action):
        if self.count == 4 and (fuse := next(self.fuses.iterdir(), None)):
            fuse.unlink(missing_ok=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)
