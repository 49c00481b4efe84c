"""A policy takes one lane's space from anything that a sampler takes as an env."""

import functools

import gymnasium
import pytest
import torch

from tests.envs.batched import IsaacLike
from trajkit import Collector
from trajkit.envs import spec_of
from trajkit.policies import EpsilonGreedy, NormalizeObservations, RandomPolicy
from trajkit.torch import TorchPolicy


@pytest.mark.parametrize("env", ["CartPole-v1", functools.partial(gymnasium.make, "CartPole-v1")])
def test_an_id_or_a_constructor(env):
    policy = TorchPolicy(torch.nn.Linear(4, 2), env)
    policy = NormalizeObservations(EpsilonGreedy(policy, env), env)
    with Collector(env, policy, steps=64, seed=0) as collector:
        assert set(collector.collect().actions.tolist()) == {0, 1}


@pytest.mark.parametrize("n_lanes", [1, 3])
def test_a_simulator_under_the_wrappers_of_make(n_lanes):
    env = gymnasium.wrappers.OrderEnforcing(IsaacLike(n_lanes))
    with Collector(env, RandomPolicy(env), steps=6, seed=0) as collector:
        assert collector.collect().actions.shape == (6, *spec_of(env).action_space.shape)


def test_what_is_no_env_is_named():
    with pytest.raises(ValueError, match="Cannot make the env 'Nothing-v0'"):
        RandomPolicy("Nothing-v0")
    with pytest.raises(TypeError, match=r"Expected an EnvSpec.*Linear"):
        RandomPolicy(torch.nn.Linear(4, 2))
