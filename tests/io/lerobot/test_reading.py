import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from tests.io.lerobot.datasets import (
    CAMERAS,
    SIZE,
    assert_shows,
    edit_info,
    edit_rows,
    make,
    write_video,
)
from trajkit import StepType
from trajkit.io import FormatError, from_lerobot
from trajkit.testing import assert_batches_equal

TERMINAL, TIMEOUT = StepType.TERMINAL, StepType.TIMEOUT
LASTS = [4, 17, 21]


def at(*rows):
    return np.isin(np.arange(22), rows)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_row_is_a_step_with_its_frames(version, tmp_path):
    batch = from_lerobot(make(tmp_path, version, cameras=CAMERAS))
    index = np.arange(22)
    assert batch.lengths.tolist() == [5, 13, 4]
    assert batch.observations.keys() == {"state", "images.top", "images.wrist"}
    assert_shows(batch.observations["images.top"], index)
    assert_shows(batch.observations["images.wrist"], index + 7)
    assert batch.observations["state"].tolist() == [[row, -row] for row in index]
    assert batch.actions.dtype == np.float32 and (batch.actions[:, 1] == index + 0.5).all()
    assert batch.episode_infos["task_name"].tolist() == ["pick", "plaçe", "pick"]
    assert not batch.rewards.any() and not batch.last_observation_known.any()
    assert (batch.step_types[LASTS] == TIMEOUT).all()


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_choosing_episodes_cameras_and_size(version, tmp_path):
    make(tmp_path, version, cameras=CAMERAS)
    for path in {*tmp_path.glob("**/*.top/**/*.mp4"), *tmp_path.glob("**/episode_000001.*")}:
        path.unlink()
    batch = from_lerobot(tmp_path, [2, 0], cameras=["wrist"], image_size=(5, 7))
    rows = np.array([*range(18, 22), *range(5)])
    assert batch.observations["images.wrist"].shape == (9, 5, 7, 3)
    assert_shows(batch.observations["images.wrist"], rows + 7)
    assert (batch.observations["state"][:, 0] == rows).all()
    assert list(from_lerobot(tmp_path, range(1), cameras=[]).observations) == ["state"]


def test_each_episode_of_a_long_video_starts_at_its_frame(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 9, 14)
    edges = np.cumsum([0, *lengths])
    backwards = range(13, -1, -1)
    batch = from_lerobot(make(tmp_path, lengths=lengths), backwards)
    rows = np.concatenate([np.arange(edges[k], edges[k + 1]) for k in backwards])
    assert_shows(batch.observations["images.top"], rows)


def test_timestamps_do_not_choose_frames(tmp_path):
    make(tmp_path, timestamp=np.arange(22) * 0.31 + 5)

    def drift(rows):
        for row in rows:
            row[f"videos/{CAMERAS[0]}/from_timestamp"] += 0.004
            row["data/file_index"] = 0.0

    edit_rows(tmp_path / "meta/episodes/chunk-000/file-000.parquet", drift)
    assert_shows(from_lerobot(tmp_path).observations["images.top"], np.arange(22))


@pytest.mark.parametrize("prefix", ["next_", ""])
def test_endings_and_rewards(prefix, tmp_path):
    columns = {
        "done": at(3, 4, 17),
        "truncated": at(17),
        "reward": np.arange(22.0),
        "success": at(4),
    }
    make(tmp_path, cameras=(), **{prefix + name: each for name, each in columns.items()})
    batch = from_lerobot(tmp_path)
    assert batch.step_types[LASTS].tolist() == [TERMINAL, TIMEOUT, TIMEOUT]
    assert batch.terminals.sum() == 1 and batch.returns.tolist() == [10, 143, 78]
    assert (batch.env_infos["success"] == at(4)).all()
    for ending, expected in ("terminal", TERMINAL), ("timeout", TIMEOUT):
        assert (from_lerobot(tmp_path, ending=ending).step_types[LASTS] == expected).all()


def test_an_only_reward_that_replay_would_lose_asks_for_the_ending(tmp_path):
    make(tmp_path, cameras=(), next_reward=at(17) * 1.0)
    with pytest.raises(ValueError, match=r"only reward of episode 1 .*ending="):
        from_lerobot(tmp_path)
    assert from_lerobot(tmp_path, ending="terminal").returns.tolist() == [0, 1, 0]


def test_parts_of_actions_text_and_tasks_that_change(tmp_path):
    grid = np.arange(22 * 6).reshape(22, 2, 3)
    parts = {"action": None, "action_arm": grid, "action_grip": at(2)}
    make(tmp_path, cameras=(), **parts, observation_hint=["go"] * 22, task_index=at(3, 4) * 1)
    batch = from_lerobot(tmp_path, [0])
    assert (batch.actions["arm"] == grid[:5]).all() and batch.actions["grip"].shape == (5, 1)
    assert batch.env_infos["observation.hint"].tolist() == ["go"] * 5
    assert batch.env_infos["task_name"].tolist() == ["pick"] * 3 + ["plaçe"] * 2


def test_the_names_of_openpi(tmp_path):
    rows = np.arange(22.0)[:, None]
    renamed = {"observation_state": None, "action": None, "state": rows, "actions": -rows}
    batch = from_lerobot(make(tmp_path, "v2.0", cameras=["wrist_image"], **renamed))
    assert batch.observations.keys() == {"state", "wrist_image"} and (batch.actions == -rows).all()


