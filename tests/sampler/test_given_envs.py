"""Lanes play copies of an env, so a program that needs the very env must not get wrong data."""

import copy

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation

from trajkit import Collector, evaluate
from trajkit.policies import RandomPolicy
from trajkit.sampler import ExistingEnvUpdate, LocalSampler, WorkerFactory


def started(name="CartPole-v1"):
    env = gymnasium.make(name)
    env.reset(seed=0)
    return env


class Holder:
    def __init__(self, env):
        self.world, self.data = env, np.zeros(1, int)

    def get_action(self, observation):
        return self.choose(observation), {}


class Expert(Holder):
    def choose(self, observation):
        inner = self.world.unwrapped
        return int(inner.state[2] > 0)


class Planner(Holder):
    def choose(self, observation):
        return int(self.world.step(0)[0][2] > 0)


class Masked(gymnasium.Wrapper):
    def step(self, action):
        self._last = action
        return super().step(action)

    def action_masks(self):
        return self._legal()

    def _legal(self):
        return np.arange(2) != self._last


class Masking(Holder):
    def choose(self, observation):
        return self.world.action_masks().argmax()


@pytest.mark.parametrize(("kind", "name"), [(Expert, "state"), (Planner, "step"), (Masking, "act")])
@pytest.mark.parametrize(
    "use",
    [
        lambda policy, env: evaluate(policy, env, 1, seed=0),
        lambda policy, env: evaluate(policy, ExistingEnvUpdate(env), 1, seed=0),
        lambda policy, env: Collector(env, policy, steps=8),
        lambda policy, env: Collector(env, policy, steps=8, n_workers=2),
        lambda policy, env: LocalSampler(WorkerFactory(seed=0, n_workers=1), policy, env),
    ],
)
def test_a_policy_that_looks_into_an_env_that_stands_still_is_refused(kind, name, use):
    env = Masked(started())
    with pytest.raises(ValueError, match=f"reads `{name}.*ExistingEnvUpdate.*trajkit_checks"):
        use(kind(env), env)


def leaning(world):
    return int(world.state[2] > 0)


class Delegating(Holder):
    def choose(self, observation):
        return leaning(self.world)


class Noting(Holder):
    def choose(self, observation):
        self.state = self.world.state
        return int(self.state[2] > 0)


class ByName(Holder):
    def choose(self, observation):
        return int(self.world.get_wrapper_attr("state")[2] > 0)


class Advising(gymnasium.Wrapper):
    def advise(self, observations):
        return np.array([int(self.unwrapped.state[2] > 0)])


@pytest.mark.parametrize("kind", [Delegating, Noting, ByName, lambda env: Advising(env).advise])
def test_however_it_looks(kind):
    policy = kind(env := started().unwrapped)
    with pytest.raises(ValueError, match="The policy reads"):
        evaluate(policy, getattr(policy, "__self__", env), 1, seed=0)


def test_so_is_one_that_reads_mujoco_s_data():
    env = started("InvertedPendulum-v5")
    with pytest.raises(ValueError, match="reads `data`"):
        evaluate(lambda _: env.unwrapped.data.qpos[None, :1], env, 1, seed=0)


def test_a_function_sees_an_env_that_is_not_copied():
    env = started()
    expert = Expert(env)

    def act(observations):
        return np.array([expert.choose(observations[0])])

    with pytest.raises(ValueError, match="reads `state`"):
        evaluate(act, env, 1, seed=0)
    with Collector(ExistingEnvUpdate(env), act, steps=60, n_envs=1) as collector:
        batches = [collector.collect(), evaluate(act, ExistingEnvUpdate(env), 2, seed=0)]
    for batch in batches:
        assert (batch.actions == (batch.observations[:, 2] > 0)).all()


def test_and_a_vector_env():
    envs = gymnasium.make_vec("CartPole-v1", 2, "sync")

    class Asking(Holder):
        def get_actions(self, observations):
            return np.array([int(each[2] > 0) for each in self.world.get_attr("state")]), {}

    policy = Asking(envs)
    with pytest.raises(ValueError, match="reads `get_attr`"):
        Collector(envs, policy, steps=60)
    with Collector(envs, lambda seen: policy.get_actions(seen)[0], steps=60) as collector:
        batch = collector.collect()
    assert (batch.actions == (batch.observations[:, 2] > 0)).all()


class Sampling(Holder):
    def choose(self, observation):
        self.state = observation
        return self.world.action_space.sample() * self.data[0] * len(self.state)


class ReadingConstants(Holder):
    def choose(self, observation):
        return int(self.world.unwrapped.gravity < self.world.spec.max_episode_steps * 0)


class Simulating(Holder):
    def choose(self, observation):
        self.world.unwrapped.state = observation
        self.world.unwrapped.steps_beyond_terminated = None
        return 0 * int(self.world.unwrapped.step(0)[1])


class Resetting(Holder):
    def choose(self, observation):
        self.world.reset()
        return 0 * int(self.world.step(0)[1])


@pytest.mark.parametrize("kind", [Sampling, ReadingConstants, Simulating, Resetting])
def test_spaces_constants_and_models_may_be_used(kind):
    env = started()
    assert not evaluate(kind(env), env, 1, seed=0).actions.any()


def test_the_user_may_vouch_for_the_env():
    env = started()
    env.trajkit_checks = False
    assert len(evaluate(Expert(env), env, 1, seed=0)) == 1


def test_an_evaluation_needs_the_statistics_that_a_collector_gathered():
    env = gymnasium.wrappers.RecordEpisodeStatistics(NormalizeObservation(started("Pendulum-v1")))
    unused, policy = copy.deepcopy(env), RandomPolicy(env)
    with Collector(env, policy, steps=800, seed=0) as collector:
        collector.collect()
        without = evaluate(policy, unused, 1, seed=0)
        with pytest.raises(ValueError, match="set_wrapper_attr"):
            evaluate(policy, env, 1, seed=0)
        env.set_wrapper_attr("obs_rms", collector.get_attr("obs_rms")[0])
    first = evaluate(policy, env, 1, seed=0).observations[0]
    assert abs(without.observations[0]).max() < 0.1 < abs(first).max()
