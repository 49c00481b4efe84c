"""Policies whose attributes or timing a sampler must cope with."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from trajkit.envs import spec_of
from trajkit.policies import PolicyWrapper
from trajkit.sampler import FragmentWorker, LocalSampler, VecSampler, WorkerFactory
from trajkit.spaces import to_akro


class KeepsSpace:
    def __init__(self, space):
        self.space = space

    def get_actions(self, observations):
        return np.zeros(len(observations["image"]), int), {}


class DrawsFromSpace(KeepsSpace):
    def get_actions(self, observations):
        return [0], {"drawn": [repr(self.space.sample())]}


def test_a_policy_may_keep_minigrids_observation_space():
    pytest.importorskip("minigrid")
    env = "MiniGrid-Empty-5x5-v0"
    factory = WorkerFactory(seed=0, max_episode_length=5, n_workers=1)
    with LocalSampler(factory, KeepsSpace(spec_of(env).observation_space), env) as sampler:
        assert sampler.obtain_samples(0, 5, None).n_steps == 5


@pytest.mark.parametrize("nest", [lambda parts: spaces.Dict(a=parts), lambda parts: parts])
def test_a_kept_space_with_text_in_it_is_seeded(nest, make_sampler):
    policy = DrawsFromSpace(to_akro(nest(spaces.Tuple([spaces.Text(9), spaces.Discrete(10**6)]))))

    def draw(seed):
        sampler = make_sampler(policy, OneStep, seed=seed)
        return sampler.obtain_samples(0, 1, None).agent_infos["drawn"].tolist()

    assert draw(0) == draw(0) != draw(1)


class Counting:
    def __init__(self):
        self.calls = 0

    def get_action(self, observation):
        self.calls += 1
        return 0, {"calls": self.calls}


class OneStep(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {}


def test_a_policys_first_call_may_have_no_live_lane():
    player = PolicyWrapper(Counting())
    actions, _ = player.get_actions(np.zeros((2, 4)), np.zeros(2, bool))
    assert actions.tolist() == [0, 0]
    assert player.get_actions(np.zeros((2, 4)))[1]["calls"].tolist() == [1, 1]


def test_new_policies_may_arrive_in_a_reset_tick():
    factory = WorkerFactory(
        seed=0,
        max_episode_length=5,
        n_workers=2,
        worker_class=FragmentWorker,
        worker_args={"n_envs": 2, "timesteps_per_call": 1},
    )
    envs = [lambda: gymnasium.vector.SyncVectorEnv([OneStep] * 2)] * 2
    with VecSampler(factory, [Counting(), Counting()], envs) as sampler:
        sampler.obtain_samples(0, 4, None)
        batch = sampler.obtain_samples(1, 4, [Counting(), Counting()])
    assert batch.agent_infos["calls"].tolist() == [1, 1, 2, 2]  # two lanes, for two rounds
