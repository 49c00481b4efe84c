"""Double DQN with prioritized, n-step replay, which solves CartPole-v1 (a mean return of 475).

python examples/dqn.py --seed 1    # after a kill, --resume gives the same run
"""

import argparse
import copy

import torch
from torch import nn

import trajkit
from trajkit.policies import EpsilonGreedy, LinearSchedule
from trajkit.replay import PrioritizedReplayBuffer
from trajkit.torch import TorchPolicy, to_torch

ENV, GOAL = "CartPole-v1", 475
LANES, STEPS_A_ROUND, UPDATES_A_ROUND = 8, 64, 16
WARM_UP, EVALUATE_EVERY, COPY_TARGET_EVERY = 1024, 2048, 256  # in env steps


def start(seed: int, n_steps: int) -> tuple:
    """All that a run changes as it goes, and so all that a checkpoint holds."""
    torch.manual_seed(seed)
    spec = trajkit.envs.spec_of(ENV)
    q_network = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    optimizer = torch.optim.Adam(q_network.parameters(), lr=1e-3)
    greedy = TorchPolicy(q_network, spec, deterministic=True)
    explorer = EpsilonGreedy(greedy, spec, LinearSchedule(1.0, 0.05, 10_000))
    collector = trajkit.Collector(ENV, explorer, steps=STEPS_A_ROUND, n_envs=LANES, seed=seed)
    beta = LinearSchedule(0.4, 1.0, n_steps)
    buffer = PrioritizedReplayBuffer(spec, 100_000, n_step=5, beta=beta, seed=seed)
    return q_network, copy.deepcopy(q_network), optimizer, greedy, collector, buffer


def main(argv: list[str] | None = None) -> float:
    """Train until the goal is reached, and return the mean return of a last evaluation."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=150_000, help="the most env steps to take")
    parser.add_argument("--episodes", type=int, default=100, help="in the last evaluation")
    parser.add_argument("--resume", action="store_true", help="from runs/dqn-SEED/checkpoint")
    options = parser.parse_args(argv)
    path = f"runs/dqn-{options.seed}/checkpoint"
    saved = trajkit.load_checkpoint(path) if options.resume else {}
    run = saved.get("run") or start(options.seed, options.steps)
    q_network, target_network, optimizer, greedy, collector, buffer = run

    def learn() -> None:
        sample = to_torch(buffer.sample(128), dtype=torch.float32)
        with torch.no_grad():
            best = q_network(sample.next_observations).argmax(1, keepdim=True)
            next_values = target_network(sample.next_observations).gather(1, best).squeeze(1)
            # `discounts` already allows for terminals, timeouts and short windows.
            targets = sample.rewards + sample.discounts * next_values
        values = q_network(sample.observations).gather(1, sample.actions[:, None]).squeeze(1)
        losses = nn.functional.smooth_l1_loss(values, targets, reduction="none")
        optimizer.zero_grad()
        (sample.weights * losses).mean().backward()
        optimizer.step()
        buffer.update_priorities(sample.indices, (values - targets).abs() + 1e-3)

    def mean_return(n_episodes: int, seed: int) -> float:
        episodes = trajkit.evaluate(greedy, ENV, n_episodes, seed=seed, n_envs=20)
        return episodes.returns.mean()

    with collector:
        while buffer.total_steps + STEPS_A_ROUND <= options.steps:
            buffer.add(collector.collect())
            steps = buffer.total_steps
            if steps < WARM_UP:
                continue
            for _ in range(UPDATES_A_ROUND):
                learn()
            if steps % COPY_TARGET_EVERY == 0:
                target_network.load_state_dict(q_network.state_dict())
            if steps % EVALUATE_EVERY == 0:
                score = mean_return(20, seed=steps)
                print(f"{steps:7d} steps: mean return {score:.0f}")
                # 20 episodes can be lucky, so confirm it on more, with a margin.
                if score >= 495 and mean_return(100, seed=steps + 1) >= 490:
                    break
                trajkit.save_checkpoint(path, run=run)

    score = mean_return(options.episodes, seed=options.seed + 1)
    print(f"Mean return of {options.episodes} new episodes: {score:.1f} (the goal is {GOAL})")
    return score


if __name__ == "__main__":
    torch.set_num_threads(1)  # quicker, for networks so small
    main()
