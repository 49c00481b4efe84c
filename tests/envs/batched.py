"""One deterministic task, behind each interface that a batched env may have.

A lane starts episode e at `100 * e + lane`, and each action is added to that position. All numbers
are exact in float32, so numpy and torch agree to the bit. Every batched form overwrites the arrays
that it returned before, and the actions that it gets.
"""

import types
from typing import ClassVar

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory

LIMIT = 5
STATE = Box(-np.inf, np.inf, (2,), np.float32)
ACTION = Box(-np.inf, np.inf, (1,), np.float32)
MODES = ["NextStep", "SameStep", "Disabled"]


def sampler_of(policy, env, ticks=None, *, kind=LocalSampler, limit=None, n_envs=1, **options):
    """Fragments of `ticks` ticks, or whole episodes."""
    worker = {}
    if ticks is not None:
        arguments = {"n_envs": n_envs, "timesteps_per_call": ticks}
        worker = {"worker_class": FragmentWorker, "worker_args": arguments}
    factory = WorkerFactory(seed=3, n_workers=1, max_episode_length=limit, **worker)
    return kind(factory, policy, env, **options)


def state_of(observations):
    return observations["policy"] if isinstance(observations, dict) else observations


def drift(observations):
    """A plain policy for arrays and tensors alike."""
    state = state_of(observations)
    return state[:, :1] % 3 + state[:, 1:]


class Walker(gymnasium.Env):
    """One lane, with plain Python numbers. It shares no code with the batched forms."""

    action_space = ACTION
    max_episode_length = LIMIT

    def __init__(self, lane=0, nested=False):
        self.observation_space = Dict(policy=STATE) if nested else STATE
        self.lane, self.nested, self.episode = lane, nested, -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.position, self.time = 100 * self.episode + self.lane, 0
        return self.observe(), {}

    def step(self, action):
        self.position += float(action[0])
        self.time += 1
        terminated = self.time == 1 + (self.lane + 2 * self.episode) % 7
        return self.observe(), self.position / 2, terminated, False, {"time": self.time}

    def observe(self):
        state = np.array([self.position, self.time], np.float32)
        return {"policy": state} if self.nested else state


class Walkers:
    """The lanes, as arrays or as tensors on `device`. It never waits for the device."""

    def __init__(self, n_lanes, device, nested):
        self.xp, self.where = (np, {}) if device is None else (torch, {"device": device})
        self.nested = nested
        self.space = Dict(policy=STATE) if nested else STATE
        self.lane = self.xp.arange(n_lanes, **self.where)
        self.episode, self.time = self.lane * 0 - 1, self.lane * 0
        self.shown, self.final = self.floats(n_lanes, 2), self.floats(n_lanes, 2)
        self.position, self.rewards = self.floats(n_lanes), self.floats(n_lanes)
        self.terminated, self.truncated = self.lane < 0, self.lane < 0
        self.got_arrays = False

    def floats(self, *shape):
        return self.xp.zeros(shape, dtype=self.xp.float32, **self.where)

    def reset(self, mask=None):
        mask = self.lane >= 0 if mask is None else mask
        self.episode += mask
        self.position[:] = self.xp.where(mask, 100 * self.episode + self.lane, self.position)
        self.time *= ~mask

    def move(self, actions):
        self.got_arrays |= isinstance(actions, np.ndarray)
        if self.xp is torch and isinstance(actions, np.ndarray):
            actions = torch.from_numpy(actions).to(**self.where)
        self.position += actions[:, 0]
        actions *= 0
        self.time += 1
        self.rewards[:] = self.position / 2
        self.terminated[:] = self.time == 1 + (self.lane + 2 * self.episode) % 7
        self.truncated[:] = self.time >= LIMIT
        return self.terminated | self.truncated

    def observe(self, buffer=None):
        buffer = self.shown if buffer is None else buffer
        buffer[:, 0], buffer[:, 1] = self.position, self.time
        return {"policy": buffer} if self.nested else buffer

    def results(self):
        return self.observe(), self.rewards, self.terminated, self.truncated

    def overwrite(self):
        """Spoil everything that was ever returned."""
        for buffer in (self.shown, self.final, self.rewards, self.time):
            buffer[:] = -7


class _Batched:
    def set_up(self, n_lanes, device, nested):
        self.num_envs, self.walkers = n_lanes, Walkers(n_lanes, device, nested)
        self.single_observation_space, self.single_action_space = self.walkers.space, ACTION
        self.observation_space = batch_space(self.walkers.space, n_lanes)
        self.action_space = batch_space(ACTION, n_lanes)


