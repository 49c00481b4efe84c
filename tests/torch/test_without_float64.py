"""On a device that has no float64, as Apple's GPUs have none, such data arrives as float32."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.envs.batched import WalkerVectorEnv, drift
from tests.replay.builders import near
from tests.simulated_device import SimulatedDevice
from tests.stepping.test_on_device import policy_for
from trajkit import Collector, TrajectoryBatch
from trajkit.data._shared import columns
from trajkit.policies import (
    EpsilonGreedy,
    GaussianNoise,
    NormalizeObservations,
    OrnsteinUhlenbeckNoise,
    RandomPolicy,
)
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplaySample
from trajkit.returns import RewardScaler, discount_cumsum, discounted_returns, gae
from trajkit.testing import make_env_spec, make_trajectory_batch
from trajkit.torch import TorchPolicy, to_torch

BOX = spaces.Box(-1, 1, (2,), np.float64)
GOALS = make_env_spec(spaces.Dict(achieved_goal=BOX, desired_goal=BOX), BOX)


@pytest.fixture(autouse=True)
def apple():
    with SimulatedDevice("mps"):
        yield


@pytest.fixture
def batch():
    return make_trajectory_batch([5, 3], "timeout", GOALS, provenance=True, frame_stack=2)


def assert_narrowed(found, expected):
    for (_, ours), (_, theirs) in zip(*map(columns.leaves, (found, expected)), strict=True):
        assert ours.device.type == "mps"
        np.testing.assert_allclose(ours.cpu().numpy(), theirs, 1e-5, 1e-5)


def test_to_torch(batch):
    for source in batch, batch.to_padded(), next(batch.minibatches(3, 0))[1]:
        tensors = to_torch(source, "mps")
        for name in "observations", "next_observations", "actions", "rewards", "env_infos":
            assert_narrowed(getattr(tensors, name), getattr(source, name))
    assert to_torch(torch.ones(2).double(), "mps").dtype == torch.float32
    assert to_torch(batch, "mps", torch.float16).rewards.dtype == torch.float16
    with pytest.raises(TypeError, match="float64"):
        to_torch(batch.rewards, "mps", torch.float64)


def test_replay(batch):
    options = {"n_step": 2, "frame_stack": 2, "keep_prev": True, "agent_infos": ["state"]}
    host, apple = (
        PrioritizedReplayBuffer(GOALS, 7, seed=0, hindsight=Hindsight(near), device=at, **options)
        for at in (None, "mps")
    )
    for buffer in host, apple:
        for piece in batch.chunk(2):
            buffer.add(piece)
        buffer.update_agent_infos([2, 3], {"state": np.array([0.1, 0.2])})
    for twin in (
        pickle.loads(pickle.dumps(apple)),
        pickle.loads(pickle.dumps(host)).to("mps"),
        apple,
    ):
        own = pickle.loads(pickle.dumps(host))
        for draw in lambda buffer: buffer.sample(9), lambda buffer: buffer.sample_sequences(3, 4):
            found, expected = draw(twin), draw(own)
            for name in "observations", "actions", "rewards", "weights", "discounts", "agent_infos":
                assert_narrowed(getattr(found, name), getattr(expected, name))
    assert ReplaySample.concatenate(host.sample(2), apple.sample(2)).rewards.is_mps
    assert len(TrajectoryBatch.concatenate(apple.sample_trajectories(2), batch)) == 4


def test_estimators(batch):
    values, lasts = np.arange(8.0), np.arange(2.0)
    expected = gae(batch, values, lasts, 0.9, 0.8)
    assert_narrowed(gae(batch, to_torch(values, "mps"), lasts, 0.9, 0.8), expected)
    assert_narrowed(gae(batch, values, to_torch(lasts, "mps"), 0.9, 0.8), expected)
    assert_narrowed(discounted_returns(to_torch(batch, "mps"), 0.9), discounted_returns(batch, 0.9))
    counts = np.arange(3)
    assert_narrowed(discount_cumsum(to_torch(counts, "mps"), 1), discount_cumsum(counts, 1))
    scaler = RewardScaler(0.9)
    scaler.update(to_torch(batch, "mps"))
    assert_narrowed(scaler.scale(to_torch(counts, "mps")), scaler.scale(counts))


def test_a_normalizer(batch):
    normalizer = NormalizeObservations(RandomPolicy(GOALS), GOALS)
    normalizer.update(to_torch(batch, "mps").observations)
    found = normalizer.normalize(to_torch(batch, "mps").observations)
    assert_narrowed(found, normalizer.normalize(batch.observations))


def with_noise(kind):
    return lambda env, device: kind(policy_for(env, "torch", device), env, 0.1)


def gaussian(env, device):
    torch.manual_seed(0)
    return TorchPolicy(Gaussian(*env.single_observation_space.shape, 1).to(device), env)


class Gaussian(torch.nn.Linear):
    def forward(self, observations):
        mean = super().forward(observations) / 100
        return {"mean": mean, "log_std": mean - 1}


POLICIES = {
    "numpy": lambda env, device: lambda observations: drift(observations).astype(np.float64),
    "recurrent": lambda env, device: policy_for(env, "recurrent", device),
    "frames": lambda env, device: policy_for(env, "frames", device),
    "gaussian": gaussian,
    "random": lambda env, device: RandomPolicy(env),
    "noisy random": lambda env, device: GaussianNoise(RandomPolicy(env), env, 0.1),
    "noise": with_noise(GaussianNoise),
    "drifting noise": with_noise(OrnsteinUhlenbeckNoise),
    "epsilon": with_noise(EpsilonGreedy),
    "normalized": lambda env, device: NormalizeObservations(gaussian(env, device), env),
}


@pytest.mark.slow
@pytest.mark.parametrize("make", POLICIES.values(), ids=POLICIES)
@pytest.mark.parametrize("places", [(None, "mps"), ("mps", "mps"), ("mps", "cpu")], ids=str)
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_sampling(make, places, mode):
    def collected(env_device, policy_device):
        env = WalkerVectorEnv(3, mode, env_device)
        with Collector(env, make(env, policy_device), steps=12, seed=0) as collector:
            return TrajectoryBatch.concatenate(collector.collect(), collector.collect())

    found, expected = collected(*places), collected(None, "cpu")
    assert found.step_types.tolist() == expected.step_types.tolist()
    np.testing.assert_allclose(found.actions, expected.actions, 1e-4, 1e-4)
    np.testing.assert_allclose(found.prev_rewards, expected.prev_rewards, 1e-4, 1e-4)
