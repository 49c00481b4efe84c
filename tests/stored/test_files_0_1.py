"""What a run of version 0.1 left on disk is read whole, and today's run goes on with it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.stored import V0_1
from tests.stored.v0_1.files.write import fragments, log_row
from trajkit import TrajectoryBatch, load
from trajkit.cli import main
from trajkit.io import Dataset, from_minari
from trajkit.performance import EpisodeTracker, aggregate, log_to, read_log
from trajkit.replay import ReplayBuffer
from trajkit.testing import assert_batches_equal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def files(tmp_path):
    return Path(shutil.copytree(V0_1 / "files", tmp_path / "run"))


def test_the_log_is_read(files):
    log = read_log(files)
    header = (files / "progress.csv").read_text(encoding="utf-8").partition("\n")[0]
    assert list(log) == header.split(",")
    assert log["Evaluation/AverageReturn"].tolist() == [0, 140, 280]
    assert log["Evaluation/AverageDiscountedReturn"].tolist() == [0, 51.25, 102.5]
    assert log["Evaluation/SuccessRate"].tolist() == [1, 1, 1]
    assert log["Note"].tolist() == ["", '=a, "é"\nb', ""]
    np.testing.assert_array_equal(log["Loss"], [np.nan, np.nan, 0.25])


def test_the_log_is_plotted(files):
    curve = aggregate([files], "AverageReturn")
    assert (curve.x.tolist(), curve.center.tolist()) == ([4, 8, 12], [0, 140, 280])
    assert main(["plot", str(files), "-o", str(files / "plot.svg")]) == 0
    assert "AverageReturn" in (files / "plot.svg").read_text(encoding="utf-8")


def test_the_log_goes_on_in_its_own_columns(files):
    before = (files / "progress.csv").read_bytes()
    with log_to(files, console=False) as write_row:
        log_row(write_row, 3, Loss=0.125)
    assert (files / "progress.csv").read_bytes().startswith(before)
    log = read_log(files)
    assert log["Evaluation/AverageReturn"].tolist() == [0, 140, 280, 420]
    assert log["Loss"][2:].tolist() == [0.25, 0.125]


def test_the_dataset_takes_a_batch_from_today_s_sampler(files):
    Dataset(files / "dataset.traj", "a").append(fragments()[2])
    dataset = Dataset(files / "dataset.traj")
    for batch in (dataset[:], TrajectoryBatch.concatenate(*dataset.batches())):
        assert batch.observations.tolist() == [1, 2, 3, 4, 1, 2, 3, 4, 1]
        assert batch.last_observations.tolist() == [4, 5, 3, 5, 2]
        assert batch.actions.tolist() == [1, 0, 1, 0, 1, 0, 1, 0, 1]
        assert batch.agent_infos["value"].tolist() == [0.5, 1, 1.5, 2] * 2 + [0.5]
        assert batch.env_infos["success"].tolist() == [False, False, False, True] * 2 + [False]
        assert batch.provenance["episode_id"].tolist() == [0, 0, 4, 4, 8]
        assert batch.last_observation_known.all()
    # The second episode began under 0.1, and ends today.
    tracker = EpisodeTracker(0.5)
    assert [tracker.update(batch).returns.tolist() for batch in dataset.batches()] == [
        [],
        [140],
        [140],
    ]


def test_the_replay_buffer_goes_on_with_its_open_episode(files):
    buffer = load(files / "replay.traj")
    assert type(buffer) is ReplayBuffer
    assert buffer.sample(8).indices.tolist() == [5, 3, 3, 1, 1, 0, 0, 0]
    buffer.add(with_provenance_of_0_1(fragments()[2]))  # as a worker that 0.1 pickled gives it
    sample = buffer.sample(200)
    ids, rows = np.unique(sample.indices, return_index=True)
    assert ids.tolist() == [2, 3, 4, 5, 6, 7, 8]
    stacks = [[2, 3], [3, 4], [0, 1], [1, 2], [2, 3], [3, 4], [0, 1]]
    assert sample.observations[rows].tolist() == stacks
    assert sample.rewards[rows].tolist() == [65, 50, 35, 50, 65, 50, 20]
    assert sample.discounts[rows].tolist() == [0, 0, 0.25, 0.25, 0, 0, 0.5]
    assert sample.agent_infos["value"][rows].tolist() == [1.5, 2, 0.5, 1, 1.5, 2, 0.5]


def test_the_minari_dataset_has_each_info_where_it_was(files, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(files))
    batch = from_minari("minari-v0")
    assert batch.next_observations.tolist() == [2, 3, 4, 5]
    assert batch.rewards.tolist() == [20, 30, 40, 50]
    infos = batch.env_infos, batch.agent_infos, batch.episode_infos
    assert [{key: column.tolist() for key, column in each.items()} for each in infos] == [
        {"success": [False, False, False, True]},
        {"value": [0.5, 1, 1.5, 2]},
        {"level": [7]},
    ]


def with_provenance_of_0_1(batch):
    keys = "episode_id", "start_step", "lane", "policy_version"
    return batch.replace(provenance={key: batch.provenance[key] for key in keys})


@pytest.mark.parametrize("changed", [0, 1, 2])
def test_a_tracker_joins_fragments_of_which_only_some_name_their_stream(changed):
    batches, tracker = fragments(), EpisodeTracker(1)
    batches[changed] = with_provenance_of_0_1(batches[changed])
    assert [tracker.update(batch).returns.tolist() for batch in batches] == [[], [140], [140]]


def test_a_sampler_s_batch_equals_one_with_the_provenance_of_0_1():
    batch = fragments()[1]
    old = with_provenance_of_0_1(batch)
    assert_batches_equal(batch, old, provenance=True)
    assert_batches_equal(old, batch, provenance=True)
    for other, key in [(old, "lane"), (batch, "stream_id")]:
        other = other.replace(provenance={**other.provenance, key: other.provenance[key] + 1})
        with pytest.raises(AssertionError, match=key):
            assert_batches_equal(batch, other, provenance=True)
    with pytest.raises(AssertionError, match="provenance"):
        assert_batches_equal(batch, batch.replace(provenance=None), provenance=True)
