"""The JAX keys that a policy advances as it acts are reseeded in each copy, and no others."""

import copy
from typing import NamedTuple

import numpy as np
import pytest

from trajkit import Collector, load_checkpoint, save_checkpoint

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.outside
either_kind = pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])


def noise(key):
    return np.asarray(jax.random.uniform(key, (1,)))


class Features:
    def __init__(self, key):
        self.key = key

    def draw(self):
        return noise(self.key)


class InAttribute:
    def __init__(self, key):
        self.key, self.features = key, Features(key)

    def get_action(self, observation):
        self.key, key = jax.random.split(self.key)
        return noise(key), {"fixed": self.features.draw()}


class InDict:
    def __init__(self, key):
        self.state = {"noise": key, "features": key}

    def get_action(self, observation):
        self.state["noise"], key = jax.random.split(self.state["noise"])
        return noise(key), {"fixed": noise(self.state["features"])}


class Keys(NamedTuple):
    noise: object
    features: object


class InTuple:
    def __init__(self, key):
        self.state = Keys(key, key)

    def get_action(self, observation):
        later, key = jax.random.split(self.state.noise)
        self.state = self.state._replace(noise=later)
        return noise(key), {"fixed": noise(self.state.features)}


@either_kind
@pytest.mark.parametrize("cls", [InAttribute, InDict, InTuple])
@pytest.mark.parametrize("also_acts", [False, True])
def test_lanes_differ_reproducibly_and_a_fixed_key_stays(cls, make_key, also_acts):
    def collected():
        policy, batches = cls(make_key(0)), []
        with Collector("Pendulum-v1", policy, steps=8, n_envs=4, seed=0) as collector:
            for _ in range(4):
                before = copy.deepcopy(policy)
                batches.append(collector.collect())
                if also_acts:
                    assert policy.get_action(None)[0] == before.get_action(None)[0]
        return batches

    batches = collected()
    assert len(np.unique([batch.actions for batch in batches])) == 32
    assert all((batch.agent_infos["fixed"] == noise(make_key(0))).all() for batch in batches)
    assert batches == collected()


def test_a_function_s_key_differs_between_processes():
    key = jax.random.key(0)

    def act(observations):
        nonlocal key
        key, own = jax.random.split(key)
        return np.asarray(jax.random.uniform(own, (len(observations), 1)))

    actions = []
    with Collector("Pendulum-v1", act, steps=4, n_envs=2, n_workers=2, seed=0) as collector:
        for _ in range(3):
            actions.append(collector.collect().actions)
            act([0])
    assert len(np.unique(actions)) == 12


@either_kind
@pytest.mark.parametrize("also_acts", [False, True])
def test_a_checkpoint_goes_on_with_the_same_keys(tmp_path, make_key, also_acts):
    with Collector("Pendulum-v1", InAttribute(make_key(0)), steps=4, n_envs=2, seed=0) as collector:
        collector.collect()
        if also_acts:
            collector.policy.get_action(None)
        save_checkpoint(tmp_path / "run", collector=collector)
        with load_checkpoint(tmp_path / "run")["collector"] as resumed:
            assert resumed.collect() == collector.collect()
