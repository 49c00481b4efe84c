"""Recurrent PPO on a task that needs memory, until 95% of the last 500 episodes succeed.

python examples/recurrent_ppo.py --seed 1
python examples/recurrent_ppo.py --seed 1 --no-memory    # stays at chance, 25%
"""

import argparse
import collections
import math

import gymnasium
import numpy as np
import torch
from torch import nn

from trajkit import Collector, log_performance
from trajkit.performance import log_to
from trajkit.returns import gae
from trajkit.torch import TorchPolicy, to_torch

N_ENVS, BATCH = 32, 2048
DISCOUNT, GAE_LAMBDA, HIDDEN = 0.99, 0.95, 64
EPOCHS, N_MINIBATCHES, SEQUENCE_LENGTH, LEARNING_RATE = 4, 4, 16, 3e-3
CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT, MAX_GRADIENT = 0.2, 0.5, 0.01, 0.5


class RecallEnv(gymnasium.Env):
    """Shows one of four cues, then 5 to 10 blanks, then a prompt. Naming the cue then pays 1."""

    BLANK, PROMPT = 4, 5

    def __init__(self):
        self.observation_space = gymnasium.spaces.Discrete(6)
        self.action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.blanks = self.np_random.integers(4), self.np_random.integers(5, 11)
        return self.cue, {}

    def step(self, action):
        self.blanks -= 1
        done = bool(self.blanks < -1)
        observation = self.PROMPT if self.blanks == -1 else self.BLANK
        return observation, float(done and action == self.cue), done, False, {}


class ActorCritic(nn.Module):
    """One step of the network. With no state, the GRU starts from zeros each time."""

    def __init__(self, env):
        super().__init__()
        self.embed = nn.Embedding(env.observation_space.n, HIDDEN)
        self.cell = nn.GRUCell(HIDDEN, HIDDEN)
        self.actor, self.critic = nn.Linear(HIDDEN, env.action_space.n), nn.Linear(HIDDEN, 1)
        nn.init.constant_(self.cell.bias_hh[HIDDEN : 2 * HIDDEN], 2)  # at first, forget slowly

    def forward(self, observations, state=None):
        hidden = self.cell(self.embed(observations), state)
        outputs = {"logits": self.actor(hidden), "value": self.critic(hidden).squeeze(-1)}
        return outputs if state is None else {**outputs, "state": hidden}


def update(policy, optimizer, batch):
    values, last_values = batch.agent_infos["value"], batch.last_agent_infos["value"]
    advantages, returns = gae(batch, values, last_values, DISCOUNT, GAE_LAMBDA)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    # [sequences, steps, ...]. No sequence spans two episodes, and each has its starting state.
    padded = batch.chunk(SEQUENCE_LENGTH).to_padded(advantages=advantages, returns=returns)
    data = to_torch(padded, policy.device, torch.float32)
    states = data.agent_infos.get("state")

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(data)).chunk(N_MINIBATCHES):
            outputs = policy.unroll(
                data.observations[rows], None if states is None else states[rows]
            )
            distribution = policy.distribution(outputs)
            log_probs = distribution.log_prob(data.actions[rows])
            ratios = torch.exp(log_probs - data.agent_infos["log_prob"][rows])
            gains = data.advantages[rows]
            losses = (
                -torch.min(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains)
                + VALUE_WEIGHT * (outputs["value"] - data.returns[rows]).square()
                - ENTROPY_WEIGHT * distribution.entropy()
            )
            optimizer.zero_grad()
            losses[data.valids[rows]].mean().backward()
            nn.utils.clip_grad_norm_(policy.module.parameters(), MAX_GRADIENT)
            optimizer.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200_000, help="stop after so many env steps")
    parser.add_argument("--no-memory", action="store_true", help="make the policy feed-forward")
    parser.add_argument("--log-dir", help="by default, runs/recurrent-SEED or runs/no-memory-SEED")
    parser.add_argument("--quiet", action="store_true", help="write the CSV and print no tables")
    args = parser.parse_args(argv)
    log_dir = args.log_dir or f"runs/{'no-memory' if args.no_memory else 'recurrent'}-{args.seed}"

    torch.manual_seed(args.seed)
    env = RecallEnv()
    initial_state = None if args.no_memory else torch.zeros(HIDDEN)
    policy = TorchPolicy(ActorCritic(env), env, initial_state=initial_state)
    optimizer = torch.optim.Adam(policy.module.parameters(), LEARNING_RATE)
    collector = Collector(env, policy, steps=BATCH, n_envs=N_ENVS, seed=args.seed)
    recent = collections.deque(maxlen=500)

    with collector, log_to(log_dir, console=not args.quiet) as write_row:
        for itr in range(math.ceil(args.steps / BATCH)):
            batch = collector.collect()
            recent.extend(log_performance(itr, batch, DISCOUNT, prefix="Train"))
            score, steps = np.mean(recent), collector.total_env_steps
            write_row(TotalEnvSteps=steps, RecentReturn=score)
            if len(recent) == recent.maxlen and score >= 0.95:
                break
            update(policy, optimizer, batch)
        print(f"Last {len(recent)} episodes: {score:.1%}, after {steps} steps")
    return policy


if __name__ == "__main__":
    torch.set_num_threads(1)  # more only slow a network this small
    main()
