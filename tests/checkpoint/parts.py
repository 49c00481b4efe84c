"""Envs that worker processes import. Apart from the tests, so that they need not import pytest."""

import threading

import gymnasium
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from tests.sampler.parts import Drawing


def normalised_pendulum():
    return NormalizeReward(NormalizeObservation(gymnasium.make("Pendulum-v1", max_episode_steps=9)))


class Locked(Drawing):
    """Holds what cannot be pickled."""

    def __init__(self):
        super().__init__(50)
        self.handle = threading.Lock()


class Rebuilt(Locked, gymnasium.utils.EzPickle):
    """Pickles as its constructor's arguments, as Box2D's envs do."""

    def __init__(self):
        Locked.__init__(self)
        gymnasium.utils.EzPickle.__init__(self)
