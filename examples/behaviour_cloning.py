"""Save an expert's CartPole episodes, then clone its behaviour from the file alone.

python examples/behaviour_cloning.py --seed 1
trajkit inspect runs/expert-1.traj
"""

import argparse
import os

import numpy as np
import torch
from torch import nn

from trajkit import evaluate, save
from trajkit.io import Dataset
from trajkit.torch import TorchPolicy, to_torch

ENV = "CartPole-v1"
MINIBATCH, LEARNING_RATE = 256, 1e-2


def expert(observations):
    """Push the cart toward where the pole is falling. A function of a batch is a policy."""
    return (observations @ [0.1, 0.5, 10.0, 2.0] > 0).astype(np.int64)


def clone(dataset, epochs, rng):
    """Make the recorded actions likely. The file is streamed, so it may be larger than memory."""
    spec = dataset.env_spec
    (n_inputs,), n_actions = spec.observation_space.shape, spec.action_space.n
    # An expert keeps the observations tiny, so they are standardised first.
    layers = nn.BatchNorm1d(n_inputs), nn.Linear(n_inputs, 64), nn.Tanh(), nn.Linear(64, n_actions)
    network = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    for epoch in range(epochs):
        agreed = 0
        for _, steps in dataset.minibatches(MINIBATCH, rng):
            if len(steps) < 2:  # the last minibatch may be too small to standardise
                continue
            data = to_torch(steps, dtype=torch.float32)
            logits = network(data.observations)
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, data.actions).backward()
            optimizer.step()
            agreed += (logits.argmax(1) == data.actions).sum().item()
        print(f"Epoch {epoch + 1}: agrees with the expert on {agreed / dataset.n_steps:.1%}")
    return TorchPolicy(network, spec)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--data", help="recorded if absent; by default, runs/expert-SEED.traj")
    parser.add_argument("--episodes", type=int, default=20, help="to record, and to evaluate on")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args(argv)

    path = args.data or f"runs/expert-{args.seed}.traj"
    if not os.path.exists(path):
        save(evaluate(expert, ENV, args.episodes, seed=args.seed, n_envs=20), path)
    dataset = Dataset(path)
    print(dataset)

    torch.manual_seed(args.seed)
    policy = clone(dataset, args.epochs, np.random.default_rng(args.seed))
    # From starts that it never saw.
    episodes = evaluate(policy, ENV, args.episodes, seed=args.seed + 1, n_envs=20)
    score = episodes.returns.mean()
    print(f"The clone's mean return over {len(episodes)} episodes: {score:.1f}")
    return score


if __name__ == "__main__":
    torch.set_num_threads(1)  # more only slow a network this small
    main()
