"""PPO on 1,024 lanes of gymnax's CartPole-v1, with data that stays on the device.

pip install gymnax
python examples/ppo_device.py --seed 1
trajkit plot runs/ppo-device-1

For a GPU, install the CUDA builds of torch and JAX, and add --device cuda.
"""

import argparse
import math
import os

import numpy as np
import torch
from torch import nn

from trajkit import log_performance
from trajkit.envs import from_gymnax
from trajkit.performance import log_to
from trajkit.returns import gae
from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory
from trajkit.torch import TorchPolicy, to_torch

FRAGMENT_LENGTH = 32
DISCOUNT, GAE_LAMBDA = 0.99, 0.95
EPOCHS, N_MINIBATCHES, LEARNING_RATE = 3, 16, 3e-3
CLIP, VALUE_WEIGHT, MAX_GRADIENT = 0.2, 0.5, 0.5


class ActorCritic(nn.Module):
    def __init__(self, n_inputs, n_actions):
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(n_inputs, 64),
                nn.Tanh(),
                nn.Linear(64, 64),
                nn.Tanh(),
                nn.Linear(64, size),
            )
            for size in (n_actions, 1)
        )

    def forward(self, observations):
        inputs = observations.flatten(1)
        # Values are at most 1 / (1 - DISCOUNT) rewards, so the critic's outputs stay near 1.
        return {"logits": self.actor(inputs), "value": self.critic(inputs)[:, 0] / (1 - DISCOUNT)}


def update(policy, optimizer, batch):
    data = to_torch(batch, policy.device)  # copies within the device
    # Each trajectory's last value is that of its true final observation, so timeouts bootstrap.
    values, last_values = data.agent_infos["value"], data.last_agent_infos["value"]
    advantages, returns = gae(batch, values, last_values, DISCOUNT, GAE_LAMBDA)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    for _ in range(EPOCHS):
        for rows in torch.randperm(batch.n_steps, device=policy.device).chunk(N_MINIBATCHES):
            outputs, gains = policy.module(data.observations[rows]), advantages[rows]
            log_probs = policy.distribution(outputs).log_prob(data.actions[rows])
            ratios = torch.exp(log_probs - data.agent_infos["log_prob"][rows])
            errors = (outputs["value"] - returns[rows]) * (1 - DISCOUNT)
            loss = (
                -torch.min(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains).mean()
                + VALUE_WEIGHT * errors.square().mean()
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(policy.module.parameters(), MAX_GRADIENT)
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--env", default="CartPole-v1", help="of gymnax, with Discrete actions")
    parser.add_argument("--lanes", type=int, default=1024)
    parser.add_argument("--device", default="cpu", help="the policy's; the env is on JAX's default")
    parser.add_argument("--steps", type=int, default=3_000_000, help="stop after so many env steps")
    parser.add_argument("--target", type=float, default=475, help="or at this mean return")
    parser.add_argument("--log-dir", help="by default, runs/ppo-device-SEED")
    parser.add_argument("--quiet", action="store_true", help="write the CSV and print no tables")
    args = parser.parse_args(argv)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave torch room on the GPU
    import gymnax

    torch.manual_seed(args.seed)
    env = from_gymnax(*gymnax.make(args.env), n_envs=args.lanes)
    n_inputs = int(np.prod(env.single_observation_space.shape))
    module = ActorCritic(n_inputs, env.single_action_space.n).to(args.device)
    policy = TorchPolicy(module, env)
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE)
    factory = WorkerFactory(
        seed=args.seed,
        n_workers=1,
        worker_class=FragmentWorker,
        worker_args={"timesteps_per_call": FRAGMENT_LENGTH},
    )
    batch_size = args.lanes * FRAGMENT_LENGTH
    returns, score = [], np.nan

    with (
        LocalSampler(factory, policy, env, on_device=True) as sampler,
        log_to(args.log_dir or f"runs/ppo-device-{args.seed}", console=not args.quiet) as write_row,
    ):
        for itr in range(math.ceil(args.steps / batch_size)):
            batch = sampler.obtain_samples(itr, batch_size, module.state_dict())
            returns += log_performance(itr, batch, DISCOUNT, prefix="Train")
            returns = returns[-args.lanes :]
            score = np.mean(returns) if returns else np.nan
            write_row(TotalEnvSteps=sampler.total_env_steps, RecentReturn=score)
            if score >= args.target:
                break
            update(policy, optimizer, batch)
        print(f"Last {len(returns)} episodes: {score:.1f}, after {sampler.total_env_steps} steps")
    return policy


if __name__ == "__main__":
    main()
