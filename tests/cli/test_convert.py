"""Converting LeRobot's folders, and datasets that are larger than the memory allowed."""

import contextlib
import io

import pytest

from tests.io.helpers import refusal
from trajkit.cli import main
from trajkit.io import Dataset, from_lerobot


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("pyarrow")
    pytest.importorskip("av")
    from tests.io.lerobot.datasets import CAMERAS, make

    make(tmp_path / "robot", "v2.1", cameras=CAMERAS)
    return tmp_path / "robot"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_lerobot_folder_is_converted_with_a_bar_and_inspected(folder, tmp_path, capsys):
    camera = sorted(folder.glob("videos/*/*"))[0].name.split(".")[-1]
    options = ["--episodes", "1:3", "--cameras", camera, "--image-size", "8", "12"]
    with contextlib.redirect_stderr(Terminal()) as terminal:
        assert main(["convert", str(folder), str(tmp_path / "out"), *options]) == 0
    assert "0/17" in terminal.getvalue()
    expected = from_lerobot(folder, [1, 2], cameras=[camera], image_size=(8, 12))
    assert Dataset(tmp_path / "out")[:] == expected
    assert main(["inspect", str(folder)]) == 0
    assert "3 (0 terminal, 3 timeout, 0 unfinished)" in capsys.readouterr().out


def test_a_truncated_last_video_is_named_and_leaves_no_output(folder, capsys):
    video = sorted(folder.rglob("*.mp4"))[-1]
    video.write_bytes(video.read_bytes()[:500])
    assert video.name in refusal(capsys, folder)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "windows"), [("robomimic", 91 * 200), ("d4rl", 91 * 199)])
def test_twice_the_memory_is_converted_and_gives_an_epoch(layout, windows, monkeypatch):
    pytest.importorskip("h5py")
    from benchmarks.large_dataset import measure

    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # each thread's buffers count as private memory
    assert measure(layout, gigabytes=0.5, cap=0.25) == windows
