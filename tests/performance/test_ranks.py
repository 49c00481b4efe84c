"""The log of a job of several ranks. One process plays them in turn."""

import os
import pickle

import pytest
from dowel import logger, tabular

from trajkit.performance import log_to, read_log

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def run_as(monkeypatch):
    def run_as(rank, directory, /, **options):
        monkeypatch.setenv("RANK", str(rank))
        with log_to(directory, **options) as write_row:
            logger.log("Starting")
            for itr in range(2):
                write_row(Iteration=itr, Rank=rank, Sizes=[1, 2])
            tabular.record("Iteration", 2)
        assert not tabular.as_dict
        return pickle.loads(pickle.dumps(write_row))

    return run_as


def test_only_rank_0_writes(run_as, tmp_path, capsys):
    rows = []
    writer = run_as(0, tmp_path, tensorboard=True, outputs=[rows.append])
    files, printed = sorted(os.listdir(tmp_path)), capsys.readouterr().out
    own = run_as(1, tmp_path, tensorboard=True, outputs=[rows.append])
    for resume in own, writer:
        run_as(1, tmp_path, resume=resume)
    assert printed and not capsys.readouterr().out
    assert sorted(os.listdir(tmp_path)) == files and len(rows) == 3
    assert read_log(tmp_path)["Rank"].tolist()[:-1] == [0, 0]


def test_a_rank_with_a_directory_of_its_own_loses_no_row(run_as, tmp_path):
    run_as(1, tmp_path / "default")
    run_as(1, tmp_path / "asked", rank=0)
    assert os.listdir(tmp_path / "asked") == ["progress.csv"]
    for name in "default", "asked":
        assert read_log(tmp_path / name)["Iteration"].tolist() == [0, 1, 2]
