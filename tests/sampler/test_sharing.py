"""What lanes and workers must not share, and what they must not mix up."""

import copy
import random

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.vector import SyncVectorEnv

from tests.sampler.parts import Constant, Counting, OldGym, Remembering, fragments
from trajkit.policies import FixedPolicy
from trajkit.sampler import (
    DefaultWorker,
    ExistingEnvUpdate,
    FragmentWorker,
    LocalSampler,
    MultiprocessingSampler,
    NewEnvUpdate,
    SetTaskUpdate,
    VecSampler,
    VecWorker,
    WorkerFactory,
)


class Holding(Counting):
    """Draws from a space of its class, and from the global generators through attributes."""

    action_space = Box(0, 1, (1,), np.float64)

    def __init__(self):
        super().__init__(2)
        del self.action_space
        self.draws = np.random.uniform, random.uniform

    def step(self, action):
        draws = [self.action_space.sample()[0], *[draw(0, 1) for draw in self.draws]]
        return *super().step(action)[:4], {"draws": np.array(draws)}


class Sampling:
    def __init__(self):
        self.space = Box(0, 1, (1,), np.float64, seed=0)

    def get_action(self, observation):
        return self.space.sample(), {}


def test_generators_that_envs_and_policies_hold_differ_by_lane(make_sampler):
    arguments = {"n_workers": 2, "worker_class": VecWorker, "worker_args": {"n_envs": 2}}
    local, remote = [
        make_sampler(Sampling(), Holding(), kind, **arguments).obtain_exact_trajectories(2, None)
        for kind in (LocalSampler, MultiprocessingSampler)
    ]
    assert local == remote
    assert len({*local.actions.ravel(), *local.env_infos["draws"].ravel()}) == 4 * 2 * 4


def test_an_old_env_whose_reset_takes_anything_is_seeded(make_sampler):
    class Lax(OldGym):
        def reset(self, **options):
            return super().reset()

    env = Lax(2)
    make_sampler(lambda _: [0], ExistingEnvUpdate(env)).obtain_samples(0, 1, None)
    assert len(env.seeds) == 1


@pytest.mark.parametrize("first", [lambda: Counting(1), NewEnvUpdate(lambda: Counting(1))])
def test_a_task_is_never_set_on_another_constructors_env(first, make_sampler):
    update = SetTaskUpdate(lambda: Counting(2), 5.0)
    batch = make_sampler(Constant(), first).obtain_samples(0, 1, None, update)
    assert batch.rewards.tolist() == [5, 5]


def test_the_update_that_made_an_env_is_remembered(make_sampler):
    sampler = make_sampler(Constant(), SetTaskUpdate(Counting, 1.0), VecSampler, n_workers=2)
    for update in ([None, Counting], SetTaskUpdate(Counting, 2.0)):
        sampler.obtain_samples(0, 1, None, update)
    assert copy.deepcopy(sampler).obtain_exact_trajectories(1, None).rewards.tolist() == [2] * 6


@pytest.mark.parametrize("kind", [LocalSampler, VecSampler])
def test_an_env_that_is_lent_twice(kind, make_sampler):
    lent = ExistingEnvUpdate(Counting(9))
    sampler = make_sampler(Constant(), [lent, Counting(9)], kind, n_workers=2, **fragments(1, 2))
    for update in (None, [None, lent], None):
        batch = sampler.obtain_samples(0, 1, None, update)
        assert (batch.next_observations == batch.observations + 1).all()


def test_two_samplers_on_one_vector_env(make_sampler):
    env = SyncVectorEnv([lambda: Counting(4)] * 2)
    training = make_sampler(Constant(), env, **fragments(2, 3))
    training.obtain_samples(0, 1, None)
    make_sampler(Constant(), env).obtain_exact_trajectories(2, None)
    assert training.obtain_samples(0, 1, None).observations.ravel().tolist() == [0, 1, 2] * 2


def test_policies_share_a_new_number_of_lanes_evenly(make_sampler):
    policies, envs = [Constant(1), Constant(2)], [SyncVectorEnv([Counting] * n) for n in (8, 4, 3)]
    sampler = make_sampler(policies, envs[0], VecSampler, n_workers=2, **fragments())
    assert sampler.obtain_samples(0, 1, None, envs[1]).actions.ravel().tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match="3 lanes among 2 policies"):
        sampler.obtain_samples(0, 1, None, envs[2])


def test_state_does_not_pass_to_another_kind_of_policy(make_sampler):
    class Wide(Remembering):
        def get_state(self):
            return np.stack([self.sums] * 2, 1)

    sampler = make_sampler(FixedPolicy(None, np.zeros((9, 1))), Counting(9), **fragments(1, 2))
    sampler.obtain_samples(0, 1, None)
    assert sampler.obtain_samples(0, 1, Wide()).actions.ravel().tolist() == [2, 6]


def test_what_cannot_be_one_batch_is_refused(make_sampler):
    class Mixed(WorkerFactory):
        def __call__(self, number):
            kind = [DefaultWorker, FragmentWorker][number]
            return kind(seed=0, max_episode_length=None, worker_number=number)

    class OwnFragments(FragmentWorker):
        def rollout(self):
            return super().rollout()

    with pytest.raises(ValueError, match="all give fragments"):
        LocalSampler(Mixed(seed=0, n_workers=2), Constant(), Counting())
    with pytest.raises(TypeError, match="workers that may differ"):
        VecSampler(Mixed(seed=0, n_workers=2), Constant(), Counting())
    sampler = make_sampler(Constant(), Counting(), worker_class=OwnFragments)
    with pytest.raises(ValueError, match="cannot give whole episodes"):
        sampler.obtain_exact_trajectories(1, None)
    odd = gymnasium.Wrapper(Counting())
    odd.action_space = Discrete(2)
    with pytest.raises(ValueError, match="same spaces"):
        make_sampler(Constant(), [Counting(), odd], n_workers=2)
    odd.action_space = MultiDiscrete([2, 2])
    sampler = make_sampler(FixedPolicy(None, [(0, 1)]), odd, **fragments(2))
    with pytest.raises(ValueError, match="takes arrays, not tuples"):
        sampler.obtain_samples(0, 1, None)
