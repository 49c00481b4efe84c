"""An env that is given as an instance is copied as it is, yet each lane has its own streams."""

import pickle
import types

import gymnasium as gym
import numpy as np
import pytest

from tests.live.helpers import deep_copy, repickled, sent, started
from tests.live.test_gymnasium import Counter
from trajkit._live import dumps_apart
from trajkit.evaluation import evaluate
from trajkit.sampler import DefaultWorker, LocalSampler, MultiprocessingSampler, WorkerFactory

for_lanes = pytest.mark.parametrize("copier", [deep_copy, sent])


class Still:
    def get_action(self, observation):
        return np.zeros(1, np.float32), {}


def test_arguments_that_an_env_leaves_out_of_its_pickle():
    env = gym.make("InvertedDoublePendulum-v5", healthy_reward=0.0, reset_noise_scale=0.0)
    batch = evaluate(Still(), env, 1, seed=0)
    env.reset(seed=0)
    assert batch.rewards[0] == pytest.approx(env.step(np.zeros(1, np.float32))[1])
    assert batch.rewards[0] == pytest.approx(-0.64, abs=0.01)


@pytest.mark.parametrize("sampler_class", [LocalSampler, MultiprocessingSampler])
def test_lanes_of_a_used_and_changed_env(sampler_class):
    def make():
        env = gym.make("InvertedPendulum-v5")
        env.unwrapped.model.opt.gravity[2] = -30.0
        return env

    def sample(env):
        factory = WorkerFactory(seed=0, max_episode_length=5, n_workers=2)
        with sampler_class.from_worker_factory(factory, Still(), env) as sampler:
            return sampler.obtain_exact_trajectories(1, None)

    batch = sample(started(make()))
    assert batch == sample(make)
    assert not np.array_equal(*batch.last_observations)


class OwnGenerator(Counter):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()


class DeepGenerator(Counter):
    def __init__(self):
        super().__init__()
        self.noise = types.SimpleNamespace(rng=np.random.default_rng())


@for_lanes
@pytest.mark.parametrize("make", [OwnGenerator, DeepGenerator])
def test_an_env_with_generators_is_not_rebuilt(copier, make):
    assert copier(started(make())).count == 30


@pytest.mark.parametrize("make", [OwnGenerator, DeepGenerator])
def test_yet_each_lane_s_draws_are_its_own(make):
    def draw(env):
        return getattr(env, "noise", env).rng.random()

    env, draws = started(make()), set()
    for number in range(2):
        worker = DefaultWorker(seed=0, max_episode_length=None, worker_number=number)
        worker.update_env(env)
        draws.add(draw(worker.env))
    assert len(draws) == 2
    assert draw(repickled(env)) == draw(env)


def test_own_deepcopy_is_respected():
    class OwnCopy(Counter):
        def __deepcopy__(self, memo):
            return "own"

    assert deep_copy([OwnCopy()]) == ["own"]


def test_functions_follow_the_copy_and_modules_are_shared():
    env = started(Counter())
    env.read, env.library = lambda: env.count, np
    copied = deep_copy(env)
    copied.step(0)
    assert (copied.read(), env.read(), copied.library) == (31, 30, np)


def test_an_env_that_pickles_but_does_not_deepcopy_is_rebuilt():
    env = started(Counter())
    env.table = types.MappingProxyType({})
    assert deep_copy(env).count == 0


def test_a_view_of_mujoco_is_sent_without_its_simulator():
    env = started(gym.make("Hopper-v5"))
    deep_copy(env)
    data, buffers = dumps_apart({"qpos": env.unwrapped.data.qpos})
    assert len(data) < 1000 and not buffers
    assert np.array_equal(pickle.loads(data)["qpos"], env.unwrapped.data.qpos)
