"""How much of trajkit lies between a call to `collect` and an env's `step`."""

import traceback
from pathlib import Path

import pytest
from gymnasium.vector import SyncVectorEnv

import trajkit
from tests.sampler.parts import Constant, Counting
from trajkit import Collector
from trajkit.sampler import LocalSampler

SOURCE = Path(trajkit.__file__).parent
depths = []


def note_depth():
    files = [Path(frame.filename) for frame in traceback.extract_stack()]
    depths.append(sum(file.is_relative_to(SOURCE) for file in files))


class Single(Counting):
    def step(self, action):
        note_depth()
        return super().step(action)


class OldAndWatched:
    """It has gym's four results, and a `step` that might reset."""

    def __init__(self):
        self.inner = Single()
        self.observation_space = self.inner.observation_space
        self.action_space = self.inner.action_space

    def reset(self):
        return self.inner.reset()[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = self.inner.step(action)
        assert self.reset
        return observation, reward, terminated or truncated, info


def vector():
    return SyncVectorEnv([Single] * 2)


def game():
    from pettingzoo.classic import rps_v2

    made = rps_v2.parallel_env()
    step = made.step
    made.step = lambda actions: note_depth() or step(actions)
    return made


def first_move(observations):
    return observations * 0


@pytest.mark.parametrize("sampler_class", [None, LocalSampler])
@pytest.mark.parametrize("whole_episodes", [False, True])
@pytest.mark.parametrize("env", [Single, OldAndWatched, vector, game])
def test_a_step_is_at_most_11_frames_deep(env, whole_episodes, sampler_class):
    depths.clear()
    policy = first_move if env is game else Constant()
    options = {"whole_episodes": whole_episodes, "sampler_class": sampler_class}
    with Collector(env, policy, steps=40, n_envs=2, progress=True, **options) as collector:
        collector.collect()
    assert 1 < min(depths) <= max(depths) <= 11
