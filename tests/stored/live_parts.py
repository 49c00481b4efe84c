"""A user's envs that pickle badly. Stored files name them, so they must stay as they are."""

import threading

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from tests.stored.parts import Stroll, quarters


class Rebuilt(Stroll, EzPickle):
    """Pickles as its constructor's arguments, and has a generator that no seed reaches."""

    ignores_seed = True  # as in version 0.2, without being told

    def __init__(self, wind=0.0):
        Stroll.__init__(self, wind)
        EzPickle.__init__(self, wind)
        self.weather = np.random.default_rng(4)

    def gust(self):
        return quarters(self.weather, 2)


class Unsaved(Rebuilt):
    """Its state cannot be captured, but that of a wrapper around it can."""

    def __init__(self, wind=0.0):
        super().__init__(wind)
        self.handle = threading.Lock()


class Tally(gymnasium.RewardWrapper):
    n_steps = 0

    def reward(self, reward):
        self.n_steps += 1
        return reward + self.n_steps


def tallied():
    return Tally(Unsaved())


class Drawn(Stroll):
    """Keeps pygame's window, a font and a clock."""

    def __init__(self):
        import pygame
        from pygame import freetype

        super().__init__()
        freetype.init()
        self.window, self.clock = pygame.display.set_mode((4, 3)), pygame.time.Clock()
        self.font = freetype.Font(None, 9)


def breakout():
    """It has sticky actions."""
    return gymnasium.make("ale_py:ALE/Breakout-v5", obs_type="ram", render_mode="rgb_array")


def gymnax_wrapper():
    """It resets itself, which is refused when it first ends an episode."""
    import gymnax
    from gymnax.wrappers import GymnaxToGymWrapper

    env, params = gymnax.make("Pendulum-v1")
    return GymnaxToGymWrapper(env, params.replace(max_steps_in_episode=4), 0)
