"""Runs that resume from their checkpoint: `python -m tests.checkpoint.runs NAME DIRECTORY`."""

import pickle
import sys
import zlib
from pathlib import Path

import gymnasium
import numpy as np
from dowel import tabular

from trajkit import load_checkpoint, log_performance, save_checkpoint
from trajkit.envs import spec_of
from trajkit.performance import EpisodeTracker, log_to
from trajkit.policies import EpsilonGreedy, RandomPolicy
from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory

N_ITERATIONS = 24


def sampler_of(policy, env, n_ticks):
    arguments = {"n_envs": 2, "timesteps_per_call": n_ticks}
    factory = WorkerFactory(seed=1, n_workers=1, worker_class=FragmentWorker, worker_args=arguments)
    return LocalSampler(factory, policy, env)


class Ppo:
    def __init__(self):
        import torch

        from trajkit.returns import RewardScaler
        from trajkit.torch import TorchPolicy

        class Net(torch.nn.Linear):
            def forward(self, observations):
                outputs = super().forward(observations)
                return {"mean": outputs[:, :3], "log_std": outputs[:, 3:6], "value": outputs[:, 6]}

        def env():
            normalised = gymnasium.wrappers.NormalizeObservation(gymnasium.make("Hopper-v5"))
            return gymnasium.wrappers.NormalizeReward(normalised)

        torch.manual_seed(0)
        self.policy = TorchPolicy(Net(11, 7), spec_of(env))
        self.optimizer = torch.optim.Adam(self.policy.module.parameters(), 0.01)
        self.sampler, self.scaler = sampler_of(self.policy, env, 16), RewardScaler(0.99)

    def iterate(self):
        import torch

        from trajkit.returns import gae
        from trajkit.torch import to_torch

        batch = self.sampler.obtain_samples(0, 1, self.policy.get_param_values())
        data = to_torch(batch, dtype=torch.float32)
        values = data.agent_infos["value"], data.last_agent_infos["value"]
        self.scaler.update(batch)
        rewards = self.scaler.scale(batch.rewards)
        advantages, returns = gae(batch, *values, 0.99, 0.95, rewards=rewards)
        for rows in torch.randperm(batch.n_steps).chunk(2):
            outputs = self.policy.module(data.observations[rows])
            log_probs = self.policy.distribution(outputs).log_prob(data.actions[rows])
            ratios = torch.exp(log_probs - data.agent_infos["log_prob"][rows])
            gains = torch.min(ratios * advantages[rows], ratios.clamp(0.8, 1.2) * advantages[rows])
            self.optimizer.zero_grad()
            ((outputs["value"] - returns[rows]).square().mean() - gains.mean()).backward()
            self.optimizer.step()
        return batch

    def result(self):
        return self.policy.get_param_values()


class Dqn:
    def __init__(self):
        import torch

        from trajkit.replay import PrioritizedReplayBuffer
        from trajkit.torch import TorchPolicy

        torch.manual_seed(0)
        spec, self.net = spec_of("CartPole-v1"), torch.nn.Linear(4, 2)
        self.policy = EpsilonGreedy(TorchPolicy(self.net, spec, deterministic=True), spec, 0.5)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.01)
        self.sampler = sampler_of(self.policy, "CartPole-v1", 8)
        self.buffer = PrioritizedReplayBuffer(spec, 100, n_step=3, discount=0.99, seed=0)

    def iterate(self):
        import torch

        from trajkit.torch import to_torch

        self.buffer.add(batch := self.sampler.obtain_samples(0, 1, self.policy.get_param_values()))
        data = to_torch(self.buffer.sample(16), dtype=torch.float32)
        targets = data.rewards + data.discounts * self.net(data.next_observations).amax(1).detach()
        errors = self.net(data.observations).gather(1, data.actions[:, None])[:, 0] - targets
        self.optimizer.zero_grad()
        (data.weights * errors.square()).mean().backward()
        self.optimizer.step()
        self.buffer.update_priorities(data.indices, errors.detach().abs().numpy())
        return batch

    def result(self):
        return self.policy.get_param_values()


class Atari:
    def __init__(self):
        def env():
            return gymnasium.make("ale_py:ALE/Breakout-v5", repeat_action_probability=0.5)

        self.sampler = sampler_of(RandomPolicy(gymnasium.spaces.Discrete(4)), env, 6)
        self.checksums = []

    def iterate(self):
        batch = self.sampler.obtain_samples(0, 1, None)
        self.checksums.append([zlib.crc32(each) for each in (batch.observations, batch.actions)])
        return batch

    def result(self):
        return {"checksums": np.array(self.checksums)}


def main(name, directory):
    path = Path(directory) / "run.ckpt"
    if path.exists():
        state = load_checkpoint(path)
    else:
        state = {"run": globals()[name](), "tracker": EpisodeTracker(0.99), "itr": 0, "log": None}
    with log_to(directory, console=False, resume=state["log"]) as state["log"]:
        while True:
            if state["itr"] % 2 == 0:
                save_checkpoint(path, exact=True, **state)
            print(state["itr"], flush=True)
            if state["itr"] == N_ITERATIONS:
                break
            batch = state["run"].iterate()
            log_performance(state["itr"], state["tracker"].update(batch), 0.99)
            tabular.record("Sum", float(batch.observations.sum(dtype=np.float64)))
            state["log"]()
            state["itr"] += 1
    (Path(directory) / "result").write_bytes(pickle.dumps(state["run"].result()))


if __name__ == "__main__":
    main(*sys.argv[1:])
