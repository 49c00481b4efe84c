"""TD3 with Ornstein-Uhlenbeck noise and normalised observations, on Pendulum-v1.

python examples/td3.py --seed 1    # the goal is a mean return of -200
"""

import argparse
import copy

import gymnasium
import torch
from torch import nn

import trajkit
from trajkit.policies import NormalizeObservations, OrnsteinUhlenbeckNoise
from trajkit.replay import ReplayBuffer
from trajkit.torch import TorchPolicy, to_torch

ENV, GOAL, MAX_TORQUE = "Pendulum-v1", -200, 2.0
LANES, STEPS_A_ROUND, UPDATES_A_ROUND = 8, 40, 20
WARM_UP, EVALUATE_EVERY = 1000, 2000  # in env steps
TARGET_NOISE, TARGET_RATE = 0.2, 0.02


def network(n_inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(n_inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = network(3)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return MAX_TORQUE * self.layers(observations).tanh()


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.twins = nn.ModuleList([network(3 + 1), network(3 + 1)])

    def forward(self, observations: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """`[2, B]`: each twin's values."""
        inputs = torch.cat([observations, actions], 1)
        return torch.stack([twin(inputs).squeeze(1) for twin in self.twins])


def main(argv: list[str] | None = None) -> float:
    """Train, and return the mean return of a last evaluation."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=10_000, help="the env steps to take")
    parser.add_argument("--episodes", type=int, default=100, help="in the last evaluation")
    options = parser.parse_args(argv)
    torch.manual_seed(options.seed)

    env = gymnasium.make(ENV)
    spec = trajkit.EnvSpec(env.observation_space, env.action_space)
    actor, critics = online = nn.ModuleList([Actor(), Critics()])
    target_actor, target_critics = targets = copy.deepcopy(online)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=2e-3)
    critic_optimizer = torch.optim.Adam(critics.parameters(), lr=2e-3)
    policy = NormalizeObservations(TorchPolicy(actor, spec), spec)
    explorer = OrnsteinUhlenbeckNoise(policy, spec, sigma=0.3)
    buffer = ReplayBuffer(spec, 100_000, n_step=3, discount=0.98, seed=options.seed)

    def learn(update_actor: bool) -> None:
        drawn = buffer.sample(128)
        sample = to_torch(drawn, dtype=torch.float32)
        # The buffer holds raw observations, so old ones get the current statistics.
        observations = to_torch(policy.normalize(drawn.observations))
        next_observations = to_torch(policy.normalize(drawn.next_observations))
        with torch.no_grad():
            noise = (TARGET_NOISE * torch.randn_like(sample.actions)).clamp(-0.5, 0.5)
            next_actions = (target_actor(next_observations) + noise).clamp(-MAX_TORQUE, MAX_TORQUE)
            next_values = target_critics(next_observations, next_actions).amin(0)
            returns = sample.rewards + sample.discounts * next_values
        critic_optimizer.zero_grad()
        (critics(observations, sample.actions) - returns).square().mean().backward()
        critic_optimizer.step()
        if update_actor:
            actor_optimizer.zero_grad()
            (-critics(observations, actor(observations))[0].mean()).backward()
            actor_optimizer.step()
            with torch.no_grad():
                for target, source in zip(targets.parameters(), online.parameters()):
                    target.lerp_(source, TARGET_RATE)

    def mean_return(n_episodes: int, seed: int) -> float:
        episodes = trajkit.evaluate(policy, ENV, n_episodes, seed=seed, n_envs=50)
        return episodes.returns.mean()

    collector = trajkit.Collector(
        ENV, explorer, steps=STEPS_A_ROUND, n_envs=LANES, seed=options.seed
    )
    with collector:
        for _ in range(options.steps // STEPS_A_ROUND):
            batch = collector.collect()
            buffer.add(batch)
            policy.update(batch)
            steps = buffer.total_steps
            if steps < WARM_UP:
                continue
            for update in range(UPDATES_A_ROUND):
                learn(update_actor=update % 2 == 1)
            if steps % EVALUATE_EVERY == 0:
                print(f"{steps:7d} steps: mean return {mean_return(10, seed=steps):.0f}")

    score = mean_return(options.episodes, seed=options.seed + 1)
    print(f"Mean return of {options.episodes} new episodes: {score:.1f} (the goal is {GOAL})")
    return score


if __name__ == "__main__":
    torch.set_num_threads(1)  # quicker, for networks so small
    main()
