"""Recipes for policies."""

import gymnasium
import numpy as np
import torch

from tests.recipes.networks import ActorCritic
from trajkit import Collector, evaluate
from trajkit.envs import bound_actions
from trajkit.policies import PolicyWrapper
from trajkit.torch import TorchPolicy, to_torch


class Squashed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, observations):
        mean, log_std = self.layer(observations).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        raw = normal.rsample()
        log_prob = (normal.log_prob(raw) - (1 - raw.tanh() ** 2 + 1e-6).log()).sum(-1)
        return {"action": raw.tanh(), "log_prob": log_prob, "mode": mean.tanh()}


def test_a_squashed_gaussian():
    """Sample inside the module, as in SAC, and return `action`.

    In the loss, call the module instead of `policy.distribution`. Runs repeat, because samplers
    seed torch's generator in each worker. `mode` is the action for deterministic evaluation.
    """
    pendulum = bound_actions(gymnasium.make("Pendulum-v1"), rescale=True)
    episode = evaluate(TorchPolicy(Squashed(), pendulum), pendulum, 1, seed=0)
    assert (episode.actions == episode.agent_infos["mode"]).all()


class Saliency(PolicyWrapper):
    def get_actions(self, observations, live=None):
        actions, infos = super().get_actions(observations, live)
        inputs = to_torch(observations).requires_grad_()
        preference = self.policy.module(inputs)["logits"].diff().sum()
        return actions, {**infos, "saliency": torch.autograd.grad(preference, inputs)[0].abs()}


def test_recording_saliency_maps(cartpole):
    """Record the gradient of the policy's preference with respect to each observation.

    Anything in an info becomes a column: an env wrapper can add to `env_infos`, and a policy
    wrapper to `agent_infos`. `live` is a mask of the lanes whose actions will be used, or None.
    Pass it on, so that the wrapped policy can skip the others.
    """
    policy = TorchPolicy(ActorCritic(), cartpole)
    episode = evaluate(Saliency(policy), cartpole, n_episodes=1, seed=0, max_episode_length=20)

    slopes = policy.module.actor.weight.diff(dim=0).abs().detach()  # the actor is linear
    assert episode.agent_infos["saliency"].shape == (episode.n_steps, 4)
    assert np.allclose(episode.agent_infos["saliency"], slopes)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.actor = torch.nn.GRUCell(5, 16), torch.nn.Linear(16, 2)

    def forward(self, observations, state, prev_action):
        state = self.cell(torch.column_stack([observations, prev_action]), state)
        return {"logits": self.actor(state), "state": state}


def test_the_previous_action_as_an_input(cartpole):
    """Give a recurrent module its last action, which is zeros at the start of an episode."""
    policy = TorchPolicy(Recurrent(), cartpole, initial_state=torch.zeros(16), prev_action=True)
    with Collector(cartpole, policy, steps=128, n_envs=4, seed=0) as collector:
        batch = collector.collect()

    data = to_torch(batch.chunk(8).to_padded())  # [sequences, 8, ...]
    outputs = policy.unroll(data.observations, data.agent_infos["state"], data.prev_actions)
    log_probs = policy.distribution(outputs).log_prob(data.actions)[data.valids]
    assert torch.allclose(log_probs, data.agent_infos["log_prob"][data.valids], atol=1e-5)
