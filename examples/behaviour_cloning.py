"""Save an expert's CartPole episodes, then learn chunks of its actions from the file alone.

python examples/behaviour_cloning.py --seed 1
trajkit inspect runs/expert-1.traj
"""

import argparse
import copy
import os

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from trajkit import evaluate, save
from trajkit.io import Dataset
from trajkit.torch import TorchPolicy

ENV = "CartPole-v1"
MINIBATCH, LEARNING_RATE = 256, 1e-2
CHUNK = 4  # the actions that are predicted from one observation


def expert(observations):
    """Push the cart toward where the pole is falling. A function of a batch is a policy."""
    return (observations @ [0.1, 0.5, 10.0, 2.0] > 0).astype(np.int64)


class Chunker(nn.Module):
    """Predicts the next CHUNK actions. As a policy it takes the first, and then looks again."""

    def __init__(self, n_inputs, n_actions):
        super().__init__()
        self.chunks = nn.Sequential(
            nn.BatchNorm1d(n_inputs),  # an expert keeps the observations tiny
            nn.Linear(n_inputs, 64),
            nn.Tanh(),
            nn.Linear(64, n_actions * CHUNK),
            nn.Unflatten(1, (n_actions, CHUNK)),
        )

    def forward(self, observations):
        return self.chunks(observations)[:, :, 0]

    def losses(self, windows):
        """One for each action of each chunk, less those that are past their episode's end."""
        logits = self.chunks(windows["observations"][:, -1].float())
        losses = nn.functional.cross_entropy(logits, windows["actions"], reduction="none")
        return losses[windows["valids"]]


def clone(episodes, epochs, seed):
    """Make the recorded actions likely. The file is streamed, so it may be larger than memory."""
    # By episode, since the windows of one episode overlap.
    train, valid = (part.windows(after=CHUNK) for part in episodes.split(0.8, seed))
    spec = episodes.env_spec
    network = Chunker(spec.observation_space.shape[0], int(spec.action_space.n))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    best_loss, best = np.inf, network
    for epoch in range(epochs):
        network.train()
        for windows in DataLoader(train, min(MINIBATCH, len(train)), shuffle=True, drop_last=True):
            optimizer.zero_grad()
            network.losses(windows).mean().backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            loss = torch.cat([network.losses(each) for each in DataLoader(valid, MINIBATCH)]).mean()
        print(f"Epoch {epoch + 1}: validation loss {loss:.3f}")
        if loss < best_loss:
            best_loss, best = loss, copy.deepcopy(network)
    return TorchPolicy(best, spec)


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
    demonstrations = Dataset(path).episodes()
    print(demonstrations)

    torch.manual_seed(args.seed)
    policy = clone(demonstrations, args.epochs, args.seed)
    # From starts that it never saw.
    episodes = evaluate(policy, ENV, args.episodes, seed=args.seed + 1, n_envs=20)
    score = episodes.returns.mean()
    print(f"The clone's mean return over {len(episodes)} episodes: {score:.1f}")
    return score


if __name__ == "__main__":
    torch.set_num_threads(1)  # more only slow a network this small
    main()
