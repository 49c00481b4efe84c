"""Writes version_1.ckpt: `python -m tests.stored.v0_2.version_1`. Never run it on a later version.

The checkpoint holds what an unbroken run gave next, and no code by value.
"""

import tempfile
from functools import partial
from pathlib import Path

from gymnasium.vector import SyncVectorEnv

from tests.pickles_0_1.parts import Walk
from trajkit import Collector, save_checkpoint
from trajkit.envs import spec_of
from trajkit.performance import EpisodeTracker, log_to
from trajkit.policies import FrameStack, OrnsteinUhlenbeckNoise, RandomPolicy
from trajkit.replay import PrioritizedReplayBuffer
from trajkit.sampler import CentralSampler, LocalSampler, MultiprocessingSampler, VecSampler

PATH = Path(__file__).with_name("version_1.ckpt")


def collectors():
    spec = spec_of(Walk)
    policy = FrameStack(OrnsteinUhlenbeckNoise(RandomPolicy(spec), spec, 0.3), 2)
    make = partial(Collector, policy=policy, steps=12, n_envs=4, n_workers=2, seed=1)
    made = {
        kind.__name__: make(Walk, sampler_class=kind) for kind in (LocalSampler, CentralSampler)
    }
    made["episodes"] = make(Walk, sampler_class=MultiprocessingSampler, whole_episodes=True)
    made["vector"] = make(SyncVectorEnv([Walk] * 4), sampler_class=VecSampler, n_workers=1)
    return made, {name: collector.collect() for name, collector in made.items()}


def main():
    unbroken, _ = collectors()
    following = {name: collector.collect() for name, collector in unbroken.items()}
    saved, batches = collectors()
    buffer, tracker = PrioritizedReplayBuffer(spec_of(Walk), 50, seed=0), EpisodeTracker(0.9)
    buffer.add(batches["LocalSampler"])
    tracker.update(batches["LocalSampler"])
    with tempfile.TemporaryDirectory() as directory, log_to(directory, console=False) as log:
        objects = {"buffer": buffer, "tracker": tracker, "log": log}
        save_checkpoint(PATH, exact=True, collectors=saved, following=following, **objects)


if __name__ == "__main__":
    main()
