"""Pong as stacks of four 84x84 frames. This module imports no torch, so workers need not."""

import ale_py
import gymnasium
import numpy as np

from benchmarks._timing import Loops


def make_pong():
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


class EnvsAlone(Loops):
    """Processes that step their envs with random actions, and wait for nothing."""

    def __init__(self, n_workers, n_lanes):
        super().__init__(n_workers, _step_for_ever, n_lanes)


def _step_for_ever(pipe, n_lanes):
    envs, rng = [make_pong() for _ in range(n_lanes)], np.random.default_rng(0)
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    while n_ticks := pipe.recv():
        for actions in rng.integers(6, size=(n_ticks, n_lanes)):
            for env, action in zip(envs, actions):
                if any(env.step(action)[2:4]):
                    env.reset()
        pipe.send(n_ticks * n_lanes)
