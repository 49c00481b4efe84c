"""A user's classes and functions. The stored files name them, so they must stay as they are."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

from tests.pickles_0_1.parts import Game, Walk


class Reach(Walk):
    """Walk, with a goal and a score."""

    def __init__(self):
        super().__init__()
        place = self.observation_space
        self.observation_space = Dict(achieved_goal=place, desired_goal=place)

    def reset(self, **options):
        return self._with_goal(super().reset(**options)[0]), {}

    def step(self, action):
        place, reward, is_over, *_ = super().step(action)
        info = {"episode": {"r": 10 * reward}} if is_over else {}
        return self._with_goal(place), reward, is_over, False, info

    def _with_goal(self, place):
        return {"achieved_goal": place, "desired_goal": np.ones(2, np.float32)}


def closeness(achieved, desired, env_infos):
    return -np.abs(achieved - desired).sum(1)


def has_arrived(achieved, desired, env_infos):
    return (achieved == desired).all(1)


class GameWithState(Game):
    def state(self):
        return np.array([self.tick], np.float32)


def first_legal(observations):
    return observations["action_mask"].argmax(1)


class LosesFinals(VectorEnv):
    """Two lanes of tensors, which count to 3 and to 4, and reset in that step."""

    num_envs = 2

    def __init__(self):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = Box(0, 4, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        import torch

        self.counts, self.limits = torch.zeros(2), torch.tensor([3, 4])
        return self.counts[:, None].repeat(1, 2), {}

    def step(self, actions):
        is_over = self.counts + 1 == self.limits
        self.counts = (self.counts + 1) % self.limits
        return self.counts[:, None].repeat(1, 2), 1.0 + actions, is_over & False, is_over, {}


class Gauges(gymnasium.Wrapper):
    """Keeps views into MuJoCo's data."""

    def __init__(self, env):
        super().__init__(env)
        self.angle, self.pole = env.unwrapped.data.qpos[1:], env.unwrapped.data.body("pole")

    def step(self, action):
        *results, _ = super().step(action)
        return *results, {"angle": self.angle[0], "place": self.pole.xpos[0]}


def pendulum():
    env = Gauges(gymnasium.make("InvertedPendulum-v5"))
    return gymnasium.wrappers.NormalizeObservation(env)
