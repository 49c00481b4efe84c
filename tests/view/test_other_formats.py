"""Pages of LeRobot, robomimic and Minari datasets, and of flat arrays."""

import shutil

import numpy as np
import pytest

import trajkit
from tests.io.helpers import shared_file
from tests.io.lerobot import datasets
from tests.io.test_robomimic import demo
from tests.view.pages import Read, make_batch
from trajkit._view import sources
from trajkit.cli import main
from trajkit.io import to_minari

TOP, WRIST = "observations['images.top']", "observations['images.wrist']"


@pytest.fixture
def view(tmp_path):
    """The command's page. The function must give the same, and neither may name a folder."""

    def view(source, *options):
        path = tmp_path / "page.html"
        assert main(["view", str(source), "-o", str(path), *options]) == 0
        text = path.read_text("utf-8")
        assert str(tmp_path) not in text
        assert options or trajkit.view(source, path).html == text
        return Read(path)

    return view


@pytest.fixture
def robot(tmp_path):
    rewards = np.isin(np.arange(22), [4, 21]).astype(np.float32)
    datasets.make(tmp_path / "robot", "v2.1", cameras=datasets.CAMERAS, next_reward=rewards)
    return tmp_path / "robot"


def test_lerobot(robot, view):
    read = view(robot)
    assert read.table["return"] == [1, 0, 1] and read.table["length"] == [5, 13, 4]
    assert read.table["task"] == ["pick", "plaçe", "pick"]
    for name, first in (TOP, 5), (WRIST, 12):
        levels = [frame.mean() for frame in read.frames(1)[name]]
        np.testing.assert_allclose(levels, datasets.level(first + np.arange(13)), atol=4)
    assert list(view(robot, "--cameras", "wrist").frames(0)) == [WRIST]


def test_a_missing_camera_leaves_the_others(robot, view):
    shutil.rmtree(robot / "videos/chunk-000/observation.images.top")
    read = view(robot)
    assert list(read.frames(0)) == [WRIST] and list(read.frames(2)) == [TOP, WRIST]
    assert read.header.count("not RGB: top.") == 1


def test_only_the_chosen_episodes_need_be_there(robot, view):
    shutil.rmtree(robot / "data/chunk-000")
    read = view(robot, "--episodes", "2")
    assert read.shown() == {2: "chosen"} and "Only the chosen episodes" in read.header


def test_long_videos_are_shrunk_as_they_are_decoded(robot, view, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_BYTES_DECODED", 0)
    monkeypatch.setattr(sources, "_SMALL_SIDE", 12)
    read = view(robot)
    assert read.frames(0)[TOP][0].shape == (8, 12, 3) and "shrunk" in read.header


def test_robomimic(tmp_path, view):
    with pytest.importorskip("h5py").File(path := tmp_path / "demos.hdf5", "w") as file:
        for number in range(3):
            file.create_group(f"data/demo_{number}").update(demo(number))
        file["mask/valid"] = np.array(["demo_2"], "S")
    table = view(path).table
    assert table["return"] == [1, 1, 1] and table["length"] == [2, 3, 4]
    assert view(path, "--split", "valid", "--keys", "eye").table["length"] == [4]


def test_flat_arrays(tmp_path, view):
    steps = np.arange(5.0)
    rows = {"observations": steps[:, None], "actions": steps[:, None], "rewards": steps}
    rows["next_observations"] = steps[:, None] + 1
    np.savez(path := tmp_path / "flat.npz", **rows, terminals=steps == 1, timeouts=steps == 4)
    table = view(path).table
    assert table["return"] == [1, 9] and table["ending"] == ["terminal", "timeout"]


def test_minari_by_id_folder_and_object(tmp_path, view, monkeypatch):
    minari = pytest.importorskip("minari", minversion="0.6")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    to_minari(make_batch(rewards=[[number] * (number + 1) for number in range(4)]), "mine-v0")
    of_object = Read(trajkit.view(minari.load_dataset("mine-v0"), tmp_path / "object.html"))
    for read in view("mine-v0"), view(tmp_path / "mine-v0"), of_object:
        assert read.table["return"] == [0, 2, 6, 12]
        assert [read.episodes[row].input["max"] for row in range(4)] == list("0123")


@pytest.mark.slow
def test_public_files(view):
    read = view(shared_file("lerobot_v20_groot"), "--episodes", "4")
    assert read.table["length"] == [416, 470, 470, 412, 328]
    assert list(read.frames(4)) == ["observations['images.ego_view']"]
    read = view(shared_file("robomimic_isaaclab", "generated_dataset_small.hdf5"))
    assert read.table["success"] == ["yes"] * 10 and sum(read.table["length"]) == 2328
