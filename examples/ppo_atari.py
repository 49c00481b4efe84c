"""PPO on Atari from pixels: envs on every core, and one network on the GPU if there is one.

pip install ale-py opencv-python-headless
python examples/ppo_atari.py --game Pong
trajkit plot runs/ppo-Pong-1 --y Train/AverageReturn
"""

import argparse
import functools
import os

import gymnasium
import torch
from torch import nn

from trajkit import Collector, log_performance
from trajkit.performance import log_to
from trajkit.returns import gae
from trajkit.sampler import CentralSampler
from trajkit.torch import TorchPolicy, to_torch

DISCOUNT, GAE_LAMBDA = 0.99, 0.95
EPOCHS, N_MINIBATCHES, LEARNING_RATE = 4, 4, 2.5e-4
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_GRADIENT = 0.1, 0.5, 0.01, 0.5


def make_env(game):
    """Four stacked 84x84 frames, four game frames apart. Rewards are the game's own points."""
    env = gymnasium.make(f"ale_py:ALE/{game}-v5", frameskip=1)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)


class NatureCnn(nn.Module):
    """The network of Mnih et al. (2015), with a policy head and a value head."""

    def __init__(self, n_actions):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        )
        self.logits, self.value = nn.Linear(512, n_actions), nn.Linear(512, 1)
        gains = {self.logits: 0.01, self.value: 1}
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, gains.get(layer, 2**0.5))
                nn.init.zeros_(layer.bias)

    def forward(self, frames):
        features = self.body(frames / 255)
        return {"logits": self.logits(features), "value": self.value(features)[:, 0]}


def update(policy, optimizer, batch):
    data = to_torch(batch, policy.device, torch.float32)  # frames stay uint8
    values, last_values = data.agent_infos["value"], data.last_agent_infos["value"]
    # Only the learner sees clipped rewards, so the log has true scores.
    clipped = data.rewards.sign()
    advantages, returns = gae(batch, values, last_values, DISCOUNT, GAE_LAMBDA, rewards=clipped)
    for _ in range(EPOCHS):
        for rows in torch.randperm(batch.n_steps, device=policy.device).chunk(N_MINIBATCHES):
            outputs = policy.module(data.observations[rows])
            distribution = policy.distribution(outputs)
            log_probs = distribution.log_prob(data.actions[rows])
            ratios = torch.exp(log_probs - data.agent_infos["log_prob"][rows])
            gains = advantages[rows] - advantages[rows].mean()
            gains = gains / (gains.std(correction=0) + 1e-8)
            loss = (
                -torch.min(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
                + VALUE_WEIGHT * nn.functional.mse_loss(outputs["value"], returns[rows])
                - ENTROPY_WEIGHT * distribution.entropy().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(policy.module.parameters(), MAX_GRADIENT)
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--workers", type=int, default=max(1, min(os.cpu_count() - 1, 8)))
    parser.add_argument("--envs", type=int, default=4, help="in each worker")
    parser.add_argument("--ticks", type=int, default=128, help="between updates")
    parser.add_argument("--max-episode-length", type=int)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--log-dir", help="by default, runs/ppo-GAME-SEED")
    parser.add_argument("--quiet", action="store_true", help="write the CSV and print no tables")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    env = functools.partial(make_env, args.game)
    with env() as first:
        actions = first.action_space
    policy = TorchPolicy(NatureCnn(actions.n), actions, device=args.device)
    optimizer = torch.optim.Adam(policy.module.parameters(), LEARNING_RATE, eps=1e-5)
    n_envs = args.workers * args.envs
    collector = Collector(
        env,
        policy,
        steps=n_envs * args.ticks,
        n_envs=n_envs,
        n_workers=args.workers,
        seed=args.seed,
        max_episode_length=args.max_episode_length,
        sampler_class=CentralSampler,  # the default for a GPU: only envs run in the workers
    )
    directory = args.log_dir or f"runs/ppo-{args.game}-{args.seed}"

    with collector, log_to(directory, console=not args.quiet) as write_row:
        for itr, done in enumerate(range(0, args.steps, n_envs * args.ticks)):
            batch = collector.collect()
            log_performance(itr, batch, DISCOUNT, prefix="Train")
            write_row(TotalEnvSteps=collector.total_env_steps)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / args.steps)
            update(policy, optimizer, batch)
    return policy


if __name__ == "__main__":
    main()
