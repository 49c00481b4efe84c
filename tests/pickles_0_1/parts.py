"""A user's classes and functions. The pickles name them, so they must stay here as they are."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from trajkit.policies import PolicyWrapper
from trajkit.sampler import EnvUpdate, FragmentWorker, TaskSampler, Worker


class Walk(gymnasium.Env):
    """A random walk of 3 to 6 steps, with reset infos and an info that only some steps have."""

    def __init__(self):
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = Box(-2, 2, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(3, 7))
        self.place = self.np_random.normal(size=2).astype(np.float32)
        return self.place, {"length": self.left}

    def step(self, action):
        self.left -= 1
        self.place = (self.place + action).astype(np.float32)
        info = {"left": self.left} if self.left % 2 else {"success": bool(self.place[0] > 0)}
        return self.place, float(self.place.sum()), self.left == 0, False, info


class Echo:
    """An env of no library's class. It observes its action."""

    def __init__(self):
        self.observation_space = self.action_space = Box(-2, 2, (2,), np.float32)

    def reset(self):
        return np.zeros(2, np.float32)

    def step(self, action):
        return action, 1.0, False, {}


class Game(ParallelEnv):
    """Three ticks, in which each player is paid its action."""

    def __init__(self):
        self.possible_agents = ["ann", "bob"]

    def observation_space(self, agent):
        return Box(0, 9, (2,), np.float32)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.tick = list(self.possible_agents), 0
        return self._each(np.zeros(2, np.float32)), self._each({})

    def step(self, actions):
        self.tick += 1
        rewards = {name: float(action) for name, action in actions.items()}
        seen, is_over = self._each(np.full(2, self.tick, np.float32)), self.tick == 3
        self.agents = [] if is_over else self.agents
        return seen, rewards, self._each(is_over), self._each(False), self._each({})

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)


def homeward(observations):
    """For observations with any number of frames."""
    return -observations.reshape(len(observations), -1, 2).mean(1) / 2


class Counting:
    """Has only `get_action`, and counts the steps of its episode."""

    def __init__(self, gain=0.25):
        self.gain, self.count = gain, 0

    def reset(self, do_resets=None):
        self.count = 0

    def get_action(self, observation):
        self.count += 1
        return np.full(2, self.gain * self.count, np.float32), {"count": self.count}

    def get_param_values(self):
        return {"gain": self.gain}

    def set_param_values(self, values):
        self.gain = values["gain"]


class GlobalNoise:
    """Holds numpy's global generator."""

    def __init__(self):
        self.rng = np.random.normal.__self__

    def get_actions(self, observations):
        return self.rng.normal(size=(len(observations), 2)).astype(np.float32), {}


class Momentum(PolicyWrapper):
    def get_actions(self, observations, live=None):
        actions, infos = super().get_actions(observations, live)
        self.state = actions if self.state is None else actions + self.state / 2
        return self.state.copy(), infos


class Doubling(FragmentWorker):
    def collect_rollout(self):
        batch = super().collect_rollout()
        return batch.replace(rewards=2 * batch.rewards)


class Replaying(Worker):
    """Its policy is a batch, which it gives back."""

    def update_agent(self, agent_update):
        self.batch = agent_update

    def update_env(self, env_update):
        pass

    def rollout(self):
        return self.batch


class Unchanged(TaskSampler):
    def sample(self, n_tasks, with_replacement=False):
        return [EnvUpdate() for _ in range(n_tasks)]


class Algorithm:
    discount = 0.5

    def get_exploration_policy(self):
        return Counting()

    def adapt_policy(self, policy, batch):
        return Counting(float(batch.rewards.mean()) / 100)
