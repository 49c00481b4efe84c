"""Unknown final observations and mappings of agents. Never write the files in format_2/ again."""

import shutil
import struct

import numpy as np
import pytest

from tests.io.helpers import assert_identical, objects, split_file
from tests.io.test_format_1 import FILES as FORMAT_1
from tests.io.test_format_1 import stored_batch
from tests.stored import V0_2
from trajkit import TimeStepBatch, load, save
from trajkit.cli import main
from trajkit.data import _columns as columns
from trajkit.io import Dataset, FormatError
from trajkit.testing import make_sampler, make_trajectory_batch

FILES = V0_2 / "format_2"


def unknown_batch():
    """The fragment's final observation is lost."""
    batch = stored_batch()
    last = columns.map_leaves(lambda leaf: leaf * (leaf < 5), batch.last_observations)
    last["pair"][0][1] = 0
    return batch.replace(last_observations=last, last_observation_known=np.array([True, False]))


def agents():
    infos = {"game_id": np.array([4, 4])}
    return {"red/名": stored_batch().replace(episode_infos=infos), 7: unknown_batch()}


def version_of(path):
    return struct.unpack_from("<I", path.read_bytes(), 8)[0]


@pytest.mark.parametrize("mmap", [False, True])
def test_the_committed_files(mmap):
    assert_identical(load(FILES / "unknown.traj", mmap), unknown_batch())
    assert_identical(load(FILES / "agents.traj", mmap), agents())
    assert_identical(
        list(Dataset(FILES / "dataset.traj").batches()), [stored_batch(), unknown_batch()]
    )


def test_what_needs_nothing_new_is_written_as_version_0_1_wrote_it(path):
    save(stored_batch().replace(last_observation_known=np.ones(2, bool)), path)
    assert path.read_bytes() == (FORMAT_1 / "batch.traj").read_bytes()
    for content in (unknown_batch(), agents()):
        save(content, path)
        assert version_of(path) == 2
        assert_identical(load(path), content)


def test_a_sampler_s_provenance_is_kept_where_version_0_1_can_read_the_file(path):
    with make_sampler(lambda seen: np.zeros(len(seen), int), "CartPole-v1") as sampler:
        batch = sampler.obtain_samples(0, 20, None)
    Dataset(path, "a").append(batch)
    assert columns.equal(Dataset(path)[1].provenance, batch[1].provenance)
    save(batch, path)
    assert columns.equal(load(path).provenance, batch.provenance)
    assert version_of(path) == 1
    ((header, _),) = split_file(path.read_bytes())
    written = dict(dict(header["content"]["dict"])["provenance"]["dict"])
    assert written.keys() == stored_batch().provenance.keys()


def test_a_dataset_becomes_format_2_only_when_it_must(path):
    shutil.copyfile(FORMAT_1 / "dataset.traj", path)
    dataset = Dataset(path, "a")
    for batch, version in [(stored_batch(), 1), (unknown_batch(), 2), (stored_batch(), 2)]:
        dataset.append(batch)
        assert version_of(path) == version
    assert np.flatnonzero(~Dataset(path)[:].last_observation_known).tolist() == [6]
    assert dataset[[6, 0, 5]].last_observation_known.tolist() == [False, True, True]


@pytest.mark.parametrize("max_bytes", [1, 10**6])
def test_minibatches_leave_out_steps_that_would_bootstrap_from_an_unknown_observation(
    path, max_bytes
):
    batch = make_trajectory_batch([2, 3, 1, 2], ["terminal", "timeout", "timeout", "timeout"])
    batch = batch.replace(last_observation_known=np.array([False, False, False, True]))
    dataset = Dataset(path, "a")
    dataset.append(batch)
    dataset.append(batch[2])
    rows, steps = zip(*dataset.minibatches(4, 0, max_bytes=max_bytes))
    rows = np.concatenate(rows)
    assert sorted(rows) == [0, 1, 2, 3, 6, 7]
    assert TimeStepBatch.concatenate(*steps).rewards.tolist() == batch.rewards[rows].tolist()


def test_inspect_shows_each_agent(capsys, path):
    assert main(["inspect", str(FILES / "agents.traj")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    wanted = ["agent red/名", "steps 5", "games 1", "agent 7", "steps 5"]
    assert [line for line in lines if line in wanted] == wanted
    assert "batches by agent" in lines[0]
    assert "1 lack their final observation" in lines

    data = bytearray((FILES / "agents.traj").read_bytes())
    data[data.rindex(np.array([1.0, 2, 4]).tobytes()) - 60] ^= 1  # in the last agent's arrays
    path.write_bytes(data)
    assert main(["inspect", str(path)]) == 2
    with pytest.raises(FormatError, match="is damaged"):
        load(path)


def test_a_mapping_that_cannot_be_saved_names_the_agent(path):
    batch = make_trajectory_batch([1])
    with pytest.raises(TypeError, match="got a list under the key 'b'"):
        save({"a": batch, "b": [batch]}, path)
    with pytest.raises(ValueError, match=r"batch of 'b'.*env_infos\['handle'\]"):
        save({"a": batch, "b": batch.replace(env_infos={"handle": objects(print)})}, path)
    assert not path.exists()
    save({}, path)
    assert load(path) == {}
