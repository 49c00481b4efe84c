"""MAPPO on mpe2's simple_spread: one actor for all agents, and a critic that sees the whole game.

pip install mpe2
python examples/mappo.py --seed 1
trajkit plot runs/mappo-1
"""

import argparse
import collections
import math

import numpy as np
import torch
from mpe2.simple_spread import simple_spread
from torch import nn

from trajkit import log_performance
from trajkit.performance import log_to
from trajkit.returns import gae
from trajkit.sampler import LocalSampler, MultiAgentWorker, WorkerFactory
from trajkit.torch import TorchPolicy, to_torch

SAMPLER = LocalSampler  # MultiprocessingSampler gives the same batches
N_WORKERS, N_GAMES, FRAGMENT_LENGTH = 1, 16, 50
DISCOUNT, GAE_LAMBDA = 0.9, 0.8
EPOCHS, MINIBATCH, LEARNING_RATE = 6, 400, 2e-3
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_GRADIENT = 0.2, 0.5, 0.01, 0.5
VALUE_SCALE = 10  # about the size of a return, so that the critic's outputs stay near 1


def mlp(n_inputs, n_outputs):
    last = nn.Linear(64, n_outputs)
    nn.init.normal_(last.weight, std=0.01)
    return nn.Sequential(nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), last)


def update(policy, critic, optimizer, batch):
    data = to_torch(batch, policy.device, torch.float32)
    # The critic gets the game's state, and the agent's own observation to tell whose value it is.
    views = torch.cat([data.env_infos["state"], data.observations], 1)
    last_states = data.env_infos["next_state"][data.lengths.cumsum(0) - 1]
    last_views = torch.cat([last_states, data.last_observations], 1)
    with torch.no_grad():
        values, last_values = (VALUE_SCALE * critic(each)[:, 0] for each in (views, last_views))
    advantages, returns = gae(batch, values, last_values, DISCOUNT, GAE_LAMBDA)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    log_probs, parameters = data.agent_infos["log_prob"], optimizer.param_groups[0]["params"]

    for _ in range(EPOCHS):
        for rows in torch.randperm(batch.n_steps).split(MINIBATCH):
            distribution = policy.distribution(policy.module(data.observations[rows]))
            ratios = torch.exp(distribution.log_prob(data.actions[rows]) - log_probs[rows])
            gains = advantages[rows]
            errors = critic(views[rows])[:, 0] - returns[rows] / VALUE_SCALE
            loss = (
                -torch.min(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
                + VALUE_WEIGHT * errors.square().mean()
                - ENTROPY_WEIGHT * distribution.entropy().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT, foreach=True)
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=120_000, help="of all agents together")
    parser.add_argument("--log-dir", help="by default, runs/mappo-SEED")
    parser.add_argument("--quiet", action="store_true", help="write the CSV and print no tables")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    game = simple_spread.parallel_env()
    names = game.possible_agents
    (n_inputs,), actions = game.observation_space(names[0]).shape, game.action_space(names[0])
    actor, critic = mlp(n_inputs, actions.n), mlp(game.state_space.shape[0] + n_inputs, 1)
    policy = TorchPolicy(actor, actions)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, eps=1e-5, fused=True)
    factory = WorkerFactory(
        seed=args.seed,
        n_workers=N_WORKERS,
        worker_class=MultiAgentWorker,
        worker_args={
            "n_envs": N_GAMES,
            "teams": {"team": names},  # one policy and one batch for all agents
            "timesteps_per_call": FRAGMENT_LENGTH,
            "record_state": True,  # for the critic
        },
    )
    batch_size = N_WORKERS * N_GAMES * len(names) * FRAGMENT_LENGTH
    first, recent = [], collections.deque(maxlen=600)  # agents' returns

    with (
        SAMPLER(factory, policy, simple_spread.parallel_env) as sampler,
        log_to(args.log_dir or f"runs/mappo-{args.seed}", console=not args.quiet) as write_row,
    ):
        for itr in range(math.ceil(args.steps / batch_size)):
            batches = sampler.obtain_samples(itr, batch_size, policy.get_param_values())
            returns = log_performance(itr, batches, DISCOUNT, prefix="Train")
            recent.extend(returns["team"])
            first = first or list(recent)
            write_row(TotalEnvSteps=sampler.total_env_steps)
            update(policy, critic, optimizer, batches["team"])
        print(
            f"An agent's mean return went from {np.mean(first):.1f} to {np.mean(recent):.1f}, in "
            f"{sampler.total_env_steps} steps"
        )
    return policy


if __name__ == "__main__":
    torch.set_num_threads(1)  # more only slow a network this small
    main()
