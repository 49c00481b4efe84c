"""The builders, and the fixtures that wrap them."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Text

from trajkit import StepType, TimeStep, TimeStepBatch, TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.testing import (
    AWKWARD_CASES,
    make_awkward_batch,
    make_env_spec,
    make_traj_data,
    make_trajectory_batch,
)

FIRST, MID, TERMINAL, TIMEOUT = StepType


def test_constructor_arguments_are_valid_and_writable(traj_data, timestep_data, single_step_data):
    for data in (traj_data, timestep_data):
        assert set(data["env_infos"]) == {"goal", "foo"}
        assert set(data["agent_infos"]) == {"hidden", "prev_action"}
        data["rewards"][0] = 7
        data["env_infos"]["more"] = data["rewards"]
    assert TrajectoryBatch(**traj_data).env_infos["more"][0] == 7
    assert TimeStepBatch(**timestep_data).env_infos["more"][0] == 7
    assert TimeStep(**single_step_data).first


def test_the_default_batch_has_both_endings(trajectory_batch):
    assert trajectory_batch.terminals.sum() == trajectory_batch.timeouts.sum() == 4
    assert np.array_equal(
        trajectory_batch.agent_infos["prev_action"], trajectory_batch.prev_actions
    )


def test_an_off_by_one_error_shows_in_every_case(any_trajectory_batch):
    batch = any_trajectory_batch
    assert batch.check() == []
    for _, same in columns.leaves(
        columns.map_leaves(np.equal, batch.observations, batch.next_observations)
    ):
        assert not same.reshape(batch.n_steps, -1).all(1).any()
    assert len(set(batch.rewards)) == batch.n_steps


def test_the_awkward_cases_are_what_they_say():
    case = {name: make_awkward_batch(name) for name in AWKWARD_CASES}
    assert set(case["one_step"].lengths) == {1}
    assert case["timeouts"].timeouts.sum() == len(case["timeouts"])
    assert {part.step_types[-1] for part in case["fragments"]} == set(StepType)
    assert case["dict"].observations["arm"]["pos"].dtype == np.float64
    assert case["image"].observations.dtype == np.uint8
    assert case["discrete"].actions.min() == -1
    assert np.flatnonzero(case["sparse_infos"].env_infos["_bonus"]).tolist() == [2, 7]
    with pytest.raises(ValueError, match="one_step"):
        make_awkward_batch("easy")


def test_endings_and_start_steps():
    batch = make_trajectory_batch(
        [2, 1, 2, 1], ["terminal", TIMEOUT, "fragment", "fragment"], start_steps=[0, 0, 3, 0]
    )
    assert batch.step_types.tolist() == [FIRST, TERMINAL, TIMEOUT, MID, MID, FIRST]


@pytest.mark.parametrize(
    ("options", "lengths", "rewards"),
    [
        ({"rewards": [[1, 2], [3]]}, [2, 1], [1, 2, 3]),
        ({"rewards": [1, 2, 3]}, [3], [1, 2, 3]),
        ({"rewards": [1, 2, 3], "lengths": [1, 2]}, [1, 2], [1, 2, 3]),
        ({"rewards": 2, "lengths": [2]}, [2], [2, 2]),
        ({"rewards": np.eye(2)}, [2], [[1, 0], [0, 1]]),
    ],
)
def test_rewards(options, lengths, rewards):
    batch = make_trajectory_batch(**options)
    assert (batch.lengths.tolist(), batch.rewards.tolist()) == (lengths, rewards)


def test_tasks():
    assert make_trajectory_batch([2, 1], tasks=[4, 7]).env_infos["task_id"].tolist() == [4, 4, 7]
    assert make_trajectory_batch([1, 1], tasks="up").env_infos["task_name"].tolist() == ["up"] * 2


def test_history_is_blank_before_an_episode_starts():
    history = make_trajectory_batch([2, 2], start_steps=[0, 1], frame_stack=3).history
    assert history["observations"].any((2, 3, 4)).tolist() == [[False, False], [False, True]]
    assert (history["reward"] != 0).tolist() == [False, True]


def test_the_seed_decides():
    assert make_trajectory_batch(seed=1) == make_trajectory_batch(seed=1)
    assert make_trajectory_batch(seed=1) != make_trajectory_batch(seed=2)


def test_the_callers_arrays_stay_writable():
    column = np.zeros(2)
    batch = make_trajectory_batch([2], env_infos={"a": column})
    column[0] = 1
    assert batch.env_infos["a"][0] == 0


def test_a_space_without_bounds():
    batch = make_trajectory_batch([3], env_spec=make_env_spec(Text(5)))
    assert all(map(Text(5).contains, batch.observations.tolist()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"endings": "done"}, "An ending must be"),
        ({"endings": True}, "An ending must be"),
        ({"endings": ["terminal"] * 3}, "each of the 2 trajectories, but got 3"),
        ({"tasks": [1, "a"]}, "all integers or all strings"),
        ({"rewards": [[1], [2, 3]]}, r"lists of lengths \[1, 2\]"),
        ({"start_steps": -1}, "start_steps must be"),
        ({"env_spec": "CartPole-v1"}, "must be a trajkit.EnvSpec"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_traj_data([2, 1], **options)


class TestWithAnotherSpec:
    @pytest.fixture
    def env_spec(self):
        return make_env_spec(Box(0, 1, (7,)), Discrete(3), 6)

    def test_the_fixtures_follow(self, trajectory_batch, make_trajectory_batch, timestep_data):
        assert trajectory_batch.lengths.max() == 6
        assert make_trajectory_batch([2]).observations.shape == (2, 7)
        assert timestep_data["observations"].shape[1:] == (7,)
        assert make_trajectory_batch([2], env_spec=make_env_spec()).actions.shape == (2, 2)


def test_prev_action_follows_the_caller_s_actions_and_history():
    options = {"env_spec": make_env_spec(None, Discrete(9)), "actions": [4, 5, 6]}
    batch = make_trajectory_batch([2, 1], **options)
    assert batch.agent_infos["prev_action"].tolist() == [0, 4, 0]
    history = {"action": np.array([7, 8])}
    batch = make_trajectory_batch([2, 1], start_steps=3, history=history, **options)
    assert batch.agent_infos["prev_action"].tolist() == [7, 4, 8]
