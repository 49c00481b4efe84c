"""TD3 with hindsight, from sparse rewards, in Gymnasium-Robotics' U-shaped maze.

pip install gymnasium-robotics
python examples/td3_hindsight.py    # the goal is a success rate of 0.8
python examples/td3_hindsight.py --relabel 0    # the same without hindsight
"""

import argparse
import copy

import gymnasium
import gymnasium_robotics
import torch
from torch import nn

import trajkit
from trajkit.policies import OrnsteinUhlenbeckNoise
from trajkit.replay import Hindsight, ReplayBuffer
from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory
from trajkit.torch import TorchPolicy, to_torch

ENV, GOAL = "PointMaze_UMaze-v3", 0.8
LANES, STEPS_A_ROUND, UPDATES_A_ROUND = 16, 160, 20
WARM_UP, EVALUATE_EVERY = 8000, 16_000  # in env steps
TARGET_NOISE, TARGET_RATE = 0.2, 0.05


def make_env() -> gymnasium.Env:
    """The reward is 1 at the goal, which ends the episode, and 0 elsewhere."""
    gymnasium.register_envs(gymnasium_robotics)
    return gymnasium.make(ENV, continuing_task=False)


def features(observations: dict[str, torch.Tensor]) -> torch.Tensor:
    """`[B, 6]`: the ball's position and velocity, and the goal."""
    position, velocity = observations["observation"].split(2, 1)
    return torch.cat([position, velocity / 3, observations["desired_goal"]], 1)


def network(n_inputs: int, n_outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(n_inputs, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, n_outputs)
    )


class Actor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = network(6, 2)

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.layers(features(observations)).tanh()


class Critics(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.twins = nn.ModuleList([network(6 + 2, 1), network(6 + 2, 1)])

    def forward(self, observations: dict[str, torch.Tensor], actions: torch.Tensor) -> torch.Tensor:
        """`[2, B]`: each twin's values."""
        inputs = torch.cat([features(observations), actions], 1)
        return torch.stack([twin(inputs).squeeze(1) for twin in self.twins])


def main(argv: list[str] | None = None) -> float:
    """Train, and return the success rate of a last evaluation."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=64_000, help="the env steps to take")
    parser.add_argument("--episodes", type=int, default=100, help="in the last evaluation")
    parser.add_argument("--relabel", type=float, default=0.8, help="the share of new goals")
    options = parser.parse_args(argv)
    torch.manual_seed(options.seed)

    env = make_env()
    spec = trajkit.EnvSpec(env.observation_space, env.action_space)
    actor, critics = online = nn.ModuleList([Actor(), Critics()])
    target_actor, target_critics = targets = copy.deepcopy(online)
    actor_optimizer = torch.optim.Adam(actor.parameters(), lr=1e-3)
    critic_optimizer = torch.optim.Adam(critics.parameters(), lr=2e-3)
    policy = TorchPolicy(actor, spec)
    explorer = OrnsteinUhlenbeckNoise(policy, spec, sigma=0.4)
    hindsight = Hindsight(
        env.unwrapped.compute_reward,
        probability=options.relabel,
        compute_terminated=env.unwrapped.compute_terminated,
    )
    buffer = ReplayBuffer(
        spec, 200_000, n_step=3, discount=0.98, hindsight=hindsight, seed=options.seed
    )

    def learn(update_actor: bool) -> None:
        sample = to_torch(buffer.sample(128), dtype=torch.float32)
        observations, next_observations = sample.observations, sample.next_observations
        with torch.no_grad():
            noise = (TARGET_NOISE * torch.randn_like(sample.actions)).clamp(-0.5, 0.5)
            next_actions = (target_actor(next_observations) + noise).clamp(-1, 1)
            next_values = target_critics(next_observations, next_actions).amin(0).clamp(0, 1)
            returns = sample.rewards + sample.discounts * next_values
        critic_optimizer.zero_grad()
        (critics(observations, sample.actions) - returns).square().mean().backward()
        critic_optimizer.step()
        if update_actor:
            actor_optimizer.zero_grad()
            actions = actor(observations)
            (0.005 * actions.square().mean() - critics(observations, actions)[0].mean()).backward()
            actor_optimizer.step()
            with torch.no_grad():
                for target, source in zip(targets.parameters(), online.parameters()):
                    target.lerp_(source, TARGET_RATE)

    def success_rate(n_episodes: int, seed: int) -> float:
        episodes = trajkit.evaluate(policy, make_env, n_episodes, seed=seed)
        return episodes.terminals.sum() / n_episodes  # only reaching the goal terminates one

    factory = WorkerFactory(
        seed=options.seed,
        n_workers=1,
        worker_class=FragmentWorker,
        worker_args={"n_envs": LANES, "timesteps_per_call": STEPS_A_ROUND // LANES},
    )
    with LocalSampler.from_worker_factory(factory, explorer, make_env) as sampler:
        for itr in range(options.steps // STEPS_A_ROUND):
            buffer.add(sampler.obtain_samples(itr, STEPS_A_ROUND, explorer.get_param_values()))
            steps = buffer.total_steps
            if steps < WARM_UP:
                continue
            for update in range(UPDATES_A_ROUND):
                learn(update_actor=update % 2 == 1)
            if steps % EVALUATE_EVERY == 0:
                print(f"{steps:7d} steps: success rate {success_rate(20, seed=steps):.2f}")

    score = success_rate(options.episodes, seed=options.seed + 1)
    print(f"Success rate of {options.episodes} new episodes: {score:.2f} (the goal is {GOAL})")
    return score


if __name__ == "__main__":
    torch.set_num_threads(1)  # quicker, for networks so small
    main()
