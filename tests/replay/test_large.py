"""Buffers in a directory, datasets, and pickles: nothing large is held in memory twice."""

import errno
import functools
import gc
import os
import pickle
import resource
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from tests.replay.builders import SPEC, counted, every_step
from trajkit import EnvSpec, TrajectoryBatch, load, load_checkpoint, save, save_checkpoint
from trajkit.data import _columns as columns
from trajkit.io import Dataset, FormatError
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer
from trajkit.testing import make_trajectory_batch

FRAMES = EnvSpec(spaces.Box(0, 255, (100, 100), np.uint8), spaces.Discrete(4))
MEGABYTE = 10**6  # a batch of 100 frames


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("trajkit.data._nested._CHUNK_BYTES", MEGABYTE // 4)


def frames(seed, **fields):
    return make_trajectory_batch([5] * 20, "timeout", FRAMES, seed=seed, provenance=True, **fields)


def peak_of(work):
    """Mapped files are not counted."""
    tracemalloc.start()
    try:
        result = work()
        return tracemalloc.get_traced_memory()[1], result
    finally:
        tracemalloc.stop()


def large(**options):
    """20 MB, wrapped around, with some of its observations in the pool's spare block."""
    buffer = PrioritizedReplayBuffer(FRAMES, 1700, n_step=2, frame_stack=2, seed=0, **options)
    batch = frames(0)
    for _ in range(20):
        buffer.add(batch)
    buffer.update_priorities(buffer.sample(50).indices, np.arange(50))
    return buffer


def future_of(buffer):
    buffer.add(frames(1))
    return vars(buffer.sample(20)), vars(buffer.sample_sequences(3, 4))


@pytest.mark.parametrize("place", ["memory", "directory", "device"])
def test_pickling_out_of_band_copies_nothing_and_carries_everything(place, tmp_path):
    options = {"memory": {}, "directory": {"directory": tmp_path}, "device": {"device": "cpu"}}
    buffer, parts = large(**options[place]), []
    peak, data = peak_of(functools.partial(pickle.dumps, buffer, 5, buffer_callback=parts.append))
    assert peak < 0.2 * MEGABYTE
    parts = [bytes(part.raw()) for part in parts]
    assert 20 * MEGABYTE < sum(map(len, parts)) < 22 * MEGABYTE
    store, expected = buffer._store, columns.fetch(future_of(buffer))
    assert buffer._store is store  # the parts were dropped, so adding copied nothing
    del buffer, store
    assert not os.listdir(tmp_path)
    twin = pickle.loads(data, buffers=parts)
    assert twin.directory == (str(tmp_path) if place == "directory" else None)
    assert columns.equal(columns.fetch(future_of(twin)), expected)


@pytest.mark.parametrize("place", ["memory", "directory", "device"])
def test_a_pickles_buffers_do_not_change_when_the_replay_buffer_does(place, tmp_path):
    options = {"memory": {}, "directory": {"directory": tmp_path}, "device": {"device": "cpu"}}
    buffer, parts = ReplayBuffer(SPEC, 2, agent_infos=["state"], **options[place]), []
    buffer.add(counted([1, 2, 3], agent_infos={"state": np.zeros(2)}))
    for change in (
        lambda: buffer.update_agent_infos([0], {"state": [9]}),
        lambda: buffer.add(counted([7, 8, 9], agent_infos={"state": np.ones(2)})),
    ):
        parts.clear()
        before, data = buffer._contents(), pickle.dumps(buffer, 5, buffer_callback=parts.append)
        change()
        assert columns.equal(pickle.loads(data, buffers=parts)._contents(), before)
    assert every_step(buffer).observations.tolist() == [7, 8]


@pytest.mark.usefixtures("small_chunks")
def test_a_buffer_in_a_directory_fills_widens_saves_and_loads_in_little_memory(tmp_path):
    plain = large(agent_infos=["state"])
    batches = [frames(2, agent_infos={"state": np.ones((100, 1000), dtype)}) for dtype in "fd"]

    def live():
        buffer = large(agent_infos=["state"], directory=tmp_path / "new" / "folder")
        for batch in batches:
            buffer.add(batch)
        save(buffer, tmp_path / "saved")
        parts = []
        return pickle.loads(pickle.dumps(buffer, 5, buffer_callback=parts.append), buffers=parts)

    for batch in batches:
        plain.add(batch)
    save(plain, tmp_path / "plain")
    peak, buffer = peak_of(live)
    assert peak < 6 * MEGABYTE  # of 34
    assert (tmp_path / "saved").read_bytes() == (tmp_path / "plain").read_bytes()
    expected = future_of(plain)
    assert columns.equal(future_of(buffer), expected)
    assert columns.equal(future_of(load(tmp_path / "saved")), expected)


@pytest.mark.slow
def test_awkward_columns_are_the_same_in_a_directory(any_trajectory_batch, tmp_path):
    batch = any_trajectory_batch
    options = {"env_infos": [key for key in batch.env_infos if key[0] != "_"], "seed": 0}
    buffers = [
        ReplayBuffer(batch.env_spec, 7, directory=path, **options) for path in (None, tmp_path)
    ]
    for buffer in buffers:
        for piece in [*batch.split()[:3], batch]:
            buffer.add(piece)
    assert columns.equal(*[vars(buffer.sample(9)) for buffer in buffers])


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_process_that_is_ended_leaves_no_files(ending, tmp_path):
    program = (
        "import os, sys, trajkit.replay, trajkit.testing\n"
        "spec = trajkit.testing.make_env_spec()\n"
        "buffer = trajkit.replay.ReplayBuffer(spec, 5, directory=sys.argv[1])\n"
        f"os.kill(os.getpid(), {ending})"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -ending
    assert os.listdir(tmp_path) == []


def test_the_folder_of_a_run_that_was_moved_is_not_made_again(tmp_path):
    buffer = ReplayBuffer(SPEC, 5, directory=tmp_path / "run" / "replay", seed=0)
    (tmp_path / "run").rename(tmp_path / "moved")
    buffer.add(counted([1, 2, 3]))
    save_checkpoint(tmp_path / "moved" / "checkpoint", buffer=buffer)
    with pytest.warns(UserWarning, match=f"replay, and is loaded into {tmp_path} instead"):
        loaded = load_checkpoint(tmp_path / "moved" / "checkpoint")["buffer"]
    assert os.listdir(tmp_path) == ["moved"]
    assert loaded.directory == str(tmp_path)
    assert columns.equal(vars(loaded.sample(9)), vars(buffer.sample(9)))


def test_a_disk_that_is_too_small_shows_when_the_buffer_is_made(tmp_path):
    with pytest.raises(OSError, match=r"10,000,000,000,000 steps needs .* the disk has") as caught:
        ReplayBuffer(FRAMES, 10**13, directory=tmp_path)
    assert (caught.value.errno, os.listdir(tmp_path)) == (errno.ENOSPC, [])
    with pytest.raises(ValueError, match="directory must be a path, but got True"):
        ReplayBuffer(SPEC, 5, directory=True)


@pytest.mark.parametrize("stage", ["first batch", "more endings", "new info"])
def test_a_disk_that_fills_up_changes_nothing(stage, tmp_path):
    """A limit on the size of files makes the system refuse as it does when the disk is full."""
    buffer = ReplayBuffer(FRAMES, 100, agent_infos=["state"], directory=tmp_path, seed=0)
    if stage != "first batch":
        buffer.add(frames(0)[:2])
    batch = (
        frames(1, agent_infos={"state": np.ones((100, 999))})[:2] if "info" in stage else frames(1)
    )
    before, files = buffer._contents(), set(os.listdir(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Cannot make a file of .* replay buffer.*{tmp_path}"):
            buffer.add(batch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    gc.collect()
    assert set(os.listdir(tmp_path)) == files
    assert columns.equal(buffer._contents(), before)
    buffer.add(batch)
    assert buffer.total_steps == before["total_steps"] + batch.n_steps


def test_a_pickle_whose_directory_cannot_be_made_loads_into_memory(tmp_path):
    data = pickle.dumps(ReplayBuffer(SPEC, 5, directory=tmp_path / "job"))
    (tmp_path / "job").rmdir()
    (tmp_path / "job").touch()
    with pytest.warns(UserWarning, match="job, and is loaded into memory"):
        assert pickle.loads(data).directory is None


@pytest.mark.usefixtures("small_chunks")
def test_a_dataset_is_added_as_its_batches_would_be_in_little_memory(tmp_path):
    fragments = make_trajectory_batch([6], "timeout", FRAMES, provenance=True).chunk(2).split()
    batches = [
        TrajectoryBatch.concatenate(*[frames(0)] * 10),
        *fragments,
        frames(1).replace(provenance=None),
    ]
    dataset = Dataset(tmp_path / "data", "a")
    whole, streamed = (ReplayBuffer(FRAMES, 300, n_step=4, seed=0) for _ in range(2))
    streamed.add(dataset)
    assert len(streamed) == 0
    for batch in batches:
        dataset.append(batch)
        whole.add(batch)
    assert peak_of(lambda: streamed.add(dataset))[0] < 6 * MEGABYTE  # 4 for the buffer, of 13
    assert columns.equal(vars(streamed.sample(500)), vars(whole.sample(500)))


def test_a_dataset_that_is_damaged_near_its_end_or_of_other_spaces_changes_nothing(tmp_path):
    dataset, buffer = Dataset(tmp_path / "data", "a"), ReplayBuffer(FRAMES, 300)
    for seed in range(3):
        dataset.append(frames(seed))
    with pytest.raises(ValueError, match="must have the spaces of the buffer's"):
        ReplayBuffer(SPEC, 5).add(dataset)
    with open(dataset.path, "r+b") as file:
        file.seek(-MEGABYTE // 2, os.SEEK_END)
        file.write(b"damage")
    with pytest.raises(FormatError, match="is damaged"):
        buffer.add(dataset)
    assert len(buffer) == 0
