"""PointEnv and GridWorldEnv."""

import gymnasium
import numpy as np
import pytest

from trajkit.envs import GridWorldEnv, PointEnv
from trajkit.testing import check_env

LEFT, DOWN, RIGHT, UP = range(4)


def walk(env, actions):
    """The observations, rewards, terminations, truncations and infos, as lists."""
    env.reset(seed=0)
    return tuple(map(list, zip(*[env.step(action) for action in actions])))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("env", [PointEnv(max_episode_length=9), GridWorldEnv("8x8", 20)])
def test_they_pass_the_checks(env):
    check_env(env)


def test_the_point_moves_a_little_and_pays_minus_its_distance():
    observations, rewards, *_ = walk(PointEnv((0.4, 0.35)), [[7, -0.05]])
    assert observations[0] == pytest.approx([0.1, -0.05, 0.5])
    assert rewards == pytest.approx([-0.5])


def test_the_point_stays_in_the_arena():
    observations = walk(PointEnv((0, 0), arena_size=0.15), [[1, -1]] * 3)[0]
    assert observations[-1][:2] == pytest.approx([0.15, -0.15])


@pytest.mark.parametrize("never_done", [False, True])
def test_success(never_done):
    env = PointEnv((0.3, 0), done_bonus=5, never_done=never_done)
    _, rewards, terminated, _, infos = walk(env, [[0.1, 0]] * 2)
    assert rewards == pytest.approx([-0.2, 4.9])
    assert [info["success"] for info in infos] == [False, True]
    assert terminated == [False, not never_done]


@pytest.mark.parametrize(
    ("env", "action"), [(PointEnv(max_episode_length=2), [0, 0]), (GridWorldEnv("4x4", 2), UP)]
)
def test_the_limit_truncates_every_episode(env, action):
    for _ in range(2):
        assert walk(env, [action] * 2)[2:4] == ([False, False], [False, True])


def test_tasks_fit_the_arena_and_are_not_shared():
    env = PointEnv((0, 0), arena_size=0.5)
    env.reset(seed=0)
    tasks = env.sample_tasks(50)
    assert 0.4 < np.abs([task["goal"] for task in tasks]).max() <= 0.5
    goal = tasks[0]["goal"].tolist()
    env.set_task(tasks[0])
    tasks[0]["goal"][:] = env.reset()[1]["goal"][:] = 9
    assert env.step([0, 0])[4]["task"]["goal"].tolist() == goal


@pytest.mark.parametrize("goal", [(6, 0), (0, np.nan), (1, 1, 1)])
def test_a_bad_goal(goal):
    with pytest.raises(ValueError, match="The goal must be a point within 5"):
        PointEnv(goal)


@pytest.mark.parametrize("name", ["4x4", "8x8"])
def test_the_lakes_are_frozen_lake_without_slipping(name):
    ours = GridWorldEnv(name)
    theirs = gymnasium.make("FrozenLake-v1", map_name=name, is_slippery=False).unwrapped
    assert ours.reset()[0] == theirs.reset(seed=0)[0]
    for action in np.random.default_rng(0).integers(4, size=3000):
        result = ours.step(action)[:3]
        assert result == theirs.step(action)[:3]
        if result[2]:
            assert ours.reset()[0] == theirs.reset()[0]


def test_walls_edges_and_the_goal():
    cells, rewards, terminated, *_ = walk(
        GridWorldEnv(["SxG", "..."]), [RIGHT, LEFT, DOWN, DOWN, RIGHT, RIGHT, RIGHT, UP]
    )
    assert cells == [0, 0, 3, 3, 4, 5, 5, 2]
    assert rewards == terminated == [0] * 7 + [1]


def test_the_other_maps():
    assert walk(GridWorldEnv("chain"), [LEFT] * 14)[1] == [0] * 13 + [1]
    assert walk(GridWorldEnv("4x4_safe"), [DOWN, RIGHT])[0] == [4, 4]


@pytest.mark.parametrize("desc", ["5x5", [], ["SF", "G"], ["FG"], ["SS"], ["S?"]])
def test_a_bad_map(desc):
    with pytest.raises(ValueError, match="desc must be rows"):
        GridWorldEnv(desc)


@pytest.mark.parametrize(
    ("env", "action"), [(GridWorldEnv(), -1), (GridWorldEnv(), 0.5), (PointEnv(), [[0, 0]])]
)
def test_a_bad_action(env, action):
    with pytest.raises(ValueError, match="The action must"):
        walk(env, [action])
