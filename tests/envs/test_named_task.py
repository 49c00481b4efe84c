"""NamedTask."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from tests.sampler.parts import Constant, Counting
from trajkit import evaluate, log_multitask_performance
from trajkit.envs import GridWorldEnv, NamedTask, PointEnv, spec_of
from trajkit.sampler import SetTaskUpdate


def in_dict(key):
    env = Counting()
    space = Dict({key: env.observation_space})
    return gymnasium.wrappers.TransformObservation(env, lambda count: {key: count}, space)


def test_the_name_joins_the_env_s_own_infos():
    env = NamedTask(PointEnv(max_episode_length=4), "reach")
    assert env.reset()[1].keys() == {"goal", "task_name"}
    info = env.step(np.zeros(2))[4]
    assert (info["task_name"], info["success"]) == ("reach", False)
    assert spec_of(env) == spec_of(PointEnv(max_episode_length=4))


def test_a_one_hot_ends_a_box():
    env = NamedTask(Counting(), "b", one_hot_of=["a", "b", "c"])
    assert env.observation_space == Box(0, np.float32([np.inf, 1, 1, 1]))
    assert env.reset()[0].tolist() == [0, 0, 1, 0]
    observation, *_, info = env.step(0)
    assert (observation.tolist(), observation.dtype) == ([1, 0, 1, 0], np.float32)
    assert info == {"task_name": "b", "task_id": 1}


def test_a_one_hot_joins_a_dict():
    env = NamedTask(in_dict("z"), "a", one_hot_of=["a", "b"])
    env.reset()[0]["task"][:] = 9
    observation = env.step(0)[0]
    assert observation in env.observation_space
    assert (observation["z"].tolist(), observation["task"].tolist()) == ([1], [1, 0])


def test_tasks_are_logged_by_name(performance_log):
    envs = [NamedTask(Counting(2), "a"), NamedTask(Counting(5), "longer name")]
    log_multitask_performance(0, evaluate(Constant(), envs, 4, seed=0), 1.0)
    (row,) = performance_log.rows()
    assert (row["a/AverageReturn"], row["longer name/AverageReturn"]) == (2, 5)


def test_set_task_reaches_through_it():
    env = NamedTask(Counting(), "a")
    assert SetTaskUpdate(Counting, 7)(env) is env
    assert env.unwrapped.reward == 7


@pytest.mark.parametrize(
    ("env", "names", "phrase"),
    [
        (Counting(), ["b"], "must hold 'a' once"),
        (Counting(), ["a", "a"], "must hold 'a' once"),
        (GridWorldEnv(), ["a"], "needs a flat Box or a Dict"),
        (in_dict("task"), ["a"], "without 'task'"),
    ],
)
def test_a_one_hot_that_cannot_be_added(env, names, phrase):
    with pytest.raises(ValueError, match=phrase):
        NamedTask(env, "a", one_hot_of=names)
