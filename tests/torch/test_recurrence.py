import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

from trajkit import TrajectoryBatch
from trajkit.policies import EpsilonGreedy
from trajkit.sampler import FragmentWorker, LocalSampler, MultiprocessingSampler, VecWorker
from trajkit.testing import check_policy
from trajkit.torch import TorchPolicy, to_torch

FRAGMENTS = {"worker_class": FragmentWorker, "worker_args": {"n_envs": 3, "timesteps_per_call": 7}}
EPISODES = {"worker_class": VecWorker, "worker_args": {"n_envs": 3}}
CARTPOLE = "CartPole-v1"


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(6, 5), nn.Linear(5, 3)

    def forward(self, observations, state, prev_action, prev_reward):
        state = self.cell(torch.column_stack([observations, prev_action, prev_reward]), state)
        out = 5 * self.head(state[0])
        return {"logits": out[:, :2], "value": out[:, 2:], "state": state}


class Counter(nn.Module):
    """Its state is the number of steps taken, plus 100."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, observations, state):
        return {"logits": self.logits.expand(len(state), 2), "value": state, "state": state + 1}


def lstm_policy(**options):
    torch.manual_seed(0)
    state = torch.full((5,), 0.5), torch.ones(5)
    return TorchPolicy(
        Lstm(), Discrete(2), initial_state=state, prev_action=True, prev_reward=True, **options
    )


def assert_replays(policy, batch):
    data = to_torch(batch.to_padded(), policy.device, torch.float32)
    recorded = data.agent_infos
    outputs = policy.unroll(
        data.observations, recorded["state"], data.prev_actions, data.prev_rewards
    )
    actions = recorded.get("proposed_action", data.actions)
    outputs["log_prob"] = policy.distribution(outputs).log_prob(actions)
    assert outputs["log_prob"].requires_grad
    for name in ("log_prob", "value"):
        found = outputs[name][data.valids].detach().cpu()
        assert_allclose(found, batch.agent_infos[name], atol=1e-4)


@pytest.mark.parametrize("layout", [FRAGMENTS, EPISODES, {}], ids=["fragments", "lanes", "one"])
@pytest.mark.parametrize("explores", [False, True])
def test_replaying_sequences_reproduces_what_was_sampled(make_sampler, layout, explores):
    policy = lstm_policy()
    actor = EpsilonGreedy(policy, Discrete(2), 0.5) if explores else policy
    sampler = make_sampler(actor, CARTPOLE, n_workers=2, max_episode_length=16, **layout)
    for itr in range(4):
        batch = sampler.obtain_samples(itr, 40, actor if itr % 2 else actor.get_param_values())
        for length in (1, 4, 100):
            assert_replays(policy, batch.chunk(length))
        with torch.no_grad():
            policy.module.cell.bias_hh.normal_()


def test_fragments_are_one_unbroken_run_of_the_network(make_sampler):
    policy = lstm_policy()
    sampler = make_sampler(policy, CARTPOLE, **FRAGMENTS)
    batch = TrajectoryBatch.concatenate(*[sampler.obtain_samples(i, 1, policy) for i in range(6)])
    ids = batch.provenance["episode_id"]
    for episode in (batch[ids == own] for own in np.unique(ids)):
        policy.reset()
        values = []
        for row, observation in enumerate(episode.observations):
            values.append(policy.get_action(observation)[1]["value"])
            policy.observe(episode.actions[row : row + 1], episode.rewards[row : row + 1])
        assert_allclose(values, episode.agent_infos["value"], atol=1e-5)
        last = policy.get_action(episode.last_observations[-1])[1]["value"]
        assert_allclose(last, episode.last_agent_infos["value"][-1], atol=1e-5)


def test_state_is_recorded_before_each_step_and_outlives_every_kind_of_update(make_sampler):
    policy = TorchPolicy(Counter(), Discrete(2), initial_state=torch.tensor(100.0))
    sampler = make_sampler(policy, CARTPOLE, max_episode_length=12, **FRAGMENTS)
    wrapped = EpsilonGreedy(copy.deepcopy(policy), Discrete(2))
    for itr, update in enumerate([None, policy.get_param_values(), policy, wrapped, policy, None]):
        batch = sampler.obtain_samples(itr, 1, update)
        starts = 100 + batch.provenance["start_step"]
        expected = [np.arange(start, start + n) for start, n in zip(starts, batch.lengths)]
        assert_array_equal(batch.agent_infos["state"], np.concatenate(expected))
        assert_array_equal(batch.last_agent_infos["value"], starts + batch.lengths)


def test_a_recurrent_policy_conforms():
    check_policy(lstm_policy(), gymnasium.make(CARTPOLE))


def test_mistakes_are_explained():
    policy = lstm_policy()
    with pytest.raises(ValueError, match="takes state, so unroll needs it"):
        policy.unroll(torch.zeros(2, 3, 4))
    policy.get_actions(np.zeros((2, 4)))
    with pytest.raises(ValueError, match=r"Call reset\(\)"):
        policy.get_actions(np.zeros((3, 4)))
    with pytest.raises(ValueError, match="reward_shape"):
        policy.observe(np.zeros(2, int), np.zeros((2, 3)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("sampler_class", [LocalSampler, MultiprocessingSampler])
def test_sequences_replay_on_cuda(make_sampler, sampler_class):
    policy = lstm_policy(device="cuda")
    sampler = make_sampler(policy, CARTPOLE, sampler_class, **FRAGMENTS)
    for itr, update in enumerate([None, policy.get_param_values(), policy]):
        assert_replays(policy, sampler.obtain_samples(itr, 1, update).chunk(4))
    assert policy.device.type == "cuda"
