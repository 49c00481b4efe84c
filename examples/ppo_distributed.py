"""Data-parallel PPO on CartPole-v1, until the last 100 episodes of all ranks average 475.

torchrun --nproc-per-node 2 examples/ppo_distributed.py    # after a kill, add --resume
trajkit plot runs/ppo-distributed-1

Every rank runs this whole script: it samples its own envs, and DistributedDataParallel averages the
gradients. For GPUs, call torch.cuda.set_device, move the module there, and use the backend "nccl".
"""

import argparse
import collections
import math

import gymnasium
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # if Adam imports it later, gloo stays alive and may abort at exit
from torch import nn

from trajkit import Collector, load_checkpoint, log_performance, save_checkpoint
from trajkit.performance import log_to
from trajkit.policies import NormalizeObservations
from trajkit.returns import RewardScaler, gae
from trajkit.torch import TorchPolicy, gather_episodes, to_torch, update_across_ranks

N_ENVS, FRAGMENT_LENGTH, MINIBATCH = 8, 128, 256  # on each rank
BATCH, DISCOUNT, GAE_LAMBDA = N_ENVS * FRAGMENT_LENGTH, 0.99, 0.95
EPOCHS, LEARNING_RATE = 10, 1e-3
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_GRADIENT = 0.2, 0.5, 0.001, 0.5


def mlp(n_inputs, n_outputs, last_gain):
    layers = [nn.Linear(n_inputs, 64), nn.Linear(64, 64), nn.Linear(64, n_outputs)]
    for layer, gain in zip(layers, [2**0.5, 2**0.5, last_gain]):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class ActorCritic(nn.Module):
    def __init__(self, n_inputs, n_actions):
        super().__init__()
        self.actor, self.critic = mlp(n_inputs, n_actions, 0.01), mlp(n_inputs, 1, 1)

    def forward(self, observations):
        return {"logits": self.actor(observations), "value": self.critic(observations)[:, 0]}


def update(normalizer, scaler, optimizer, batch):
    """Every rank takes as many gradient steps, since all their batches have BATCH steps."""
    policy = normalizer.policy
    data = to_torch(batch, policy.device, torch.float32)
    update_across_ranks(scaler, batch)
    values, last_values = data.agent_infos["value"], data.last_agent_infos["value"]
    rewards = scaler.scale(data.rewards)
    advantages, returns = gae(batch, values, last_values, DISCOUNT, GAE_LAMBDA, rewards=rewards)
    inputs = normalizer.normalize(data.observations)
    columns = inputs, data.actions, data.agent_infos["log_prob"], advantages, returns

    for _ in range(EPOCHS):
        order = torch.randperm(batch.n_steps)
        minibatches = zip(*[column[order].split(MINIBATCH) for column in columns])
        for observations, actions, old_log_probs, gains, targets in minibatches:
            outputs = policy.module(observations)
            distribution = policy.distribution(outputs)
            ratios = torch.exp(distribution.log_prob(actions) - old_log_probs)
            gains = (gains - gains.mean()) / (gains.std(correction=0) + 1e-8)
            loss = (
                -torch.min(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
                + VALUE_WEIGHT * nn.functional.mse_loss(outputs["value"], targets)
                - ENTROPY_WEIGHT * distribution.entropy().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(policy.module.parameters(), MAX_GRADIENT, foreach=True)
            optimizer.step()
    update_across_ranks(normalizer, batch)  # last, so that the loss saw what the policy had seen


def start(env, seed):
    """All that a rank changes as it goes, and so all that its checkpoint holds."""
    torch.manual_seed(seed)
    module = ActorCritic(*env.observation_space.shape, env.action_space.n)
    module = nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE, eps=1e-5, fused=True)
    normalizer = NormalizeObservations(TorchPolicy(module, env), env)
    collector = Collector(env, normalizer, steps=BATCH, n_envs=N_ENVS, seed=seed)  # adds the rank
    return normalizer, RewardScaler(DISCOUNT), optimizer, collector, collections.deque(maxlen=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--env", default="CartPole-v1", help="with vectors in and Discrete out")
    parser.add_argument("--steps", type=int, default=500_000, help="stop after so many, in all")
    parser.add_argument("--target", type=float, default=475, help="or at this mean return")
    parser.add_argument("--out", help="by default, runs/ppo-distributed-SEED")
    parser.add_argument("--save-every", type=int, default=10, help="iterations")
    parser.add_argument("--quiet", action="store_true", help="write the CSV and print no tables")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    args = parser.parse_args()
    folder = args.out or f"runs/ppo-distributed-{args.seed}"
    saved = load_checkpoint(f"{folder}/checkpoint") if args.resume else {}
    run = saved.get("run") or start(gymnasium.make(args.env), args.seed)
    normalizer, scaler, optimizer, collector, recent = run
    per_itr = BATCH * dist.get_world_size()

    with collector, log_to(folder, console=not args.quiet, resume=saved.get("log")) as write_row:
        for itr in range(collector.total_env_steps // BATCH, math.ceil(args.steps / per_itr)):
            if itr % args.save_every == 0:
                save_checkpoint(f"{folder}/checkpoint", exact=False, run=run, log=write_row)
            batch = collector.collect()
            episodes = gather_episodes(batch, DISCOUNT)  # alike on all ranks, so all stop at once
            recent.extend(log_performance(itr, episodes, DISCOUNT, prefix="Train"))
            score = np.mean(recent or np.nan)
            write_row(TotalEnvSteps=(itr + 1) * per_itr, RecentReturn=score)
            if len(recent) == recent.maxlen and score >= args.target:
                break
            update(normalizer, scaler, optimizer, batch)
    if dist.get_rank() == 0:
        print(f"Last {len(recent)} episodes: {score:.1f}, after {(itr + 1) * per_itr} steps")


if __name__ == "__main__":
    torch.set_num_threads(1)  # more only slow a network this small
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
