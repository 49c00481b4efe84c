"""PPO on CartPole-v1, until the last 100 episodes average 475.

python examples/ppo.py --seed 1    # after a kill, --resume gives the same run
trajkit plot runs/ppo-1
"""

import argparse
import collections
import math

import gymnasium
import numpy as np
import torch
from torch import nn

from trajkit import Collector, load_checkpoint, log_performance, save_checkpoint
from trajkit.performance import log_to
from trajkit.returns import gae
from trajkit.torch import TorchPolicy, to_torch

N_WORKERS, N_ENVS, FRAGMENT_LENGTH = 1, 16, 128  # the envs are those of all workers together
BATCH, DISCOUNT, GAE_LAMBDA = N_ENVS * FRAGMENT_LENGTH, 0.99, 0.95
EPOCHS, MINIBATCH, LEARNING_RATE, SAVE_EVERY = 10, 256, 1e-3, 10
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_GRADIENT = 0.2, 0.5, 0.001, 0.5


def mlp(n_inputs, n_outputs, last_gain):
    layers = [nn.Linear(n_inputs, 64), nn.Linear(64, 64), nn.Linear(64, n_outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain]):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def update(policy, critic, optimizer, batch):
    data = to_torch(batch, policy.device, torch.float32)
    with torch.no_grad():  # a value for each step, and one for wherever each trajectory stopped
        values, last_values = critic(data.observations), critic(data.last_observations)
    advantages, returns = gae(batch, values[:, 0], last_values[:, 0], DISCOUNT, GAE_LAMBDA)
    columns = data.observations, data.actions, data.agent_infos["log_prob"], advantages, returns
    parameters = optimizer.param_groups[0]["params"]

    for _ in range(EPOCHS):
        order = torch.randperm(batch.n_steps)
        minibatches = zip(*[column[order].split(MINIBATCH) for column in columns])
        for observations, actions, old_log_probs, gains, targets in minibatches:
            distribution = policy.distribution(policy.module(observations))
            ratios = torch.exp(distribution.log_prob(actions) - old_log_probs)
            gains = (gains - gains.mean()) / (gains.std(correction=0) + 1e-8)
            loss = (
                -torch.min(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
                + VALUE_WEIGHT * nn.functional.mse_loss(critic(observations)[:, 0], targets)
                - ENTROPY_WEIGHT * distribution.entropy().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT, foreach=True)
            optimizer.step()


def start(env, seed):
    """All that a run changes as it goes, and so all that a checkpoint holds."""
    torch.manual_seed(seed)
    (n_inputs,) = env.observation_space.shape
    actor, critic = mlp(n_inputs, env.action_space.n, 0.01), mlp(n_inputs, 1, 1)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, eps=1e-5, fused=True)
    policy = TorchPolicy(actor, env)  # its outputs are the logits
    collector = Collector(env, policy, steps=BATCH, n_envs=N_ENVS, n_workers=N_WORKERS, seed=seed)
    return policy, critic, optimizer, collector, collections.deque(maxlen=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--env", default="CartPole-v1", help="with vectors in and Discrete out")
    parser.add_argument("--steps", type=int, default=500_000, help="stop after so many env steps")
    parser.add_argument("--target", type=float, default=475, help="or at this mean return")
    parser.add_argument("--log-dir", help="by default, runs/ppo-SEED")
    parser.add_argument("--quiet", action="store_true", help="write the CSV and print no tables")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    args = parser.parse_args(argv)
    folder = args.log_dir or f"runs/ppo-{args.seed}"
    saved = load_checkpoint(f"{folder}/checkpoint") if args.resume else {}
    run = saved.get("run") or start(gymnasium.make(args.env), args.seed)
    policy, critic, optimizer, collector, recent = run

    with collector, log_to(folder, console=not args.quiet, resume=saved.get("log")) as write_row:
        for itr in range(collector.total_env_steps // BATCH, math.ceil(args.steps / BATCH)):
            if itr % SAVE_EVERY == 0:
                save_checkpoint(f"{folder}/checkpoint", exact=False, run=run, log=write_row)
            batch = collector.collect()
            recent.extend(log_performance(itr, batch, DISCOUNT, prefix="Train"))
            score = np.mean(recent or np.nan)
            write_row(TotalEnvSteps=collector.total_env_steps, RecentReturn=score)
            if len(recent) == recent.maxlen and score >= args.target:
                break
            update(policy, critic, optimizer, batch)
    print(f"Last {len(recent)} episodes: {score:.1f}, after {(itr + 1) * BATCH} steps")
    return policy


if __name__ == "__main__":
    torch.set_num_threads(1)  # more only slow a network this small
    main()