class WalkerVectorEnv(_Batched, VectorEnv):
    """A homemade VectorEnv: of numpy arrays if `device` is None, and otherwise of tensors."""

    max_episode_steps = LIMIT

    def __init__(self, n_lanes, mode, device=None, nested=False, has_final=True, has_infos=True):
        self.set_up(n_lanes, device, nested)
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.mode, self.has_final, self.has_infos = mode, has_final, has_infos

    def reset(self, *, seed=None, options=None):
        walkers = self.walkers
        mask = (options or {}).get("reset_mask")
        if mask is not None and walkers.xp is torch:
            mask = torch.as_tensor(mask).to(**walkers.where, non_blocking=True)
        walkers.reset(mask)
        self.ended = walkers.lane < 0
        return walkers.observe(), self.infos(episode_number=walkers.episode)

    def step(self, actions):
        walkers = self.walkers
        ended = walkers.move(actions)
        infos = self.infos(time=walkers.time)
        if self.mode == "NextStep":
            walkers.reset(self.ended)
            for result in (walkers.rewards, walkers.terminated, walkers.truncated):
                result *= ~self.ended
            self.ended = ended & ~self.ended
        elif self.mode == "SameStep":
            if self.has_final:
                infos["final_obs"], infos["_final_obs"] = walkers.observe(walkers.final), ended
                infos["final_info"], infos["_final_info"] = self.infos(time=walkers.time + 0), ended
            walkers.reset(ended)
        return *walkers.results(), infos

    def infos(self, **columns):
        return columns if self.has_infos else {}


class IsaacLike(_Batched, gymnasium.Env):
    """As Isaac Lab's envs: a gym.Env that steps a batch, and takes only tensors.

    One `extras` dict serves all steps. Its `final_obs` and its `log` of scalars are written when a
    lane ends, and are stale in the steps after.
    """

    is_vector_env = True
    metadata: ClassVar = {"render_modes": [], "autoreset_mode": AutoresetMode.SAME_STEP}
    max_episode_length = LIMIT

    def __init__(self, n_lanes, device="cpu", compute_final_obs=True):
        self.set_up(n_lanes, device, nested=True)
        self.cfg = types.SimpleNamespace(compute_final_obs=compute_final_obs)
        self.device, self.extras = device, {}

    def reset(self, seed=None, options=None):
        self.walkers.reset()
        return self.walkers.observe(), self.extras

    def step(self, action):
        walkers = self.walkers
        assert action.dtype == torch.float32
        ended = walkers.move(action.to(self.device))
        if ended.any():
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = walkers.observe(walkers.final)
            self.extras["log"] = {"Episode_Termination/all": ended.sum(), "Curriculum/level": 0.5}
            walkers.reset(ended)
        return *walkers.results(), self.extras


class ManiSkillTask(_Batched, gymnasium.Env):
    """As a bare ManiSkill env: a gym.Env that steps a batch, and resets no lane by itself."""

    metadata: ClassVar = {"render_modes": []}
    reconfiguration_freq, _max_episode_steps = 0, LIMIT

    def __init__(self, n_lanes, device="cpu"):
        self.set_up(n_lanes, device, nested=False)

    def reset(self, seed=None, options=None):
        self.walkers.reset((options or {}).get("mask"))
        return self.walkers.observe(), {"elapsed_steps": self.walkers.time, "reconfigure": False}

    def step(self, action):
        assert isinstance(action, torch.Tensor)
        self.walkers.move(action)
        return *self.walkers.results(), {"elapsed_steps": self.walkers.time}


class ManiSkillLike(VectorEnv):
    """As ManiSkillVectorEnv. When any lane ends, the infos of all are those of the reset.

    The step's own are then in a dense `final_info`, and `_elapsed_steps` masks most lanes wrongly.
    """

    def __init__(self, n_lanes, device="cpu", auto_reset=True):
        self._env, self.auto_reset = ManiSkillTask(n_lanes, device), auto_reset
        self.metadata = self._env.metadata
        self.metadata.update(autoreset_mode=AutoresetMode.SAME_STEP)
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(self._env, name))
            setattr(self, f"single_{name}", getattr(self._env, f"single_{name}"))
        self.num_envs, self.walkers = n_lanes, self._env.walkers

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed, options)

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = self._env.step(actions)
        ended = terminated | truncated
        if self.auto_reset and ended.any():
            final = {
                "final_observation": observations.clone(),
                "final_info": {key: value.clone() for key, value in infos.items()},
            }
            observations, infos = self.reset(options={"mask": ended})
            masks = ("_final_info", "_final_observation", "_elapsed_steps")
            infos.update(final, **dict.fromkeys(masks, ended))
        return observations, rewards, terminated, truncated, infos
