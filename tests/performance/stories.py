"""Envs whose episodes can be worked out without playing them, to check the logs against."""

import math
import statistics

import gymnasium
import numpy as np

from trajkit import log_multitask_performance, log_performance


def zeros(observations):
    return np.zeros(len(observations), int)


class Count(gymnasium.Env):
    """Observes 0, 1, 2, ..., pays 1 a step, and terminates after `length` steps."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=10, pay=1.0):
        self.length, self.pay = length, pay

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), self.pay, self.t == self.length, False, {}


def story(seed, number, longest, shape):
    """An episode: its reset's info, and each step's reward, ending and info."""
    rng = np.random.default_rng([seed, number])
    length, terminates = int(rng.integers(1, longest + 1)), bool(rng.integers(2))
    steps = []
    for step in range(1, length + 1):
        info = {"reward": float(rng.integers(9))}
        if rng.random() < 0.7:
            info["success"] = bool(rng.random() < 0.7 / length)
        if rng.random() < 1 / length:
            info["task_id"] = int(rng.integers(2))
        ending = step == length and terminates, step == length and not terminates
        steps.append((rng.normal(size=shape) if shape else rng.normal(), *ending, info))
    return {"task_id": 2 + int(rng.integers(2))}, steps


class Stories(gymnasium.Env):
    """Plays `story(seed, 0)`, `story(seed, 1)` and so on, and observes which step of which."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seed, longest, shape=()):
        self._seed, self._options, self._number = seed, (longest, shape), -1

    def reset(self, *, seed=None, options=None):
        self._number, self._step = self._number + 1, 0
        info, self._steps = story(self._seed, self._number, *self._options)
        return self._observation(), info

    def step(self, action):
        self._step += 1
        return self._observation(), *self._steps[self._step - 1]

    def _observation(self):
        return np.array([self._seed, self._number, self._step], np.float64)


def told(batch, longest, discount, shape=(), limit=None):
    """The figures of each story that ends in the batch, worked out from the story itself."""
    episodes = []
    for last, step_type in zip(
        batch.last_observations, batch.step_types[batch.lengths.cumsum() - 1]
    ):
        if step_type < 2:
            continue
        first_info, steps = story(int(last[0]), int(last[1]), longest, shape)
        rewards, terminations, _, infos = zip(*steps[:limit])
        episodes.append(
            {
                "return": sum(rewards),
                "discounted": sum(reward * discount**t for t, reward in enumerate(rewards)),
                "length": len(rewards),
                "terminated": terminations[-1],
                "success": any(info.get("success") for info in infos),
                "score": sum(info["reward"] for info in infos),
                "task": next(info["task_id"] for info in (*infos, first_info) if "task_id" in info),
            }
        )
    return episodes


def logged(batch, discount=1.0, by_task=False):
    """What the log function returns, and the row that it records."""
    from dowel import tabular  # not at the top, since worker processes import this module

    tabular.mark_all()
    tabular.clear()
    try:
        if by_task:
            return log_multitask_performance(0, batch, discount), tabular.as_dict.copy()
        return log_performance(0, batch, discount, ""), tabular.as_dict.copy()
    finally:
        tabular.mark_all()
        tabular.clear()


def mean(values):
    values = list(values)
    return statistics.fmean(values) if values else math.nan
