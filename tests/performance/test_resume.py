"""A log that goes on from a checkpoint, and one that threads and processes share."""

import multiprocessing
import os
import pickle
import signal
import struct
import sys

import numpy as np
import pytest
from dowel import Histogram, LogOutput, TabularInput, logger, tabular

from tests.performance.test_csv_output import write
from tests.performance.threads import in_threads
from trajkit import CsvOutput, log_performance
from trajkit.performance import log_to, read_log
from trajkit.testing import make_trajectory_batch

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.usefixtures("performance_log"),
]
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def log(write_row, **row):
    for key, value in row.items():
        tabular.record(key, value)
    write_row()


def train(directory, stop, checkpoint=None, *, save_at=None, **options):
    """Rows with a column that comes late. Returns the checkpoint made before row `save_at`."""
    start, writer = pickle.loads(checkpoint) if checkpoint else (0, None)
    with log_to(directory, console=False, resume=writer, **options) as write_row:
        for itr in range(start, stop):
            if itr == save_at:
                checkpoint = pickle.dumps((itr, write_row))
            late = {"Late": "a,\n"} if itr == 4 else {}
            log(write_row, Steps=100 * (itr + 1), Loss=itr, **late)
    return checkpoint


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def in_child(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    child.join(60)
    return child.exitcode


@pytest.mark.parametrize("save_at", range(6))
def test_a_resumed_log_is_the_unbroken_one(tmp_path, run, save_at):
    train(tmp_path / "unbroken", 8)
    checkpoint = train(run, 6, save_at=save_at)
    before = files(run)
    pickle.loads(checkpoint)
    assert files(run) == before

    train(run, save_at, checkpoint)
    train(tmp_path / "short", save_at)
    assert files(run)["progress.csv"] == files(tmp_path / "short")["progress.csv"]
    (aside,) = run.glob("progress.discarded-*.csv")
    assert read_log(aside)["Loss"].tolist() == list(range(save_at, 6))
    train(run, 8, checkpoint)
    assert files(run)["progress.csv"] == files(tmp_path / "unbroken")["progress.csv"]


def test_the_loaded_writer_is_the_live_one_again(run):
    _, writer = pickle.loads(train(run, 3, save_at=1))
    with log_to(run, console=False, resume=writer):
        log(writer, Loss=7)
        again = pickle.dumps((2, writer))
        log(writer, Loss=8)
    train(run, 3, again)
    assert read_log(run)["Loss"].tolist() == [0, 7, 2]
    assert len(list(run.glob("progress.discarded-*"))) == 2


@needs_fork
@pytest.mark.parametrize(
    ("call", "after"), [("fsync", False), ("link", True), ("replace", False), ("replace", True)]
)
def test_a_kill_while_resuming_loses_no_row(run, call, after):
    checkpoint = train(run, 6, save_at=2)

    def die_while_resuming():
        real = getattr(os, call)

        def die(*args):
            if after:
                real(*args)
            os.kill(os.getpid(), signal.SIGKILL)

        setattr(os, call, die)
        train(run, 2, checkpoint)

    assert in_child(die_while_resuming) == -signal.SIGKILL
    train(run, 2, checkpoint)
    aside, kept = sorted(run.iterdir(), reverse=True)
    assert [read_log(path)["Loss"].tolist() for path in (kept, aside)] == [[0, 1], [2, 3, 4, 5]]


def test_another_log_is_left_alone_and_a_lost_one_is_begun_again(tmp_path, run):
    checkpoint = train(tmp_path / "first", 3, save_at=2)
    write(CsvOutput(run / "progress.csv"), *[{"Loss": 9}] * 3)
    before = files(run)
    with pytest.raises(ValueError, match="first 2 rows are not those"):
        train(run, 3, checkpoint)
    assert files(run) == before
    with pytest.warns(UserWarning, match="has 0 rows, but had 2"):
        train(tmp_path / "new", 3, checkpoint)
    assert read_log(tmp_path / "new")["Loss"].tolist() == [2]
    with pytest.raises(TypeError, match="resume must be the writer"), log_to(run, resume=True):
        pass


def events(directory):
    from tensorboardX.proto.event_pb2 import Event

    data = b"".join(path.read_bytes() for path in sorted(directory.glob("events.*")))
    while data:
        (size,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


@pytest.mark.parametrize(
    ("tensorboard", "steps", "restart"),
    [(True, [0, 1, 2, 3, 2], 2), ("Steps", [100, 200, 300, 400, 300], 201)],
)
def test_tensorboard_is_told_to_drop_the_later_rows(run, tensorboard, steps, restart):
    train(run, 3, train(run, 4, save_at=2, tensorboard=tensorboard), tensorboard=tensorboard)
    found = list(events(run))
    assert [e.step for e in found for value in e.summary.value if value.tag == "Loss"] == steps
    assert {event.step for event in found if event.HasField("session_log")} == {restart}


def test_a_row_without_the_step_column_has_the_latest_step(run):
    with log_to(run, console=False, tensorboard="Steps") as write_row:
        write_row(0, Loss=1)
        log(write_row, Steps=np.array(50.0), Loss=2)
        log(write_row, Loss=3)
        # Before the block ends, as after a kill.
        found = [e.step for e in events(run) for value in e.summary.value if value.tag == "Loss"]
    assert found == [0, 50, 50]


def test_a_step_column_that_is_never_recorded_is_refused(run):
    with log_to(run, console=False, tensorboard="TotalEnvSteps") as write_row:
        tabular.record("Loss", 1)
        write_row(5)
        with pytest.raises(ValueError, match=r"'TotalEnvSteps'.*\['Loss'\].*step=0"):
            log(write_row, Loss=2)
    assert read_log(run)["Loss"].tolist() == [1, 2]


def test_each_key_is_a_series_of_its_own(run):
    row = {"x>0": 1, "x<0": 2, "x_0": 3, "/x_0": 4, "done?": np.True_}
    with log_to(run, console=False, tensorboard=True) as write_row:
        log(write_row, **row)
    assert {own.tag: own.simple_value for e in events(run) for own in e.summary.value} == row


@pytest.mark.parametrize(
    ("samples", "counts"),
    [([], []), ([np.nan], []), ([1, np.inf, np.nan, 2], [2]), ([1e30], [1]), ([True, False], [2])],
)
def test_a_histogram_has_the_finite_samples(run, samples, counts):
    with log_to(run, console=False, tensorboard=True) as write_row:
        log(write_row, Loss=1, Ages=Histogram(samples))
    assert [own.histo.num for e in events(run) for own in e.summary.value] == [0, *counts]
    assert list(read_log(run)) == ["Loss"]


def test_saving_a_writer_takes_no_more_work_for_a_longer_log(tmp_path):
    def n_calls(n_rows):
        run = tmp_path / str(n_rows)
        run.mkdir()
        (run / "progress.csv").write_text("a\n" + "1\n" * n_rows)
        with log_to(run, console=False) as write_row:
            log(write_row, a=2)
            calls, before = [], sys.getprofile()
            sys.setprofile(lambda *call: calls.append(1))
            try:
                pickle.dumps(write_row)
            finally:
                sys.setprofile(before)
        return len(calls)

    assert n_calls(10) + 1000 > n_calls(2000)


def test_a_shorter_log_is_resumed_only_if_it_is_the_same_run_s(tmp_path, run):
    checkpoint = train(tmp_path / "first", 4, save_at=3)
    write(CsvOutput(run / "progress.csv"), {"Loss": 9})
    with pytest.raises(ValueError, match="first 3 rows are not those"):
        train(run, 4, checkpoint)
    train(tmp_path / "copy", 1)
    with pytest.warns(UserWarning, match="has 1 rows, but had 3"):
        train(tmp_path / "copy", 4, checkpoint)
    assert read_log(tmp_path / "copy")["Loss"].tolist() == [0, 3]


def test_discarded_rows_are_as_private_as_the_log(run):
    checkpoint = train(run, 3, save_at=1)
    (run / "progress.csv").chmod(0o600)
    train(run, 2, checkpoint)
    assert [path.stat().st_mode & 0o777 for path in run.iterdir()] == [0o600] * 2


def test_outputs_get_each_row(run):
    class Keys(LogOutput):
        types_accepted = (TabularInput,)

        def record(self, data, prefix=""):
            seen.append(list(data.as_dict))

        def close(self):
            seen.append("closed")

    rows, seen, output = [], [], Keys()
    with log_to(run, console=False, outputs=[rows.append, output]) as write_row:
        log(write_row, a=np.array(0.5), b=np.int32(2), c="text", d=None)
        logger.log("a message")
        log(write_row, a=1)
    assert repr(rows) == "[{'a': 0.5, 'b': 2, 'c': 'text'}, {'a': 1}]"
    assert seen == [["a", "b", "c", "d"], ["a"], "closed"]
    for bad in (print, ["wandb"], [Keys]):
        with pytest.raises(TypeError, match="outputs must be"), log_to(run, outputs=bad):
            pass


def refused(action):
    with pytest.raises(RuntimeError, match="process"):
        action()


@needs_fork
def test_a_second_process_is_refused_when_it_writes(run):
    path = run / "progress.csv"
    output = CsvOutput(path)

    def second():
        own = CsvOutput(path)
        refused(lambda: write(own, {"a": -1}))
        refused(lambda: write(output, {"a": -1}))

    for row in ({"a": 1}, {"a": 2, "b": 2}):  # the second replaces the file
        write(output, row)
        assert in_child(second) == 0
    write(output, {"a": 3})
    output.close()
    assert in_child(write, output, {"a": 4}) == 0
    write(output, {"a": 5})
    assert read_log(path)["a"].tolist() == [1, 2, 3, 4, 5]


@needs_fork
def test_opening_a_log_does_not_disturb_its_writer(run):
    path = run / "progress.csv"
    output = CsvOutput(path)
    write(output, {"a": 1})
    (run / ".progress.csv.tmp").write_text("a,b\n")  # as in the middle of adding a column
    path.write_text("a\n1\n2")  # and of a row
    before = files(run)
    assert in_child(CsvOutput, path) == 0
    assert files(run) == before


@needs_fork
def test_a_killed_writer_s_child_does_not_keep_the_log(run):
    path, (wait, finish) = run / "progress.csv", os.pipe()
    started, start = os.pipe()

    def writer():
        output = CsvOutput(path)
        write(output, {"a": 1})
        if not os.fork():
            os.write(start, b".")
            os.read(wait, 1)
            os._exit(0)
        os.read(started, 1)
        os.kill(os.getpid(), signal.SIGKILL)

    if not (pid := os.fork()):
        try:
            writer()
        finally:
            os._exit(1)
    try:
        os.waitpid(pid, 0)
        write(CsvOutput(path), {"a": 2})
    finally:
        os.write(finish, b".")
    assert read_log(path)["a"].tolist() == [1, 2]


@needs_fork
def test_a_forked_child_cannot_write_the_parent_s_events(run):
    with log_to(run, console=False, tensorboard=True) as write_row:
        assert in_child(refused, lambda: log(write_row, Loss=9)) == 0
        log(write_row, Loss=1)
    assert read_log(run)["Loss"].tolist() == [1]


def test_threads_take_turns_at_one_output(run):
    output = CsvOutput(run / "progress.csv")

    def rows(name):
        return lambda: write(output, *({"n": n, f"{name}{n // 5}": n} for n in range(60)))

    in_threads(rows("a"), rows("b"), rows("c"))
    assert sorted(read_log(run)["n"]) == sorted([*range(60)] * 3)


def test_threads_keep_their_own_prefixes(run):
    batch = make_trajectory_batch()

    def rows(prefix):
        for itr in range(100):
            log_performance(itr, batch, 1, prefix)
            write_row()

    with log_to(run, console=False) as write_row:
        in_threads(lambda: rows("a"), lambda: rows("b"))
    columns = read_log(run)
    assert {key.rpartition("/")[0] for key in columns} == {"a", "b"}
    assert {np.isfinite(column).sum() for column in columns.values()} == {100}
