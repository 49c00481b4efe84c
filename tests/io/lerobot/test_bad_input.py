import os
import shutil

import numpy as np
import pytest

from tests.io.lerobot.datasets import CAMERAS, edit_info, edit_rows, make, write_video
from trajkit.io import FormatError, from_lerobot

DATA = "data/chunk-000/file-000.parquet"
LISTING = "meta/episodes/chunk-000/file-000.parquet"
VIDEO = f"videos/{CAMERAS[0]}/chunk-000/file-000.mp4"
OLD_VIDEO = f"videos/chunk-000/{CAMERAS[0]}/episode_000001.mp4"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return {each: make(tmp_path_factory.mktemp("sound"), each) for each in ("v2.1", "v3.0")}


@pytest.fixture
def root(sound, tmp_path):
    return shutil.copytree(sound["v3.0"], tmp_path / "dataset")


def refusal(root, error=FormatError, **options):
    with pytest.raises(error) as caught:
        from_lerobot(root, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def cut(path, count=30):
    os.truncate(path, path.stat().st_size - count)


def cut_after_its_index(path):
    write_video(path, range(22), movflags="faststart")
    cut(path)


def blank_the_frames(path):
    data = path.read_bytes()
    stop = data.index(b"moov") - 4
    path.write_bytes(data[: stop - 100] + bytes(100) + data[stop:])


def make_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


def info(**changes):
    return lambda path: edit_info(path.parents[1], **changes)


def row(number, **changes):
    return lambda path: edit_rows(path, lambda rows: rows[number].update(changes))


DAMAGE = [
    (DATA, cut, "is truncated: it has no parquet footer. A recorder that is killed"),
    (LISTING, cut, "is truncated: it has no parquet footer. A recorder that is killed"),
    ("meta/episodes", shutil.rmtree, "lists 0 and 0. A recorder that is killed"),
    ("meta/info.json", cut, "is damaged"),
    ("meta/info.json", lambda path: path.write_text("[" * 100_000), "is damaged"),
    ("meta/info.json", info(total_frames=23), "counts 3 episodes and 23 frames"),
    ("meta/info.json", info(total_episodes=4), "counts 4 episodes"),
    ("meta/info.json", info(codebase_version="v1.6"), "has the version 'v1.6'"),
    ("meta/info.json", info(fps=0), "its fps is 0"),
    ("meta/info.json", info(features=None), "is damaged"),
    ("meta/info.json", info(data_path=f"../dataset/{DATA}"), "leaves the dataset's folder"),
    ("meta/info.json", info(data_path=f"/{DATA}"), "leaves the dataset's folder"),
    ("meta/info.json", info(video_path="..\\{video_key}.mp4"), "leaves the dataset's folder"),
    ("meta/info.json", info(data_path="{other}"), "it lacks 'other'"),
    ("meta/tasks.parquet", os.remove, "is missing"),
    (LISTING, row(0, length=0), "the length of episode 0 must be"),
    (DATA, os.remove, "is missing"),
    (DATA, make_a_pipe, "is missing"),
    (DATA, lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
    (DATA, lambda path: path.write_bytes(b"PAR1" + bytes(50) + b"PAR1"), "is damaged"),
    (DATA, lambda path: edit_rows(path, list.pop), "it has 21 rows, but the metadata counts 22"),
    (DATA, lambda path: edit_rows(path, list.reverse), "rows of episode 0 are not in order"),
    (DATA, row(5, episode_index=0), "it has 6 rows of episode 0, but the metadata counts 5"),
    (DATA, row(5, action=[1.0]), "the rows of 'action' have from 1 to 3 values"),
    (DATA, row(5, action=None), "'action' has missing values"),
    (DATA, row(5, task_index=9), "task_index 9"),
    (DATA, row(0, **{"next.reward": 1.0}), "reward has values that are missing"),
    (VIDEO, os.remove, "is missing. To read without the camera 'top', give cameras=[]"),
    (VIDEO, lambda path: cut(path, path.stat().st_size // 2), "truncated"),
    (VIDEO, cut_after_its_index, "is truncated: it holds"),
    (VIDEO, blank_the_frames, "cannot be decoded"),
    (VIDEO, lambda path: write_video(path, range(21)), "it has 3 frames of episode 2"),
    (OLD_VIDEO, lambda path: write_video(path, range(12)), "it has 12 frames of episode 1"),
    (OLD_VIDEO, lambda path: write_video(path, range(14)), "it has 14 frames of episode 1"),
    ("meta/episodes.jsonl", lambda path: cut(path, 5), "is damaged"),
]


@pytest.mark.parametrize(("name", "damage", "cause"), DAMAGE, ids=range(len(DAMAGE)))
def test_one_line_names_the_file_and_the_cause(name, damage, cause, sound, tmp_path):
    (source,) = [each for each in sound.values() if (each / name).exists()][-1:]
    root = shutil.copytree(source, tmp_path / "dataset")
    damage(root / name)
    message = refusal(root)
    assert str(root / name) in message and cause in message


def test_a_playlist_in_place_of_a_video_is_not_followed(root):
    (root / VIDEO).rename((root / VIDEO).with_name("other.mp4"))
    (root / VIDEO).write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert "is not an MP4 video" in refusal(root)


def test_an_image_outside_the_folder_is_not_opened(root):
    edit_info(root, camera={"dtype": "image"})
    cell = {"bytes": None, "path": "../secret.png"}
    edit_rows(root / DATA, lambda rows: [each.update({CAMERAS[0]: cell}) for each in rows])
    assert "'../secret.png' leaves the dataset's folder" in refusal(root)


def test_what_would_not_fit_is_refused_before_it_is_decoded(root):
    (root / VIDEO).write_bytes(b"never looked at")
    edit_info(root, camera={"shape": [10**6, 10**6, 3]})
    message = refusal(root, MemoryError)
    assert all(option in message for option in ("episodes", "cameras", "image_size", "convert"))


def test_a_depth_map_is_not_taken_for_a_picture(root):
    edit_info(root, camera={"info": {"is_depth_map": True}})
    assert "cameras=[]" in refusal(root, ValueError)


def test_bad_arguments(root):
    assert "no camera 'side'. Its cameras are ['top']" in refusal(root, ValueError, cameras="side")
    assert "(height, width)" in refusal(root, ValueError, image_size=96)
    assert "image_size" in refusal(root, ValueError, image_size=(0, 4))
    assert "No episode 3" in refusal(root, IndexError, episodes=[3])
    assert "Nothing is downloaded" in refusal("lerobot/pusht", FileNotFoundError)


@pytest.mark.slow
@pytest.mark.parametrize("name", [DATA, LISTING, VIDEO, "meta/tasks.parquet", "meta/info.json"])
def test_random_damage_is_refused_or_harmless_to_the_reader(name, root):
    rng, data, refused = np.random.default_rng(0), (root / name).read_bytes(), 0
    for _ in range(60):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        (root / name).write_bytes(changed.tobytes())
        try:
            assert from_lerobot(root).lengths.tolist() == [5, 13, 4]
        except (FormatError, MemoryError) as error:
            assert str(root) in str(error) and "\n" not in str(error)
            refused += 1
    assert refused
