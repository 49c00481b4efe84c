"""What is locked still works on a file system that has no locks."""

import contextlib
import errno

import portalocker
import pytest
from dowel import TabularInput

from trajkit.io import Dataset
from trajkit.performance import CsvOutput, read_log


@pytest.fixture(autouse=True)
def no_locks(monkeypatch):
    calls = []

    def flock(file, operation):
        calls.append(operation)
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(portalocker.portalocker, "LOCKER", flock)
    yield
    assert calls


def test_a_log_is_written(tmp_path):
    table = TabularInput()
    with contextlib.closing(CsvOutput(tmp_path / "progress.csv")) as output:
        for key in "ab":
            table.record(key, 1)
            output.record(table)
    assert read_log(tmp_path)["a"].tolist() == [1, 1]


def test_a_dataset_is_appended_to(tmp_path, trajectory_batch):
    dataset = Dataset(tmp_path / "data.traj", "a")
    dataset.append(trajectory_batch)
    assert list(dataset.batches()) == [trajectory_batch]
