"""Which save each rank of a job loads. One process plays all the ranks, in turn."""

import errno
import os
import shutil

import pytest

from trajkit import load_checkpoint, save_checkpoint
from trajkit._checkpoint import ranks

LAYOUTS = ["seed-1/checkpoint", "seed-1/checkpoint-{}.pt", "rank{:02}/checkpoint-0"]


class Job:
    def __init__(self, monkeypatch, path):
        self.monkeypatch, self.path = monkeypatch, str(path)
        monkeypatch.setenv("WORLD_SIZE", "2")

    def restart(self):
        self.monkeypatch.setattr(ranks, "_latest", {})
        self.monkeypatch.setattr(ranks, "_loaded", {})

    def save(self, value, *savers):
        for rank in savers or (0, 1):
            self.monkeypatch.setenv("RANK", str(rank))
            save_checkpoint(self.path.format(rank), saved=(rank, value))

    def load(self, rank):
        self.monkeypatch.setenv("RANK", str(rank))
        return load_checkpoint(self.path.format(rank))["saved"]

    def resumed(self):
        self.restart()
        return [self.load(0), self.load(1)]


@pytest.fixture(params=LAYOUTS)
def job(request, monkeypatch, tmp_path):
    return Job(monkeypatch, tmp_path / request.param)


@pytest.fixture
def shared(monkeypatch, tmp_path):
    return Job(monkeypatch, tmp_path / "checkpoint")


@pytest.mark.parametrize("quicker", [0, 1])
def test_all_load_the_last_save_that_all_made(job, quicker):
    for value in "abc":
        job.save(value)
    job.save("d", quicker)
    assert job.load(quicker) == (quicker, "d")  # the process that saved it does not go back
    for _ in range(2):  # killed again, in the first save of each launch
        for value in "ef":
            with pytest.warns(RuntimeWarning, match="Not every rank made the last save"):
                assert job.resumed() == [(0, "c"), (1, "c")]
            job.save(value, 1 - quicker)
    job.restart()
    for value in "gh":
        job.save(value, quicker, 1 - quicker)
    assert job.resumed() == [(0, "h"), (1, "h")]


def test_a_rank_may_save_again_before_another_has_loaded(job):
    job.save("a")
    job.save("b", 0)
    job.restart()
    assert job.load(1) == (1, "a")
    job.save("c", 1)
    assert job.load(0) == (0, "a")
    job.save("c", 0)
    assert job.resumed() == [(0, "c"), (1, "c")]


def test_a_second_run_in_which_one_rank_saves_replaces_the_first(shared):
    shared.save("old")
    shared.restart()
    shared.save("new", 0)
    assert shared.resumed() == [(0, "new")] * 2


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_the_files_of_two_runs_are_refused(monkeypatch, tmp_path, layout):
    job = Job(monkeypatch, tmp_path / layout)
    job.save("old")
    job.restart()
    job.save("new", 0)
    job.restart()
    for rank in 0, 1:
        with pytest.raises(ValueError, match="different runs"):
            job.load(rank)
    for folder in list(tmp_path.rglob("by-rank")):
        shutil.rmtree(folder)
    assert job.resumed() == [(0, "new"), (1, "old")]


def test_all_ranks_load_what_one_alone_saved(shared):
    for value in "ab":
        shared.save(value, 0)
    assert shared.resumed() == [(0, "b")] * 2


def test_another_seed_s_run_is_not_taken_for_another_rank_s(monkeypatch, tmp_path):
    Job(monkeypatch, tmp_path / "seed-1/checkpoint").save("other")
    job = Job(monkeypatch, tmp_path / "seed-0/checkpoint")
    for value in "ab":
        job.save(value, 0)
    assert job.resumed() == [(0, "b")] * 2


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_outside_the_job_the_file_is_rank_0_s(shared, monkeypatch, order):
    shared.save("a", *order)
    monkeypatch.delenv("WORLD_SIZE")
    assert shared.load(0) == (0, "a")


@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
def test_a_file_that_was_put_there_later_is_loaded(shared, monkeypatch, tmp_path, put):
    shared.save("a")
    Job(monkeypatch, tmp_path / "best").save("best", 0)
    put(tmp_path / "best", shared.path)
    assert shared.resumed() == [(0, "best")] * 2


def test_a_backup_that_is_copied_back_is_not_mixed_with_a_later_save(shared, tmp_path):
    shared.save("a")
    backup = shutil.copyfile(shared.path, tmp_path / "backup")
    shared.save("b")
    shutil.copyfile(backup, shared.path)
    assert shared.resumed() == [(0, "a")] * 2


def test_a_copied_directory_resumes(shared, monkeypatch, tmp_path_factory, tmp_path):
    shared.save("a")
    shared.save("b", 0)
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "run")
    assert Job(monkeypatch, copy / "checkpoint").resumed() == [(0, "a"), (1, "a")]


def test_each_rank_keeps_two_saves_and_none_of_a_deleted_checkpoint(shared, monkeypatch, tmp_path):
    shared.save("a")
    os.chmod(shared.path, 0o600)
    for value in "bcd":
        shared.save(value)
    kept = (tmp_path / "by-rank/checkpoint").iterdir()
    assert [file.stat().st_mode & 0o777 for file in kept] == [0o600] * 4
    os.remove(shared.path)
    Job(monkeypatch, tmp_path / "later").save("e")
    assert os.listdir(tmp_path / "by-rank") == ["later"]


def test_a_file_system_without_hard_links(shared, monkeypatch):
    def link(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    shared.save("a")
    shared.save("b", 0)
    assert shared.resumed() == [(0, "a"), (1, "a")]
