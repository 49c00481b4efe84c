"""A user's envs, policies and workers. Stored files name them, so they must stay as they are.

They only add and multiply single numbers, which gives the same bits on every processor.
"""

import os
import random
import threading

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import AECEnv, ParallelEnv

from trajkit import StepType, TrajectoryBatch
from trajkit.envs import spec_of
from trajkit.sampler import DefaultWorker, EnvUpdate, FragmentWorker, VecWorker, Worker

PLACE = Box(-np.inf, np.inf, (2,), np.float32)
MOVE = Box(-4, 4, (2,), np.float32)


def quarters(rng, *shape):
    return (rng.integers(-4, 5, shape) / 4).astype(np.float32)


# Single envs


class Stroll(gymnasium.Env):
    """Terminates or truncates after 2 to 7 steps. Its task is a wind."""

    def __init__(self, wind=0.0):
        self.observation_space, self.action_space, self.wind = PLACE, MOVE, wind

    def sample_tasks(self, n_tasks):
        return quarters(self.np_random, n_tasks).tolist()

    def set_task(self, task):
        self.wind = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = self.left = int(self.np_random.integers(2, 8))
        self.place = quarters(self.np_random, 2)
        return self.observe(), {"length": self.length, "wind": self.wind}

    def step(self, action):
        self.left -= 1
        self.place = (self.place + action + self.wind + self.gust()).astype(np.float32)
        info = {"left": self.left} if self.left % 2 else {"success": bool(self.place[0] > 0)}
        is_over, is_late = self.left == 0, self.length % 3 == 0
        flags = is_over and not is_late, is_over and is_late
        return self.observe(), float(self.place[0] - self.place[1]), *flags, info

    def gust(self):
        return quarters(self.np_random, 2)

    def observe(self):
        return self.place


class Gusty(Stroll):
    """Draws from the global generators, and from its action space."""

    def __init__(self):
        super().__init__()
        self.action_space = Box(-4, 4, (2,), np.float32)

    def gust(self):
        return np.random.randint(3) + random.randrange(3) / 4 + self.action_space.sample().round()


class Nested(Stroll):
    def __init__(self):
        super().__init__()
        extra = Tuple([Discrete(9), Box(0, 9, (1,), np.float64)])
        self.observation_space = Dict(place=PLACE, extra=extra)

    def observe(self):
        return {"place": self.place, "extra": (self.left, np.array([self.length / 2]))}


class Worded(Stroll):
    def __init__(self):
        super().__init__()
        self.observation_space = Dict(place=PLACE, mission=Text(9))

    def observe(self):
        return {"place": self.place, "mission": "go" + "o" * self.left}


class Filmed(Stroll):
    """Its observations are large."""

    def __init__(self):
        super().__init__()
        self.observation_space = Box(0, 255, (2, 128, 160), np.uint8)

    def observe(self):
        screen = np.full(self.observation_space.shape, self.left, np.uint8)
        screen[:, 0, 0] = (4 * self.place).astype(int) % 5
        return screen


class TwoRewards(Stroll):
    reward_space = Box(-np.inf, np.inf, (2,))

    def step(self, action):
        place, reward, *rest = super().step(action)
        return place, np.array([reward, self.left]), *rest


class SeededOnce(Stroll):
    """Takes its seed only when it is made."""

    def __init__(self, seed):
        super().__init__()
        self.np_random = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset()


class OldStyle:
    """Of no library's class, with gym's `seed`, four results and a limit of its own."""

    max_episode_length = 5

    def __init__(self):
        self.observation_space, self.action_space, self.env = PLACE, MOVE, Stroll()

    def seed(self, seed):
        self.env.reset(seed=seed)

    def reset(self):
        return self.env.reset()[0]

    def step(self, action):
        place, reward, terminated, truncated, info = self.env.step(action)
        return place, reward, terminated or truncated, {**info, "TimeLimit.truncated": truncated}


class Fragile(Stroll):
    """When the file `fuse` exists, it removes it and fails in its next step."""

    def __init__(self, fuse, exits):
        super().__init__()
        self.fuse, self.exits = fuse, exits

    def step(self, action):
        if os.path.exists(self.fuse):
            os.remove(self.fuse)
            if self.exits:
                os._exit(1)
            raise ZeroDivisionError("the fuse blew")
        return super().step(action)


