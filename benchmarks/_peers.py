"""Other libraries' ways of collecting fragments, each as a job that returns its steps."""

import contextlib
import functools
import warnings

import numpy as np
import torch

from benchmarks._workloads import make_env, policy_for


@contextlib.contextmanager
def gymnasium_loop(vector_class, name, n_lanes, n_ticks):
    """The usual loop over a VectorEnv, writing into `[T, lanes]` arrays."""
    env = vector_class([functools.partial(make_env, name)] * n_lanes, autoreset_mode="SameStep")
    policy, state = policy_for(name), [env.reset(seed=0)[0]]

    def run():
        observations = np.empty((n_ticks, *state[0].shape), state[0].dtype)
        actions = np.empty((n_ticks, *env.action_space.shape), env.action_space.dtype)
        rewards, dones = np.empty((n_ticks, n_lanes)), np.empty((n_ticks, n_lanes), bool)
        for tick in range(n_ticks):
            observations[tick] = state[0]
            actions[tick] = policy.get_actions(state[0])[0]
            state[0], rewards[tick], terminated, truncated, _ = env.step(actions[tick])
            dones[tick] = terminated | truncated
        return rewards.size

    with contextlib.closing(env):
        yield run


@contextlib.contextmanager
def stable_baselines(vec_env_name, name, n_lanes, n_ticks):
    """Stable-Baselines3's VecEnv and RolloutBuffer, with the shared policy and no value head."""
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.buffers import RolloutBuffer

    # Its processes are forks here, as a new interpreter for each of many lanes takes minutes.
    options = {"start_method": "fork"} if vec_env_name == "SubprocVecEnv" else {}
    env = getattr(vec_env, vec_env_name)([functools.partial(make_env, name)] * n_lanes, **options)
    buffer = RolloutBuffer(n_ticks, env.observation_space, env.action_space, "cpu", n_envs=n_lanes)
    policy, state, zeros = policy_for(name), [env.reset(), np.ones(n_lanes)], torch.zeros(n_lanes)

    def run():
        buffer.reset()
        for _ in range(n_ticks):
            actions = policy.get_actions(state[0])[0]
            observations, rewards, dones, _ = env.step(actions)
            buffer.add(state[0], actions, rewards, state[1], zeros, zeros)
            state[:] = observations, dones
        return n_ticks * n_lanes

    with contextlib.closing(env):
        yield run


class _Actor(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.net, self.policy = policy.net, policy

    def forward(self, observation):
        return self.policy.act(observation)


def _torchrl_env(name, n_lanes):
    import gymnasium
    from torchrl.envs import GymWrapper

    makers = [functools.partial(make_env, name)] * n_lanes
    env = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
    return GymWrapper(env, categorical_action_encoding=True)


@contextlib.contextmanager
def torchrl(name, n_lanes, n_ticks, n_workers=None):
    """TorchRL's collector, in this process or, with new weights each call, in `n_workers`."""
    from tensordict.nn import TensorDictModule
    from torchrl import collectors

    actor = TensorDictModule(_Actor(policy_for(name)), ["observation"], ["action"])
    make = functools.partial(_torchrl_env, name, n_lanes)
    size = n_lanes * n_ticks * (n_workers or 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if n_workers is None:
            collector = collectors.Collector(make, actor, frames_per_batch=size)
        else:
            collector = collectors.MultiSyncCollector(
                [make] * n_workers, actor, frames_per_batch=size
            )
    batches = iter(collector)

    def run():
        if n_workers is not None:
            collector.update_policy_weights_()
        return int(next(batches).numel())

    try:
        yield run
    finally:
        collector.shutdown()
