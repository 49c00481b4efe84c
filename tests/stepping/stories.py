"""A random env and a policy with a memory. Worker processes import this module."""

import copy
import zlib

import gymnasium
import numpy as np

from tests.data import naive


def checksum(sample):
    leaves = [np.asarray(leaf, float).ravel() for _, leaf in sorted(naive.leaves(sample).items())]
    return zlib.crc32(np.concatenate(leaves).tobytes())


class Story(gymnasium.Env):
    """Each episode is random, but follows from the lane, the episode's number and the actions."""

    def __init__(self, spaces, longest, has_infos, lane):
        self.observation_space, self.action_space = copy.deepcopy(spaces)
        self.longest, self.has_infos, self.lane, self.number = longest, has_infos, lane, -1

    def reset(self, *, seed=None, options=None):
        self.number += 1
        self.rng = np.random.default_rng([self.lane, self.number])
        self.left = self.rng.integers(1, self.longest + 1)
        self.observation_space.seed(int(self.rng.integers(2**31)))
        return self.observation_space.sample(), {"number": self.number, **self.info("start")}

    def step(self, action):
        self.left -= 1
        terminated, truncated = [(True, False), (False, True), (True, True)][self.rng.integers(3)]
        is_over = bool(self.left == 0)
        reward = checksum(action) % 100 + self.rng.random()
        observation = self.observation_space.sample()
        return observation, reward, is_over and terminated, is_over and truncated, self.info("step")

    def info(self, key):
        info = {
            key: self.rng.random(),
            "task": {"goal": self.rng.random(2)},
            "name": key[: self.left],
        }
        return {name: info[name] for name in info if self.rng.random() < 0.6 and self.has_infos}


class Oracle:
    """One lane's policy: each action follows from all that its episode has shown."""

    frame_stack = 3

    def __init__(self, action_space):
        self.space = copy.deepcopy(action_space)

    def reset(self):
        self.memory = 0

    def get_action(self, observation):
        self.memory = (self.memory + checksum(observation)) % 2**31
        self.space.seed(self.memory)
        return self.space.sample(), {"memory": self.memory}

    def final_info(self, observations, mask):
        return {"memory": np.array([self.memory + checksum(naive.row(observations, 0))])}
