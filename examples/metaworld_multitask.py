"""Evaluate one policy on the ten tasks of Meta-World's MT10, and log each task's success rate.

Meta-World 3.x pins its own MuJoCo, so give it an environment of its own:

python -m venv .venv-metaworld
.venv-metaworld/bin/pip install . "metaworld>=3,<4"
.venv-metaworld/bin/python examples/metaworld_multitask.py --episodes 5 --workers 2
"""

import argparse
import functools
import warnings

import gymnasium
import metaworld
import numpy as np
from metaworld.policies import ENV_POLICY_MAP

from trajkit import evaluate, log_multitask_performance
from trajkit.envs import NamedTask
from trajkit.performance import log_to

DISCOUNT = 0.99


class SeededGoals(gymnasium.Wrapper):
    """A new goal in each episode. Meta-World ignores the seed of `reset`, so this uses it."""

    def __init__(self, env, goals):
        super().__init__(env)
        self._goals = goals
        self._rng = np.random.default_rng()
        # Showing the goal changes the bounds, but the env's observation_space does not follow.
        env.set_task(goals[0])
        self.observation_space = env.sawyer_observation_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.env.set_task(self._goals[self._rng.integers(len(self._goals))])
        return self.env.reset(options=options)


def make_env(name, env_class, goals, names):
    """Meta-World's infos do not say which task they are from. NamedTask adds that."""
    return NamedTask(SeededGoals(env_class(), goals), name, one_hot_of=names)


class Experts:
    """Meta-World's scripted policies as one, told the task by the observation's one-hot."""

    def __init__(self, names):
        self._experts = [ENV_POLICY_MAP[name]() for name in names]

    def get_action(self, observation):
        state, one_hot = np.split(observation, [-len(self._experts)])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Constant")  # they rely on the env's clipping
            return self._experts[one_hot.argmax()].get_action(state), {}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=5, help="in each task")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--tasks", nargs="+", default=list(metaworld.env_dict.MT10_V3))
    parser.add_argument("--log", default="runs/metaworld", help="the directory of progress.csv")
    args = parser.parse_args(argv)

    # Constructors, so that each worker builds its own simulators.
    envs = []
    for name in args.tasks:
        benchmark = metaworld.MT1(name, seed=args.seed)
        env_class, goals = benchmark.train_classes[name], benchmark.train_tasks
        envs.append(functools.partial(make_env, name, env_class, goals, args.tasks))

    # The tasks' observations have different bounds. The batch's spec gets the widest.
    batch = evaluate(
        Experts(args.tasks),
        envs,
        args.episodes * len(envs),
        seed=args.seed,
        n_workers=args.workers,
        max_episode_length=500,
    )
    with log_to(args.log) as write_row:
        log_multitask_performance(0, batch, DISCOUNT)  # `success` may be a float, as it is here
        write_row()
    return batch


if __name__ == "__main__":
    main()
