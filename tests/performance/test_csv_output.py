import csv
import os
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
from dowel import TabularInput, logger, tabular

from trajkit import CsvOutput, StepType
from trajkit.performance import log_to, read_log

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "progress.csv"


def write(output, *rows):
    for row in rows:
        table = TabularInput()
        for key, value in row.items():
            table.record(key, value)
        output.record(table)


def test_late_and_missing_columns(path):
    write(CsvOutput(path), {"z": 1}, {"z": 2, "b": 3}, {"z": 4})
    assert path.read_text() == "z,b\n1,\n2,3\n4,\n"
    assert os.listdir(path.parent) == [path.name]


def test_resumes_dowels_log_and_its_own(path):
    path.write_bytes(b"b,a\r\n1,2\r\n")
    path.chmod(0o640)
    write(CsvOutput(path), {"a": 4, "b": 3})
    write(CsvOutput(path), {"c": 5})
    assert path.read_text() == "b,a,c\n1,2,\n3,4,\n,,5\n"
    assert path.stat().st_mode & 0o777 == 0o640


def test_two_outputs_may_take_turns(path):
    first, second = CsvOutput(path), CsvOutput(path)
    write(first, {"a": 1})
    write(second, {"b": 2})
    write(first, {"c": 3})
    assert path.read_text() == "a,b,c\n1,,\n,2,\n,,3\n"


def test_a_row_torn_anywhere_is_mended(path):
    write(CsvOutput(path), {"a": 1, "b": "x"})
    size = path.stat().st_size
    write(CsvOutput(path), {"a": 22, "b": 'é\n"y"'})
    whole = path.read_bytes()
    for cut in range(size + 1, len(whole)):
        path.write_bytes(whole[:cut])
        with pytest.warns(UserWarning, match="unfinished last row"):
            write(CsvOutput(path), {"a": 3})
        assert path.read_text() == "a,b\n1,x\n3,\n"


def test_a_last_row_without_a_line_break_is_kept_aside(path):
    path.write_text("a,b\n1,2\n3,4")
    path.chmod(0o600)
    with pytest.warns(UserWarning, match="to progress.discarded-1-"):
        write(CsvOutput(path), {"a": 5})
    (aside,) = set(path.parent.iterdir()) - {path}
    assert (path.read_text(), aside.read_text()) == ("a,b\n1,2\n5,\n", "a,b\n3,4")
    assert aside.stat().st_mode & 0o777 == 0o600


def test_one_element_is_a_number(path):
    torch = pytest.importorskip("torch")
    values = [np.array([0.25]), np.array([[0.25]]), torch.ones(1, requires_grad=True) / 4, [0.25]]
    write(CsvOutput(path), *({"a": value, "b": 1} for value in values))
    assert path.read_text() == "a,b\n" + "0.25,1\n" * 4


@pytest.mark.parametrize(
    "text",
    ["64,128", "1,5", "007", "12e345", "50%", "(1)", "1 000", "3-", "True", "\uff11", "'7", "a "],
)
def test_text_that_looks_like_a_number_stays_text(path, text):
    write(CsvOutput(path), {"Loss": 0.5, "Sizes": text, "Formatted": f"{-0.25:.3f}"})
    log = read_log(path)
    assert [log[key].tolist() for key in log] == [[0.5], [text], [-0.25]]


def test_arrays_and_tensors_are_numbers(path):
    torch = pytest.importorskip("torch")
    row = {
        "array": np.array(1.5),
        "float32": np.float32(0.1),
        "tensor": torch.tensor(2.5, requires_grad=True),
        "bfloat": torch.tensor(3, dtype=torch.bfloat16),
        "enum": StepType.TIMEOUT,
        "vector": np.zeros(3),
    }
    write(CsvOutput(path), row)
    assert path.read_text() == "array,float32,tensor,bfloat,enum\n1.5,0.1,2.5,3.0,3\n"


