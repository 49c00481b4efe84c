"""A GPU's global generator is the worker's own while it samples, whenever the GPU starts."""

import gymnasium
import pytest
import torch

from tests.simulated_device import DEVICE, SimulatedDevice
from trajkit import Collector, load_checkpoint, save_checkpoint
from trajkit.envs import spec_of
from trajkit.policies import RandomPolicy

pytestmark = pytest.mark.parametrize("kind", ["cuda", "mps"])


@pytest.fixture(autouse=True)
def own_generator():
    with torch.random.fork_rng([]):
        yield


def draw():
    return torch.rand((), device=DEVICE).item()


class Lottery(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, draw(), False, False, {}


class SeedsTorch(Lottery):
    def reset(self, *, seed=None, options=None):
        torch.manual_seed(77)
        return 0, {}


def collector_of(env=Lottery):
    return Collector(env, RandomPolicy(spec_of(Lottery)), steps=2, n_envs=1, seed=0)


def run(kind, learners_seed, starts_early=False, env=Lottery):
    """The rewards of two batches, and what the learner draws after each."""
    with SimulatedDevice(kind):
        torch.manual_seed(learners_seed)
        if starts_early:
            torch.zeros(1, device=DEVICE)
        with collector_of(env) as collector:
            return list(zip(*[(collector.collect().rewards.tolist(), draw()) for _ in range(2)]))


@pytest.mark.parametrize("env", [Lottery, SeedsTorch])
def test_the_worker_and_the_learner_do_not_share_draws(kind, env):
    with SimulatedDevice(kind):
        torch.manual_seed(1)
        alone = draw(), draw()
    rewards, learners = run(kind, 1, env=env)
    assert learners == alone
    assert rewards[0] != rewards[1]
    assert rewards == run(kind, 2, env=env)[0]
    assert env is SeedsTorch or rewards == run(kind, 2, starts_early=True)[0]


def test_both_go_on_from_a_checkpoint(kind, tmp_path):
    with SimulatedDevice(kind), collector_of() as collector:
        collector.collect(), draw()
        save_checkpoint(tmp_path / "run", collector=collector)
        expected = collector.collect().rewards.tolist(), draw()
    with SimulatedDevice(kind), load_checkpoint(tmp_path / "run")["collector"] as collector:
        assert (collector.collect().rewards.tolist(), draw()) == expected
