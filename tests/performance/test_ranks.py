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


def test_only_rank_0_writes_the_log_and_no_rank_loses_a_row(run_as, tmp_path, capsys):
    rows = []
    writer = run_as(0, tmp_path, tensorboard=True, outputs=[rows.append])
    files, printed = set(os.listdir(tmp_path)), capsys.readouterr().out
    run_as(1, tmp_path, tensorboard=True, outputs=[rows.append])
    assert set(os.listdir(tmp_path)) == {*files, "rank-1.progress.csv"} and len(rows) == 3
    run_as(1, tmp_path, resume=writer)  # which only rank 0 had saved
    assert printed and not capsys.readouterr().out
    assert read_log(tmp_path)["Rank"].tolist()[:-1] == [0, 0]
    assert read_log(tmp_path / "rank-1.progress.csv")["Iteration"].tolist() == [0, 1, 2] * 2


def test_another_rank_s_rows_start_over_and_resume_as_the_log_s_do(run_as, tmp_path):
    run_as(0, tmp_path, tensorboard=True)
    run_as(1, tmp_path)
    saved = pickle.dumps(run_as(1, tmp_path))
    assert os.listdir(tmp_path / "earlier-1") == ["rank-1.progress.earlier.csv"]
    for _ in range(2):
        run_as(1, tmp_path, resume=pickle.loads(saved))
    assert read_log(tmp_path / "rank-1.progress.csv")["Iteration"].tolist() == [0, 1, 2] * 2


def test_a_rank_with_a_directory_of_its_own_loses_no_row(run_as, tmp_path):
    run_as(1, tmp_path / "default")
    run_as(1, tmp_path / "asked", rank=0)
    assert os.listdir(tmp_path / "asked") == ["progress.csv"]
    for name in "default", "asked":
        assert read_log(tmp_path / name)["Iteration"].tolist() == [0, 1, 2]
