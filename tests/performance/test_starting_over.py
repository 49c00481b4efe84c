"""A second run in the directory of a first."""

import os
import pickle
import signal

import pytest

from tests.performance.test_resume import events, in_child, log, needs_fork, refused
from trajkit.cli import main
from trajkit.performance import aggregate, log_to, read_log

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("performance_log"),
]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "runs" / "a"


def train(directory, score, itrs=range(3), key="Iteration", **options):
    with log_to(directory, console=False, **options) as write_row:
        for itr in itrs:
            log(write_row, **{key: itr}, Score=score)


def scores(directory):
    """Those of the log, and of each earlier one."""
    paths = [directory / "progress.csv", *sorted(directory.glob("earlier-*/progress.earlier.csv"))]
    return [read_log(path)["Score"].tolist() for path in paths]


@pytest.mark.parametrize("key", ["Iteration", "Train/Iteration", "TotalEnvSteps"])
def test_each_earlier_run_is_kept_aside(run, key):
    train(run, 1, [1, 2], key)
    before = (run / "progress.csv").read_bytes()
    train(run, 2, [1], key)
    train(run, 3, [0, 1], key)
    assert scores(run) == [[3, 3], [1, 1], [2]]
    assert (run / "earlier-1/progress.earlier.csv").read_bytes() == before


@pytest.mark.parametrize(
    ("old", "new", "starts_over"),
    [
        ([{"Iteration": 0}, {"Iteration": 1}], {"Iteration": 1}, False),
        ([{"Epoch": 0}], {"Epoch": 0}, False),
        ([{"Iteration": 0}], {"Loss": 0}, False),
        ([{"Iteration": 0, "TotalEnvSteps": 9}], {"Iteration": 1, "TotalEnvSteps": 9}, False),
        ([{"Iteration": 0, "TotalEnvSteps": 9}], {"Iteration": 0, "TotalEnvSteps": 12}, True),
        ([{"Note": "a,b"}, {"Note": "c,d", "Iteration": 0}], {"Iteration": 0}, True),
        ([{"Iteration": 0}], {"Evaluation/Iteration": 0}, True),
        ([{"a/Iteration": 5, "b/Iteration": 0}], {"b/Iteration": 1}, False),
    ],
)
def test_the_first_rows_decide(run, old, new, starts_over):
    for rows in (old, [new]):
        with log_to(run, console=False) as write_row:
            for row in rows:
                log(write_row, **row, Score=1)
    assert list(map(len, scores(run))) == ([1, len(old)] if starts_over else [len(old) + 1])


def test_a_run_without_a_row_moves_nothing(run):
    train(run, 1)
    train(run, 2, [])
    assert scores(run) == [[1, 1, 1]]


def test_plots_see_only_the_new_run(run, tmp_path):
    train(run, 1, range(5))
    train(run, 2)
    assert aggregate([run], "Score").center.tolist() == [2, 2, 2]
    table, picture = tmp_path / "table.csv", tmp_path / "plot.svg"
    assert main(["plot", str(run.parent), "--y=Score", f"--table={table}", f"-o{picture}"]) == 0
    assert (read_log(table)["seeds"], read_log(table)["score"]) == (1, 2)


@pytest.mark.parametrize("tensorboard", [True, "Iteration", False])
def test_tensorboard_s_events_move_too(run, tensorboard):
    def points(directory):
        found = [(e.step, own) for e in events(directory) for own in e.summary.value]
        return [(step, own.simple_value) for step, own in found if own.tag == "Score"]

    train(run, 1, tensorboard=True)
    train(run, 2, range(2), tensorboard=tensorboard)
    assert points(run) == ([(0, 2), (1, 2)] if tensorboard else [])
    assert points(run / "earlier-1") == [(0, 1), (1, 1), (2, 1)]


def test_the_new_run_s_other_events_stay(run):
    from tensorboardX import SummaryWriter

    train(run, 1)
    os.utime(run / "progress.csv", (1e9, 1e9))
    with SummaryWriter(run):
        train(run, 2)
    assert len(list(run.glob("events.*"))) == 1 and scores(run) == [[2] * 3, [1] * 3]


@pytest.mark.parametrize("n_saved", [0, 1])
@pytest.mark.parametrize("n_written", [1, 5])
def test_a_run_that_started_over_resumes(run, n_saved, n_written):
    train(run, 1)
    with log_to(run, console=False) as write_row:
        saved = [pickle.dumps(write_row)]
        for itr in range(n_written):
            write_row(Iteration=itr, Score=2)
            saved.append(pickle.dumps(write_row))
    train(run, 3, range(n_saved, 2), resume=pickle.loads(saved[n_saved]))
    assert scores(run)[:2] == [[2, 3] if n_saved else [3, 3], [1, 1, 1]]


def test_a_resumed_run_never_starts_over(run):
    with log_to(run, console=False) as write_row:
        write_row(Iteration=0, Score=1)
    train(run, 2, [0], resume=write_row)
    assert scores(run) == [[1, 2]]


@needs_fork
def test_a_live_run_s_log_is_not_moved(run):
    with log_to(run, console=False) as write_row:
        write_row(Iteration=0, Score=1)
        assert in_child(refused, lambda: train(run, 2)) == 0
    assert scores(run) == [[1]]


@needs_fork
@pytest.mark.parametrize("call", ["link", "replace"])
def test_a_kill_during_the_move_loses_no_row(run, call):
    def die():
        setattr(os, call, lambda *args, **options: os.kill(os.getpid(), signal.SIGKILL))
        train(run, 2)

    train(run, 1)
    assert in_child(die) == -signal.SIGKILL
    train(run, 3)
    assert scores(run)[:2] == [[3] * 3, [1] * 3]