def test_text_stays_text(path):
    texts = ["=1+1", "@SUM(A1)", "-x", "+a", " =b", "\tc", "'=d", "'e", 'f,"g"\r\n', " h", "老虎"]
    texts.append("long" * 50_000)
    write(CsvOutput(path), *({"=key": text, "n": -1.5} for text in texts), {"late": 1})
    assert read_log(path)["=key"].tolist() == [*texts, ""]
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row for _, row in zip(texts, csv.reader(file))]
    assert not any(row[0].lstrip().startswith(tuple("=+-@")) for row in rows)
    assert rows[1][1] == "-1.5"


def test_what_csv_cannot_hold_is_spelled_out(path):
    write(CsvOutput(path), {"a": "x\0y\udcff"})
    assert read_log(path)["a"].tolist() == [r"x\x00y\udcff"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"a;b\n1,5;2\n", "not separated by commas"),
        (b"My run\na,b\n1,2\n", "more cells"),
        (b"a,a\n1,2\n", "distinct"),
        (b'a,b\n1,"x\n2,y\n3,z\n', "never closes"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_other_files_are_left_alone(path, content, reason):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=reason):
        CsvOutput(path)
    assert path.read_bytes() == content


# The kernel ends the process at the write that passes a limit on file size. That is as abrupt as
# SIGKILL, and it is sure to come in the middle of the rewrite.
KILLED = """
import resource, signal, sys
from dowel import logger, tabular
from trajkit import CsvOutput

logger.add_output(CsvOutput(sys.argv[1]))
for row in range(1000):
    tabular.record("row", row)
    tabular.record("name", "\\xe9")
    logger.log(tabular)
tabular.record("late", 1)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
logger.log(tabular)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs POSIX signals")
def test_a_kill_during_a_column_change_loses_no_row(path):
    ascii_locale = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    child = subprocess.run([sys.executable, "-c", KILLED, path], env=ascii_locale)
    assert child.returncode == -signal.SIGXFSZ
    (half_written,) = set(path.parent.iterdir()) - {path}
    assert half_written.read_bytes().startswith(b"row,name,late\n0,")
    log = read_log(path)
    assert log["row"].tolist() == list(range(1000))
    assert set(log["name"]) == {"é"}

    write(CsvOutput(path), {"row": 1000})
    assert read_log(path)["row"].tolist() == list(range(1001))
    assert not half_written.exists()


def test_log_to_prints_and_writes_within_its_block(tmp_path, capsys, performance_log):
    with log_to(tmp_path / "new" / "run") as write_row:
        tabular.record("Loss", np.array(0.25))
        write_row()
        with log_to(tmp_path / "inner"):
            logger.log("hello")
        tabular.record("Other", 2)
        write_row()
    tabular.record("After", 3)
    assert performance_log.rows()[-1] == {"After": 3}  # an earlier output is still there
    assert (tmp_path / "new/run/progress.csv").read_text() == "Loss,Other\n0.25,\n,2\n"
    printed = capsys.readouterr().out
    assert [printed.count(word) for word in ("0.25", "hello", "Other", "After")] == [1, 1, 1, 0]


def test_tensorboard_steps_go_on_after_resuming(tmp_path, performance_log):
    from tensorboardX.proto.event_pb2 import Event

    (tmp_path / "progress.csv").write_text("Loss\n9\n8\n")
    with log_to(tmp_path, console=False, tensorboard=True) as write_row:
        for loss, step in [(np.array(7), None), (np.nan, None), (5, None), (4, 100)]:
            tabular.record("Loss", loss)
            tabular.record("Phase", "train")
            write_row(step)
    (events,) = tmp_path.glob("events.*")
    data, points = events.read_bytes(), []
    while data:  # each record: length, checksum, event, checksum
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    assert points == [("Loss", 2, 7), ("Loss", 4, 5), ("Loss", 100, 4)]


@pytest.mark.parametrize("name", ["|grad|", "p(a|s)", "a;b", "a,b", "a\tb"])
def test_a_lone_column_s_name_may_hold_any_delimiter(path, name):
    write(CsvOutput(path), {name: 1.5}, {name: 2})
    assert {key: column.tolist() for key, column in read_log(path).items()} == {name: [1.5, 2]}
