"""Writes the files in this folder: what a short run left behind.

Run it with the source of version 0.1 (commit 805c3de) on the path, and never with a later one:

    PYTHONPATH=/path/to/0.1/src python -m tests.stored.v0_1.files.write
"""

import os
from pathlib import Path

import gymnasium
import numpy as np
from dowel import tabular

from trajkit import evaluate, log_performance, save
from trajkit.io import Dataset, to_minari
from trajkit.performance import log_to
from trajkit.replay import ReplayBuffer
from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory

HERE = Path(__file__).parent


class Count(gymnasium.Env):
    """Observes 1, 2, 3, 4 and 5, and pays ten times each new observation."""

    observation_space = gymnasium.spaces.Box(0, 5, (), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 1
        return np.float32(1), {"level": 7}

    def step(self, action):
        self.count += 1
        is_over = self.count == 5
        return np.float32(self.count), 10.0 * self.count, is_over, False, {"success": is_over}


class Parity:
    def get_actions(self, observations):
        return observations.astype(int) % 2, {"value": observations / 2}


def fragments():
    """The observations 1, 2, 3; and 4, 1, 2; and 3, 4, 1."""
    arguments = {"n_envs": 1, "timesteps_per_call": 3}
    factory = WorkerFactory(seed=1, n_workers=1, worker_class=FragmentWorker, worker_args=arguments)
    with LocalSampler(factory, Parity(), Count) as sampler:
        return [sampler.obtain_samples(itr, 1, None) for itr in range(3)]


def log_row(write_row, itr, **values):
    """The one episode's return is 140 times `itr`."""
    episode = evaluate(Parity(), Count, 1, seed=0)
    log_performance(itr, episode.replace(rewards=episode.rewards * itr), 0.5)
    for key, value in {"TotalEnvSteps": 4 * (itr + 1), **values}.items():
        tabular.record(key, value)
    write_row()


def main():
    first, second, _ = fragments()
    dataset = Dataset(HERE / "dataset.traj", "a")
    options = {"n_step": 2, "discount": 0.5, "frame_stack": 2, "agent_infos": ["value"], "seed": 0}
    buffer = ReplayBuffer(first.env_spec, 7, **options)
    for batch in (first, second):
        dataset.append(batch)
        buffer.add(batch)
    save(buffer, HERE / "replay.traj")
    print("The next draws:", buffer.sample(8).indices.tolist())

    with log_to(HERE, console=False) as write_row:
        log_row(write_row, 0)
        log_row(write_row, 1, Note='=a, "é"\nb', Loss=np.nan)
        log_row(write_row, 2, Loss=0.25)

    os.environ["MINARI_DATASETS_PATH"] = str(HERE)
    to_minari(evaluate(Parity(), Count, 1, seed=0), "minari-v0")


if __name__ == "__main__":
    main()