def test_jpeg_images_in_rows_or_in_files(tmp_path):
    make(tmp_path, "v2.1", lengths=[2])
    edit_info(tmp_path, camera={"dtype": "image", "shape": [3, *SIZE]})
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.height, encoder.width, encoder.pix_fmt, encoder.time_base = *SIZE, "yuvj420p", 1
    planes = np.repeat(np.uint8([20, 128]), [SIZE[0], SIZE[0] // 2])[:, None].repeat(SIZE[1], 1)
    frame = av.VideoFrame.from_ndarray(planes, "yuvj420p")
    (packet,) = [*encoder.encode(frame), *encoder.encode()]
    (tmp_path / "one.jpg").write_bytes(bytes(packet))

    def add_images(rows):
        rows[0][CAMERAS[0]] = {"bytes": bytes(packet), "path": "/gone.jpg"}
        rows[1][CAMERAS[0]] = {"bytes": None, "path": "one.jpg"}

    edit_rows(tmp_path / "data/chunk-000/episode_000000.parquet", add_images)
    assert_shows(from_lerobot(tmp_path).observations["images.top"], [0, 0])


def test_frames_of_a_misstated_size_need_image_size(tmp_path):
    make(tmp_path)
    write_video(next(tmp_path.glob("**/*.mp4")), range(22), (32, 32))
    with pytest.raises(FormatError, match=r"file-000\.mp4.*32x32.*16x24.*image_size"):
        from_lerobot(tmp_path)
    assert_shows(from_lerobot(tmp_path, image_size=(8, 8)).observations["images.top"], range(22))


def test_a_video_with_a_tag_that_is_not_utf_8(tmp_path):
    path = make(tmp_path / "robot")
    expected = from_lerobot(path)
    for video in path.rglob("*.mp4"):
        before, _, after = video.read_bytes().rpartition(b"Lavf")  # the encoder's name
        video.write_bytes(before + b"L\xe4vf" + after)
    assert_batches_equal(from_lerobot(path), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_that_an_editor_has_saved(encoding, tmp_path):
    expected = from_lerobot(make(tmp_path, "v2.1", cameras=()))
    for path in (tmp_path / "meta").iterdir():
        lines = path.read_text("utf-8").splitlines()[::-1]
        path.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert_batches_equal(from_lerobot(tmp_path), expected)


def test_links_into_a_cache_are_followed(tmp_path):
    expected = from_lerobot(make(tmp_path / "blobs"))
    shutil.copytree(tmp_path / "blobs", tmp_path / "snapshot", copy_function=os.symlink)
    assert_batches_equal(from_lerobot(tmp_path / "snapshot"), expected)


def test_episodes_go_by_their_numbers_where_some_were_removed(tmp_path):
    make(tmp_path, "v2.1", cameras=())
    listing = tmp_path / "meta/episodes.jsonl"
    listing.write_text("\n".join(listing.read_text().splitlines()[::2]))
    edit_info(tmp_path, total_episodes=2, total_frames=9)
    assert from_lerobot(tmp_path).lengths.tolist() == [5, 4]
    assert from_lerobot(tmp_path, [2]).lengths.tolist() == [4]
    with pytest.raises(IndexError, match="no episode 1"):
        from_lerobot(tmp_path, [1])


@pytest.mark.slow
def test_only_pyarrow_and_pyav_are_needed(tmp_path):
    script = (
        "import sys\n"
        "class Absent:\n"
        "    def find_spec(name, *_):\n"
        "        if name in ('torch', 'lerobot', 'pandas', 'PIL', 'datasets', 'cv2'):\n"
        "            raise ModuleNotFoundError(name, name=name)\n"
        "sys.meta_path.insert(0, Absent)\n"
        "from trajkit.io import from_lerobot, to_lerobot\n"
        "assert not {'av', 'pyarrow'} & set(sys.modules)\n"
        "to_lerobot(from_lerobot('in'), 'out', fps=30)\n"
        "print(from_lerobot('out').n_steps)\n"
    )
    make(tmp_path / "in")
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.stdout.strip() == b"22", result.stderr.decode()


@pytest.mark.slow
def test_a_published_dataset():
    path = Path(__file__).parents[4] / "shared/data/lerobot_v20_groot"
    if not path.exists():
        pytest.skip("needs ../shared/data")
    batch = from_lerobot(path, cameras=["ego_view"])
    assert batch.lengths.tolist() == [416, 470, 470, 412, 328]
    assert batch.returns.tolist() == [1] * 5 and batch.terminals.sum() == 5
    listed = map(json.loads, (path / "meta/episodes.jsonl").read_text().splitlines())
    assert batch.episode_infos["task_name"].tolist() == [each["tasks"][0] for each in listed]
    with av.open(str(next(path.glob("videos/*/*/episode_000004.mp4")))) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert np.array_equal(batch[4].observations["images.ego_view"], frames)
    for cameras in ["egoview"], None:
        with pytest.raises(FormatError, match=r"\.mp4 is missing.* camera 'egoview'"):
            from_lerobot(path, cameras=cameras)