class Locked(Stroll):
    """Cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.handle = threading.Lock()


def limited():
    return gymnasium.wrappers.TimeLimit(Stroll(), 4)


class Windier(EnvUpdate):
    def __call__(self, old_env=None):
        old_env.wind += 0.5
        return old_env


class Refused(EnvUpdate):
    def __call__(self, old_env=None):
        raise ZeroDivisionError("no env")


# Vector envs


def synchronous(mode, env=Stroll):
    return SyncVectorEnv([env] * 3, autoreset_mode=mode)


def asynchronous():
    return AsyncVectorEnv([Stroll] * 2, context="spawn")


class Strolls(VectorEnv):
    """Three lanes, natively. With no mode it declares none, and resets in the next step."""

    num_envs = 3

    def __init__(self, mode=None, has_finals=True):
        self.metadata = {} if mode is None else {"autoreset_mode": AutoresetMode(mode)}
        self.single_observation_space, self.single_action_space = PLACE, MOVE
        self.observation_space, self.action_space = batch_space(PLACE, 3), batch_space(MOVE, 3)
        self.mode, self.has_finals = mode or "NextStep", has_finals
        self.place, self.left = np.zeros((3, 2), np.float32), np.zeros(3, int)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.begin((options or {}).get("reset_mask", np.ones(3, bool)))
        return self.give(self.place), {"length": self.give(self.left)}

    def begin(self, mask):
        self.place[mask] = quarters(self.np_random, mask.sum(), 2)
        self.left[mask] = self.np_random.integers(2, 8, mask.sum())

    def step(self, actions):
        had_ended = self.left == 0
        self.place += np.asarray(actions) + np.float32(0.125)
        self.left -= 1
        rewards, ended = self.place[:, 0] * ~had_ended, self.left == 0
        truncated, infos = ended & (self.place[:, 1] > 0), {"left": self.give(self.left)}
        if self.mode == "NextStep":
            self.begin(had_ended)
        elif self.mode == "SameStep":
            if self.has_finals:
                infos = {"final_obs": self.give(self.place), "final_info": infos, **infos}
            self.begin(ended)
        return *map(self.give, (self.place, rewards, ended & ~truncated, truncated)), infos

    def give(self, array):
        return array.copy()


# Games


class _Players:
    def __init__(self):
        self.possible_agents, self.metadata = ["ann", "bob", "cat"], {}

    def observation_space(self, agent):
        return PLACE

    def action_space(self, agent):
        return Discrete(3)

    def state(self):
        return np.array([self.n_moves, self.length], np.float32)

    def observe(self, agent):
        return np.array([self.n_moves, self.pot + self.possible_agents.index(agent)], np.float32)

    def close(self):
        pass

    def deal(self, seed):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.n_moves, self.pot, self.length = 0, 0, int(self.rng.integers(4, 9))

    def info(self):
        return {"pot": self.pot, "action_mask": np.arange(3) != self.n_moves % 3}


class Race(_Players, ParallelEnv):
    """Cat joins after one move, and bob drops out after three."""

    def reset(self, seed=None, options=None):
        self.deal(seed)
        self.agents = ["ann", "bob"]
        return self.each(self.observe), self.each(lambda name: self.info())

    def step(self, actions):
        self.n_moves += 1
        self.pot += int(sum(actions.values()))
        self.agents = self.agents + ["cat"] * (self.n_moves == 1)
        seen, infos = self.each(self.observe), self.each(lambda name: self.info())
        rewards = self.each(lambda name: float(actions.get(name, 0)))
        terminated = self.each(lambda name: name == "bob" and self.n_moves == 3)
        truncated = self.each(lambda name: self.n_moves == self.length)
        self.agents = [name for name in self.agents if not (terminated[name] or truncated[name])]
        return seen, rewards, terminated, truncated, infos

    def each(self, function):
        return {name: function(name) for name in self.agents}


class Turns(_Players, AECEnv):
    """The players move in a random order, and each move pays them all."""

    def reset(self, seed=None, options=None):
        self.deal(seed)
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = self.each(0), self.each(0)
        self.terminations, self.truncations = self.each(False), self.each(False)
        self.choose()

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.n_moves += 1
        self.pot += int(action)
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = self.each(int(action) + 0.5)
        self._accumulate_rewards()
        self.terminations = self.each(self.n_moves == self.length)
        return self.choose()

    def choose(self):
        self.agent_selection = self.agents[self.rng.integers(3)]
        self.infos = {name: self.info() for name in self.agents}

    def each(self, value):
        return dict.fromkeys(self.agents, value)


# Policies


def place_in(observations):
    if isinstance(observations, dict):
        observations = observations.get("place", observations.get("observation"))
    return observations[..., 0, 0] if observations.ndim > 3 else observations


def homeward(observations):
    return place_in(observations) / np.float32(-2)


def globally_random(observations):
    noise = np.random.randint(-2, 3, (len(observations), 2)) + random.randrange(4) / 4
    return noise.astype(np.float32)


class Mindful:
    """Has every optional method and its own generator. Its infos show what it was told."""

    def __init__(self, gain=0.5, is_discrete=False):
        self.gain, self.is_discrete, self.total_steps, self.memory = gain, is_discrete, -1, None
        self.seed(0)

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self, do_resets=None):
        mask = np.ones(1, bool) if do_resets is None else do_resets
        if self.memory is None or len(self.memory) != len(mask):
            self.memory = np.zeros(len(mask))
        self.memory = np.where(mask, 0, self.memory)

    def get_actions(self, observations):
        mean = (np.sign(place_in(observations).astype(float)) * -self.gain).astype(np.float32)
        actions = mean + quarters(self.rng, *mean.shape)
        infos = {"memory": self.memory, "total_steps": np.full(len(mean), self.total_steps)}
        if self.is_discrete:
            return (4 * actions[:, 0]).astype(int) % 3, infos
        return actions, {**infos, "mean": mean}

    def observe(self, actions, rewards):
        self.memory = self.memory / 2 + np.reshape(rewards, (len(self.memory), -1))[:, 0]

    def final_info(self, observations, mask):
        return {"value": self.memory + place_in(observations)[:, 0]}

    def get_param_values(self):
        return {"gain": self.gain}

    def set_param_values(self, values):
        self.gain = values["gain"]

    def get_state(self):
        return self.memory

    def set_state(self, state):
        self.memory = state

    def set_total_steps(self, steps):
        self.total_steps = steps


class OneByOne:
    """Has only `get_action`, and no `seed`: it samples a space."""

    def __init__(self):
        self.space, self.count, self.gain = Discrete(5, seed=0), 0, 0.5

    def reset(self):
        self.count = 0

    def get_action(self, observation):
        self.count += 1
        action = np.array([self.space.sample() - 2, self.gain], np.float32)
        return action, {"count": self.count}

    def set_param_values(self, values):
        self.gain = values["gain"]


class Learner:
    """A meta-RL algorithm."""

    discount = 0.5

    def get_exploration_policy(self):
        return Mindful()

    def adapt_policy(self, policy, batch):
        return Mindful(float(batch.rewards[0]))


# Workers


class Handmade(Worker):
    """Its own loop, which plays an episode with noise from numpy's global generator."""

    def update_agent(self, agent_update):
        if isinstance(agent_update, dict):
            self.policy.set_param_values(agent_update)
        elif agent_update is not None:
            self.policy = agent_update

    def update_env(self, env_update):
        if env_update is not None:
            self.env = env_update()
            self.env.reset(seed=self._seed + self._worker_number)

    def rollout(self):
        self.policy.reset()
        places, steps, terminated, truncated = [self.env.reset()[0]], [], False, False
        while not (terminated or truncated):
            action = self.policy.get_actions(places[-1][None])[0][0] + np.random.randint(2)
            place, reward, terminated, truncated, _ = self.env.step(action)
            places.append(place)
            kind = StepType.MID if steps else StepType.FIRST
            kind = StepType.TERMINAL if terminated else StepType.TIMEOUT if truncated else kind
            steps.append((action, reward, kind))
        actions, rewards, kinds = map(np.array, zip(*steps))
        columns = np.array(places[:-1]), np.array(places[-1:]), actions, rewards, {}, {}
        return TrajectoryBatch(spec_of(self.env), *columns, kinds, np.array([len(steps)]))


class _CountsTicks:
    n_ticks = 0

    def step_rollout(self):
        self.n_ticks += 1
        return super().step_rollout()

    def collect_rollout(self):
        batch = super().collect_rollout()
        counts = {"n_ticks": np.full(len(batch), self.n_ticks)}
        return batch.replace(episode_infos={**batch.episode_infos, **counts})


class CountingEpisodes(_CountsTicks, VecWorker):
    pass


class CountingFragments(_CountsTicks, FragmentWorker):
    pass


class Impatient(DefaultWorker):
    """Cuts its episodes at random."""

    def step_rollout(self):
        return super().step_rollout() or random.random() < 0.3


class Halving(FragmentWorker):
    """Overrides no rollout method."""

    def update_agent(self, agent_update):
        is_values = isinstance(agent_update, dict)
        super().update_agent({"gain": agent_update["gain"] / 2} if is_values else agent_update)
