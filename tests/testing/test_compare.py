"""assert_batches_equal."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trajkit import TimeStepBatch, TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.testing import (
    assert_batches_equal,
    make_env_spec,
    make_traj_data,
    make_trajectory_batch,
)
from trajkit.testing.strategies import trajectory_batches

LENGTHS = [2, 3]


def fails(text):
    return pytest.raises(AssertionError, match=re.escape(text))


@pytest.mark.parametrize(
    ("path", "index", "message"),
    [
        (["rewards"], 2, "rewards at trajectory 1, step 0: got 9.0"),
        (["actions"], (1, 1), "actions at trajectory 0, step 1, element [1]: got 9"),
        (["last_observations"], 1, "last_observations at trajectory 1, element [0, 0, 0]"),
        (["env_infos", "foo"], np.s_[3:], "['foo'] at trajectory 1, step 1: got 9, expected 3 (2"),
    ],
)
def test_names_the_field_trajectory_and_step(path, index, message):
    column = data = make_traj_data(LENGTHS)
    for key in path:
        column = column[key]
    column[index] = 9
    with fails(message):
        assert_batches_equal(TrajectoryBatch(**data), make_trajectory_batch(LENGTHS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": [3, 2]}, "lengths at trajectory 0: got 3, expected 2"),
        ({"lengths": [5]}, "got 1 trajectories, expected 2"),
        ({"endings": "timeout"}, "step_types at trajectory 0, step 1: got TIMEOUT, expected TERM"),
        ({"tasks": 1}, "env_infos: got the keys ['foo', 'goal', 'task_id']"),
        ({"rewards": np.ones((5, 2))}, "rewards: got shape (5, 2), expected shape (5,)"),
        ({"env_spec": make_env_spec(max_episode_length=9)}, "env_spec: got"),
    ],
)
def test_other_differences(options, message):
    with fails(message):
        assert_batches_equal(
            make_trajectory_batch(**{"lengths": LENGTHS, **options}), make_trajectory_batch(LENGTHS)
        )


def test_tolerance_dtypes_and_provenance_are_asked_for():
    batch = make_trajectory_batch(rewards=[1, 2], lanes=0)
    near = batch.replace(rewards=batch.rewards + 1e-4)
    assert_batches_equal(near, batch, atol=1e-3)
    assert_batches_equal(near, batch, rtol=1e-3)
    with fails("rewards at"):
        assert_batches_equal(near, batch, atol=1e-5)
    for other, option, message in (
        (batch.replace(rewards=batch.rewards.astype("f4")), "dtypes", "got dtype float32"),
        (make_trajectory_batch(rewards=[1, 2], lanes=1), "provenance", "provenance['lane']"),
    ):
        assert_batches_equal(other, batch)
        with fails(message):
            assert_batches_equal(other, batch, **{option: True})


def test_time_step_batches():
    batch = make_trajectory_batch(rewards=[1, 2])
    steps = TimeStepBatch.from_trajectory_batch(batch)
    other = TimeStepBatch.from_trajectory_batch(make_trajectory_batch(rewards=[1, 3]))
    with fails("rewards at step 1: got 3.0, expected 2.0"):
        assert_batches_equal(other, steps)
    with fails("got a TimeStepBatch, expected a TrajectoryBatch"):
        assert_batches_equal(steps, batch)
    with pytest.raises(TypeError, match="not dict"):
        assert_batches_equal(batch, {})


@given(trajectory_batches(), st.data())
def test_agrees_with_equality(batch, data):
    field = data.draw(st.sampled_from(["observations", "actions", "env_infos", "episode_infos"]))
    backwards = columns.take(getattr(batch, field), np.s_[::-1])
    other = batch.replace(**{field: backwards}, history=batch.history)
    if other == batch:
        assert_batches_equal(other, batch)
    else:
        with fails(field):
            assert_batches_equal(other, batch)
