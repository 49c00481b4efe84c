"""A user's script, whose checkpoint holds its code. It starts a run, or resumes one."""

import json
from pathlib import Path

import gymnasium
import numpy as np

import trajkit
from trajkit.returns import RewardScaler

GAIN, rng = 0.5, np.random.default_rng(0)


class Drift(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-99, 99, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(8, size=1) / 4
        return self.place, {}

    def step(self, action):
        self.place = self.place + action + 1
        return self.place, 1.0, False, False, {}


class Scaler(RewardScaler):
    def __setstate__(self, state):
        vars(self).update(state)


def back(observations):
    return observations * -GAIN


if __name__ == "__main__":
    if not Path("run.ckpt").exists():
        policies = {1: back, 2: lambda seen: back(seen) / 2}
        run = [
            trajkit.Collector(Drift, policy, steps=4, n_envs=2, n_workers=n_workers, seed=0)
            for n_workers, policy in policies.items()
        ]
        scaler = Scaler(0.5)
        for collector in run:
            scaler.update(collector.collect())
        rng.random()
        trajkit.save_checkpoint("run.ckpt", run=(run, scaler))
    else:
        run, scaler = trajkit.load_checkpoint("run.ckpt")["run"]
    actions = [each.collect().actions.tolist() for each in run]
    print(json.dumps([rng.random(), *actions, scaler.scale(np.ones(1)).tolist()]))
