"""The loop of SAC, TD3 and DQN: one step into replay, as a share of a hand-written loop's speed."""

import functools

import gymnasium
import numpy as np
import torch
from torch import nn

import trajkit
from benchmarks._timing import arguments
from benchmarks.sampling import compare, several
from trajkit.performance import EpisodeTracker
from trajkit.replay import ReplayBuffer
from trajkit.torch import TorchPolicy

ENV, CAPACITY, NOISE = "Hopper-v5", 100_000, 0.1


def actor_for(env):
    """TD3's: a 256x256 MLP. Noise would slow the hand loop, and so flatter the others."""
    torch.manual_seed(0)
    (n_inputs,), (n_outputs,) = env.observation_space.shape, env.action_space.shape
    hidden = nn.Linear(n_inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(256, n_outputs), nn.Tanh())


def changer(module, changes_weights):
    """A function that writes each parameter in place, as an optimizer does, in almost no time."""
    corners = [each.detach().view(-1)[:1] for each in module.parameters()]
    return (lambda: torch._foreach_neg_(corners)) if changes_weights else lambda: None


def hand_loop(n_steps, changes_weights=False, keeps_returns=False):
    env = gymnasium.make(ENV)
    actor, state, returns = actor_for(env), [env.reset(seed=0)[0], 0, 0.0], []
    learn = changer(actor, changes_weights)
    observations, next_observations = np.zeros((2, CAPACITY, *env.observation_space.shape))
    actions = np.zeros((CAPACITY, *env.action_space.shape), np.float32)
    rewards, terminals = np.zeros(CAPACITY), np.zeros(CAPACITY, bool)

    def run():
        observation, row, total = state
        for _ in range(n_steps):
            with torch.no_grad():
                action = actor(torch.as_tensor(observation, dtype=torch.float32)[None])[0].numpy()
            following, reward, terminated, truncated, _ = env.step(action)
            observations[row], actions[row], rewards[row] = observation, action, reward
            next_observations[row], terminals[row] = following, terminated
            observation, row = following, (row + 1) % CAPACITY
            if keeps_returns:
                total += reward
            if terminated or truncated:
                observation = env.reset()[0]
                if keeps_returns:
                    returns.append(total)
                    total = 0.0
            learn()
        state[:] = observation, row, total
        return n_steps

    return run


def ours(n_steps, changes_weights=False, keeps_returns=False):
    env = gymnasium.make(ENV)
    actor, tracker = actor_for(env), EpisodeTracker(0.99)
    learn = changer(actor, changes_weights)
    collector = trajkit.Collector(ENV, TorchPolicy(actor, env), steps=1, n_envs=1, seed=0)
    buffer = ReplayBuffer(collector.sampler.env_spec, CAPACITY)

    def run():
        for _ in range(n_steps):
            buffer.add(batch := collector.collect())
            if keeps_returns:
                tracker.update(batch)
            learn()
        return n_steps

    return run


def stable_baselines(n_steps):
    """TD3's `collect_rollouts`, a step a call as in `learn`. Its Monitor keeps the returns."""
    from stable_baselines3 import TD3
    from stable_baselines3.common.noise import NormalActionNoise

    env = gymnasium.make(ENV)
    shape = env.action_space.shape
    noise = NormalActionNoise(np.zeros(shape), np.full(shape, NOISE))
    options = {"buffer_size": CAPACITY, "policy_kwargs": {"net_arch": [256, 256]}}
    model = TD3("MlpPolicy", env, action_noise=noise, device="cpu", seed=0, **options)
    _, callback = model._setup_learn(10**9)

    def run():
        for _ in range(n_steps):
            model.collect_rollouts(
                model.env, callback, model.train_freq, model.replay_buffer, noise
            )
        return n_steps

    return run


def main():
    parser = arguments(__doc__)
    parser.set_defaults(repeats=25)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    n_steps = 100 * args.scale
    peers = {}
    if not args.no_peers:
        peers["Stable-Baselines3's TD3"] = several(lambda: stable_baselines(n_steps))
    for row, target, options in (
        ("Hopper, a step into replay", 0.60, (False, False)),
        ("With new weights each step", 0.60, (True, False)),
        ("And each episode's return", 0.55, (True, True)),
    ):
        jobs = [several(functools.partial(make, n_steps, *options)) for make in (hand_loop, ours)]
        compare(row, target, *jobs, args.repeats, peers)
        peers = {}


if __name__ == "__main__":
    main()
