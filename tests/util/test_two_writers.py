"""Two processes that write to one path."""

import errno
import multiprocessing
import os

import numpy as np
import portalocker
import pytest

import trajkit
from trajkit._util.files import atomic_directory, atomic_write
from trajkit.io import Dataset
from trajkit.testing import make_trajectory_batch


@pytest.fixture(params=["missing", "local to a machine"])
def blind(request, monkeypatch):
    """Locks that do not show one writer to the next."""

    def flock(file, operation):
        if request.param == "missing":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(portalocker.portalocker, "LOCKER", flock)
    if request.param != "missing":
        monkeypatch.setattr("platform.node", iter("abc").__next__)


def test_a_writer_that_no_lock_shows_is_spared(blind, tmp_path):
    with atomic_write(tmp_path / "data") as slow:
        with atomic_write(tmp_path / "data") as quick:
            quick.write(b"quick")
        slow.write(b"slow")
    assert (tmp_path / "data").read_bytes() == b"slow"


def test_what_it_left_long_ago_is_removed(blind, tmp_path):
    with atomic_write(tmp_path / "data"):
        (temporary,) = tmp_path.iterdir()
    temporary.touch()
    os.utime(temporary, (0, 0))
    with atomic_write(tmp_path / "data"):
        assert not temporary.exists()


def test_of_two_directories_the_first_is_kept(tmp_path):
    def build(name):
        with atomic_directory(tmp_path / "data", build_in=tmp_path) as building:
            os.mkdir(os.path.join(building, name))
            if name == "slow":
                build("quick")

    with pytest.raises(FileExistsError, match=r"Another process made .*data first"):
        build("slow")
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "data")) == (["data"], ["quick"])


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "size"), [("00", "1"), ("01", "2"), ("00", "2")])
def test_saves_at_the_same_time_leave_whole_files(tmp_path, ranks, size):
    def write(number, rank):
        os.environ.update(RANK=rank, WORLD_SIZE=size)
        batch = make_trajectory_batch(rewards=[np.full(5_000, number)])
        barrier.wait()
        for _ in range(20):
            Dataset(tmp_path / "dataset", "a").append(batch)
            trajkit.save(batch, tmp_path / "batch")
            trajkit.save_checkpoint(tmp_path / "checkpoint", batch=batch)
            saved = trajkit.load_checkpoint(tmp_path / "checkpoint")["batch"]
            for each in saved, trajkit.load(tmp_path / "batch"):
                assert len(set(each.rewards)) == 1

    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    writers = [context.Process(target=write, args=each) for each in enumerate(ranks)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert sorted(each.rewards[0] for each in Dataset(tmp_path / "dataset")) == [0] * 20 + [1] * 20
    assert not list(tmp_path.rglob(".*"))
