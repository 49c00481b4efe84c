"""`TrajectoryBatch.to_dataframe`."""

import sys

import numpy as np
import pytest

from tests.text.parts import play
from tests.view.pages import filmed, make_batch
from trajkit import StepType, TrajectoryBatch
from trajkit.testing import AWKWARD_CASES, make_awkward_batch, make_fragments

pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error:::trajkit.data._dataframe")


def test_a_row_for_each_step_and_flat_names():
    batch = make_batch(
        endings=["terminal", "timeout"],
        rewards=[[1, 2, 3], [4]],
        env_infos={"arm": {"at": np.arange(8).reshape(4, 2)}},
        episode_infos={"level": np.array(["a", "b"])},
    )
    assert batch.to_dataframe().to_dict("list") == {
        "episode": [0, 0, 0, 1],
        "step": [0, 1, 2, 0],
        "step_type": ["FIRST", "MID", "TERMINAL", "TIMEOUT"],
        "trajectory": [0, 0, 0, 1],
        "rewards": [1, 2, 3, 4],
        "actions": batch.actions.tolist(),
        "observations.0": batch.observations[:, 0].tolist(),
        "observations.1": batch.observations[:, 1].tolist(),
        "env_infos.arm.at.0": [0, 2, 4, 6],
        "env_infos.arm.at.1": [1, 3, 5, 7],
        "episode_infos.level": ["a", "a", "a", "b"],
    }


def test_fragments_share_their_episode_and_count_its_steps():
    batch = TrajectoryBatch.concatenate(*make_fragments(make_batch([7, 2, 6, 1]), ticks=3))
    joined, episodes = batch.join_fragments(), batch.to_dataframe().groupby("episode")
    np.testing.assert_allclose(episodes["rewards"].sum(), joined.returns)
    assert episodes["step"].agg(list).tolist() == [list(range(each)) for each in joined.lengths]


def test_an_absent_info_is_missing_and_integers_stay_exact():
    infos = {"id": np.array([2**60 + 1, 0]), "_id": np.array([True, False])}
    frame = make_batch([2], env_infos=infos).to_dataframe()
    assert frame["env_infos.id"].isna().tolist() == [False, True]
    assert int(frame["env_infos.id"][0]) == 2**60 + 1 and "env_infos._id" not in frame


def test_keys_that_flatten_alike_are_both_kept():
    infos = {"a.b": np.array([1]), "a": {"b": np.array([2])}}
    frame = make_batch([1], env_infos=infos).to_dataframe()
    assert frame.filter(like="env_infos").to_numpy().tolist() == [[1, 2]]


def test_frames_and_tokens_are_cells():
    frames = np.arange(2 * 600).reshape(2, 20, 30)
    cells = make_batch([2], env_infos={"eye": frames}).to_dataframe()["env_infos.eye"]
    np.testing.assert_array_equal(np.stack(cells), frames)
    batch = play()
    frame = batch.to_dataframe()
    assert frame["actions"].tolist() == batch.actions.tolist()
    np.testing.assert_equal(list(frame["agent_infos.tokens"]), list(batch.agent_infos["tokens"]))


def test_changing_the_table_leaves_the_batch():
    batch = filmed(2)
    frame = batch.to_dataframe()
    frame.loc[0, "rewards"] = 99
    assert batch.rewards.tolist() == [0, 10]


@pytest.mark.parametrize("case", AWKWARD_CASES)
def test_awkward_batches(case):
    batch = make_awkward_batch(case)
    frame = batch.to_dataframe()
    assert frame["step_type"].tolist() == [StepType(each).name for each in batch.step_types]


def test_without_pandas_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"\[pandas\]"):
        make_batch([1]).to_dataframe()
