"""Infos lose nothing, whether they come as rows or as columns to be joined."""

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from tests.data import naive
from trajkit import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.testing import make_trajectory_batch

SPEC = EnvSpec(Discrete(9), Discrete(2))


def from_rows(rows):
    zeros = np.zeros(len(rows), int)
    path = {"observations": [0, *zeros], "actions": zeros, "rewards": zeros, "dones": zeros}
    return TrajectoryBatch.from_trajectory_list(SPEC, [{**path, "env_infos": rows}])


def from_batches(rows):
    return TrajectoryBatch.concatenate(*[from_rows([row]) for row in rows])


def from_steps(rows):
    steps = [TimeStepBatch.from_trajectory_batch(from_rows([row])) for row in rows]
    return TimeStepBatch.concatenate(*steps)


def read_back(batch):
    rows = range(len(batch.rewards))
    return [naive.unmasked(naive.plain(naive.row(batch.env_infos, row))) for row in rows]


@pytest.fixture(params=[from_rows, from_batches, from_steps])
def record(request):
    return lambda *rows: request.param(list(rows)).env_infos


def test_a_key_on_one_step_is_kept_with_its_mask(record):
    infos = record({}, {}, {"bonus": 5}, {})
    assert naive.plain(infos) == {"bonus": [0, 0, 5, 0], "_bonus": [False, False, True, False]}
    assert infos["_bonus"].dtype == bool


def test_a_key_on_every_step_has_no_mask(record):
    assert list(record({"a": 1, "b": 2}, {"b": 3, "a": 4})) == ["a", "b"]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0, 0.7], np.float64),
        ([True, 3], np.int64),
        ([True, False], bool),
        ([np.float32(0.5), np.float32(2)], np.float32),
        ([np.uint8(200), np.int8(-5)], np.int16),
        (["a", "a much longer string"], "<U20"),
        ([np.zeros(2, np.uint8), np.ones(2, np.uint8)], np.uint8),
        ([[1, 2], [3, 4.5]], np.float64),
        ([[1], [2, 3]], object),
        ([1, "1"], object),
        ([None, 2], object),
        ([{"x": 1}, 2], object),
        ([[1, "a"], [2, "b"]], object),
        ([2**53 + 1, 0.5], object),
        ([-(2**63), 0.5, -(2**63) + 1], object),
        ([[2**53 + 1, 0.5], [1, 2]], object),
        ([2**70, 1], object),
        ([2**63 + 1, -1], object),
        (["end\0", "b"], object),
        ([b"end\0", b"b"], object),
        ([{1, 2}, range(3)], object),
    ],
    ids=repr,
)
def test_values_come_back_exactly(record, values, dtype):
    column = record(*[{"key": value} for value in values])["key"]
    assert column.dtype == dtype
    assert naive.plain(column) == naive.plain(values)


def test_nested_dicts_stay_nested_with_masks_at_each_level(record):
    infos = record({"task": {"goal": 1.5}}, {}, {"task": {"goal": 2.5, "hard": True}})
    assert infos["task"]["goal"].tolist() == [1.5, 0, 2.5]
    assert infos["task"]["_hard"].tolist() == [False, False, True]
    assert infos["_task"].tolist() == [True, False, True]


def test_masks_survive_another_concatenation():
    parts = from_rows([{"a": 1}, {}]), from_rows([{"a": 2}]), from_rows([{"b": "x"}])
    assert naive.plain(TrajectoryBatch.concatenate(*parts).env_infos) == {
        "a": [1, 0, 2, 0],
        "_a": [True, False, True, False],
        "b": ["", "", "", "x"],
        "_b": [False, False, False, True],
    }


def test_a_mask_never_overwrites_an_info(record):
    with pytest.raises(ValueError, match="'_a' is needed for its mask"):
        record({"a": 1, "_a": 0.5}, {"_a": 0.25})


def test_what_is_recorded_is_a_snapshot():
    rows = [{"task": {"at": np.zeros(2)}, "trail": [1]}, {"task": {"at": np.ones(2)}, "trail": []}]
    batch, expected = from_rows(rows), naive.plain(rows)
    rows[0]["task"]["at"] += 5
    rows[0]["trail"].append(2)
    assert read_back(batch) == expected


def test_tuples_of_columns_join_without_turning_numbers_into_text():
    parts = [
        make_trajectory_batch([1], env_infos={"pair": (np.array([first]), np.array([2]))})
        for first in (1, "x")
    ]
    assert read_back(TrajectoryBatch.concatenate(*parts)) == [{"pair": (1, 2)}, {"pair": ("x", 2)}]


def test_reset_and_step_infos_survive_split_concatenate_and_pad():
    batch = make_trajectory_batch(
        [2, 1],
        episode_infos={"a": np.array([7, 8])},
        env_infos={"b": np.array([1, 2, 3]), "task": {"goal": np.full(3, 1.5)}},
    )
    padded = TrajectoryBatch.concatenate(*batch.split()).to_padded()
    assert naive.plain(padded.episode_infos) == {"a": [7, 8]}
    assert naive.plain(padded.env_infos) == {
        "b": [[1, 2], [3, 0]],
        "task": {"goal": [[1.5, 1.5], [1.5, 0]]},
    }


KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)


@pytest.mark.slow
@given(st.lists(st.lists(st.dictionaries(KEYS, VALUES), min_size=1, max_size=3), min_size=1))
def test_any_rows_come_back_however_they_are_grouped(groups):
    rows = [row for group in groups for row in group]
    assert read_back(from_rows(rows)) == rows
    assert read_back(TrajectoryBatch.concatenate(*map(from_rows, groups))) == rows
