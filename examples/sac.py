"""SAC with a learned temperature and one update for each step, on Pendulum-v1.

python examples/sac.py --seed 1    # the goal is a mean return of -200
"""

import argparse
import copy
import math
import statistics

import gymnasium
import torch
from torch import nn

import trajkit
from trajkit.performance import EpisodeTracker
from trajkit.replay import ReplayBuffer
from trajkit.torch import TorchPolicy, to_torch

ENV, GOAL, MAX_TORQUE = "Pendulum-v1", -200, 2.0
WARM_UP, REPORT_EVERY = 500, 1000  # in env steps
DISCOUNT, TARGET_RATE, TARGET_ENTROPY = 0.98, 0.02, -1.0


def network(n_inputs: int, n_outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, n_outputs)
    )


class Actor(nn.Module):
    """A Gaussian, squashed by tanh. `evaluate` takes its `mode`."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = network(3, 2)

    def forward(self, observations: torch.Tensor) -> dict[str, torch.Tensor]:
        mean, log_std = self.layers(observations).chunk(2, 1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        squashed = (mean + log_std.exp() * noise).tanh()
        log_density = -(noise.square() + math.log(2 * math.pi)) / 2 - log_std
        log_prob = (log_density - (1 + 1e-6 - squashed.square()).log()).sum(1)
        return {
            "action": MAX_TORQUE * squashed,
            "mode": MAX_TORQUE * mean.tanh(),
            "log_prob": log_prob,
        }


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.twins = nn.ModuleList([network(3 + 1, 1), network(3 + 1, 1)])

    def forward(self, observations: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """`[2, B]`: each twin's values."""
        inputs = torch.cat([observations, actions], 1)
        return torch.stack([twin(inputs).squeeze(1) for twin in self.twins])


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def main(argv: list[str] | None = None) -> float:
    """Train, and return the mean return of a last evaluation."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=6000, help="the env steps to take")
    parser.add_argument("--episodes", type=int, default=100, help="in the last evaluation")
    options = parser.parse_args(argv)
    torch.manual_seed(options.seed)

    env = gymnasium.make(ENV)
    spec = trajkit.EnvSpec(env.observation_space, env.action_space)
    actor, critics, log_temperature = Actor(), Critics(), nn.Parameter(torch.tensor(-1.0))
    target_critics = copy.deepcopy(critics)
    actor_optimizer = torch.optim.Adam([*actor.parameters(), log_temperature], lr=2e-3, fused=True)
    critic_optimizer = torch.optim.Adam(critics.parameters(), lr=2e-3, fused=True)
    policy, tracker = TorchPolicy(actor, spec), EpisodeTracker(DISCOUNT)
    buffer = ReplayBuffer(spec, 100_000, discount=DISCOUNT, seed=options.seed)

    def learn() -> None:
        sample = to_torch(buffer.sample(128), dtype=torch.float32)
        temperature = log_temperature.detach().exp()
        with torch.no_grad():
            following = actor(sample.next_observations)
            next_values = target_critics(sample.next_observations, following["action"]).amin(0)
            next_values -= temperature * following["log_prob"]
            returns = sample.rewards + sample.discounts * next_values
        errors = critics(sample.observations, sample.actions) - returns
        descend(critic_optimizer, errors.square().mean())

        chosen = actor(sample.observations)
        values = critics(sample.observations, chosen["action"]).amin(0)
        entropy = -chosen["log_prob"].mean()
        temperature_loss = log_temperature * (entropy.detach() - TARGET_ENTROPY)
        descend(actor_optimizer, temperature_loss - values.mean() - temperature * entropy)
        with torch.no_grad():
            for target, source in zip(target_critics.parameters(), critics.parameters()):
                target.lerp_(source, TARGET_RATE)

    returns: list[float] = []
    with trajkit.Collector(ENV, policy, steps=1, n_envs=1, seed=options.seed) as collector:
        for step in range(1, options.steps + 1):
            batch = collector.collect()
            buffer.add(batch)
            returns.extend(tracker.update(batch).returns)
            if step >= WARM_UP:
                learn()
            if step % REPORT_EVERY == 0:
                print(f"{step:7d} steps: mean return {statistics.fmean(returns[-5:]):.0f}")

    episodes = trajkit.evaluate(policy, ENV, options.episodes, seed=options.seed + 1, n_envs=50)
    score = episodes.returns.mean()
    print(f"Mean return of {options.episodes} new episodes: {score:.1f} (the goal is {GOAL})")
    return score


if __name__ == "__main__":
    torch.set_num_threads(1)  # quicker, for networks so small
    main()
