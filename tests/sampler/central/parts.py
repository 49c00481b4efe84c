"""Envs that worker processes import. Apart from the tests, so that they need not import pytest."""

import os
import sys

import gymnasium
import numpy as np

from tests.sampler.faults import Faulty
from tests.sampler.parts import Counting
from trajkit.sampler._remote_envs.mailbox import Mailbox


class Numbered(Counting):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] + self.reward, {}


class Telling(gymnasium.Env):
    """Observes what shared memory cannot hold, and an array in a dtype wider than its space's."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Dict(
        word=gymnasium.spaces.Text(9),
        graph=gymnasium.spaces.Graph(gymnasium.spaces.Discrete(3), None),
        items=gymnasium.spaces.Sequence(gymnasium.spaces.Discrete(3)),
        image=gymnasium.spaces.Box(0, 9, (200, 200), np.uint8),
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {"has_torch": "torch" in sys.modules}

    def step(self, action):
        self.count += 1
        return self.observe(), 1.0, self.count == 3, False, {}

    def observe(self):
        graph = gymnasium.spaces.GraphInstance(np.zeros(self.count + 1, int), None, None)
        return {
            "word": "a" * self.count,
            "items": (1,) * self.count,
            "graph": graph,
            "image": np.full((200, 200), self.count / 2),
        }


class Growing(Counting):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation.repeat(self.count), *rest


class Frames(gymnasium.Env):
    """Frames are filled with the step."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (20_000,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.length = 0, self.np_random.integers(30, 90)
        return np.zeros(20_000, np.float32), {"pid": os.getpid()}

    def step(self, action):
        self.count += 1
        return np.full(20_000, self.count, np.float32), 1.0, self.count == self.length, False, {}


class Tearing(Faulty):
    def _tear(self):
        """This process dies when it has written half of its next observations."""

        def post_half(mailbox, values):
            mailbox._memory[: values.nbytes // 2] = 255
            self._kill()

        Mailbox.post = post_half


class Seeded(Faulty):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"draw": self.np_random.random()}
