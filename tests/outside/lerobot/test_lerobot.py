"""LeRobot reads what trajkit writes, and trajkit what LeRobot writes: make test-lerobot."""

import os
import tempfile

import numpy as np
import pytest
from gymnasium import spaces

from tests.io.lerobot.test_writing import robot
from trajkit import EnvSpec, StepType, TrajectoryBatch
from trajkit.io import FormatError, from_lerobot, to_lerobot
from trajkit.testing import assert_batches_equal, make_trajectory_batch

os.environ["HF_HUB_OFFLINE"] = "1"  # or a dataset that looks damaged is fetched from the Hub
_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_HOME"] = _CACHE.name
pytest.importorskip("lerobot")

from lerobot.configs.video import RGBEncoderConfig  # noqa: E402
from lerobot.datasets import LeRobotDataset, dataset_tools  # noqa: E402
from lerobot.datasets.aggregate import aggregate_datasets  # noqa: E402

pytestmark = pytest.mark.lerobot

CAMERA = {"shape": (64, 96, 3), "names": ["height", "width", "channels"]}
FEATURES = {
    "observation.images.top": {"dtype": "video", **CAMERA},
    "observation.images.wrist": {"dtype": "image", **CAMERA},
    "observation.state": {"dtype": "float32", "shape": (3,), "names": None},
    "action": {"dtype": "float32", "shape": (2,), "names": None},
    "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
}


def open_dataset(root):
    return LeRobotDataset("test/robot", root=root, video_backend="pyav")


def record(root, lengths, fps=30, **options):
    """Not yet finalized. Even episodes end with done."""
    rng = np.random.default_rng(lengths)
    features = {name: dict(each) for name, each in FEATURES.items()}
    dataset = LeRobotDataset.create(
        "test/robot", fps, features, root=root, video_backend="pyav", **options
    )
    for number, length in enumerate(lengths):
        for step in range(length):
            blocks = (
                rng.integers(256, size=(2, 4, 6, 3), dtype=np.uint8).repeat(16, 1).repeat(16, 2)
            )
            dataset.add_frame(
                {
                    "observation.images.top": blocks[0],
                    "observation.images.wrist": blocks[1],
                    "observation.state": rng.random(3, np.float32),
                    "action": rng.random(2, np.float32),
                    "next.reward": rng.random(1, np.float32),
                    "next.done": np.array([step == length - 1 and number % 2 == 0]),
                    "task": f"move {length}",
                }
            )
        dataset.save_episode(parallel_encoding=False)
    return dataset


def merge(roots, target):
    aggregate_datasets(["test/robot"] * len(roots), "test/merged", roots=roots, aggr_root=target)
    return target


def assert_lerobot_sees(root, batch):
    dataset = open_dataset(root)
    assert (len(dataset), dataset.num_episodes) == (batch.n_steps, len(batch))
    numbers = np.repeat(np.arange(len(batch)), batch.lengths)
    for row, number in enumerate(numbers):
        item = dataset[row]
        for key, values in batch.observations.items():
            seen = item[f"observation.{key}"].numpy()
            if f"observation.{key}" in dataset.meta.camera_keys:
                seen = np.rint(seen.transpose(1, 2, 0) * 255)
            np.testing.assert_array_equal(seen, values[row])
        np.testing.assert_array_equal(item["action"], batch.actions[row])
        assert item["next.reward"] == np.float32(batch.rewards[row])
        is_terminal = item["next.done"] and not item.get("next.truncated")
        assert bool(is_terminal) == batch.terminals[row]
        assert (item["episode_index"], item["task"]) == (
            number,
            batch.episode_infos["task_name"][number],
        )
    return dataset


@pytest.mark.parametrize(
    ("fps", "encoder"), [(30, None), (7, {"vcodec": "h264", "g": 12})], ids=["av1", "h264"]
)
def test_what_lerobot_records_merges_and_edits(fps, encoder, tmp_path):
    roots = [tmp_path / "first", tmp_path / "second"]
    for root, lengths in zip(roots, [(7, 19, 4), (11, 5)]):
        record(root, lengths, fps, rgb_encoder=encoder and RGBEncoderConfig(**encoder)).finalize()
    assert_lerobot_sees(roots[0], from_lerobot(roots[0]))

    merged = from_lerobot(merge(roots, tmp_path / "merged"))
    assert_batches_equal(merged, TrajectoryBatch.concatenate(*map(from_lerobot, roots)))
    assert_batches_equal(from_lerobot(tmp_path / "merged", [4, 1]), merged[[4, 1]])
    dataset = assert_lerobot_sees(tmp_path / "merged", merged)

    dataset_tools.delete_episodes(dataset, [1, 3], output_dir=tmp_path / "fewer")
    fewer = from_lerobot(tmp_path / "fewer")
    assert fewer.lengths.tolist() == [7, 4, 5]
    assert_lerobot_sees(tmp_path / "fewer", fewer)


def test_a_feature_with_two_axes(tmp_path):
    features = {
        "observation.touch": {"dtype": "int64", "shape": (2, 3)},
        "action": FEATURES["action"],
    }
    dataset = LeRobotDataset.create(
        "test/robot", 30, features, root=tmp_path / "a", video_backend="pyav"
    )
    for touch in (touches := np.arange(24).reshape(4, 2, 3)):
        dataset.add_frame(
            {"observation.touch": touch, "action": np.ones(2, np.float32), "task": "feel"}
        )
    dataset.save_episode()
    dataset.finalize()
    assert np.array_equal(from_lerobot(tmp_path / "a").observations["touch"], touches)


def test_a_recording_that_was_never_finalized(tmp_path):
    recorder = record(tmp_path / "open", (3, 4))
    with pytest.raises(FormatError, match=r"meta/episodes.*killed"):
        from_lerobot(tmp_path / "open")
    recorder.finalize()
    assert from_lerobot(tmp_path / "open").lengths.tolist() == [3, 4]


def test_lerobot_reads_merges_and_edits_what_is_written(tmp_path):
    batches, roots = [robot(), robot([6, 2], "terminal", seed=1)], [tmp_path / "a", tmp_path / "b"]
    for batch, root in zip(batches, roots):
        to_lerobot(batch, root, fps=30)
    dataset = assert_lerobot_sees(roots[0], batches[0])
    np.testing.assert_allclose(dataset.meta.stats["action"]["std"], batches[0].actions.std(0), 1e-5)
    chunks = LeRobotDataset(
        "test/robot",
        root=roots[0],
        video_backend="pyav",
        episodes=[2],
        delta_timestamps={"action": [0, 1 / 30]},
    )
    np.testing.assert_array_equal(chunks[1]["action"], batches[0][2].actions[1:3])

    both = TrajectoryBatch.concatenate(*batches)
    dataset = assert_lerobot_sees(merge(roots, tmp_path / "merged"), both)
    np.testing.assert_allclose(dataset.meta.stats["action"]["mean"], both.actions.mean(0), 1e-5)
    dataset_tools.delete_episodes(dataset, [0], output_dir=tmp_path / "fewer")
    fewer = from_lerobot(tmp_path / "fewer")
    assert_lerobot_sees(tmp_path / "fewer", both[1:])
    assert (fewer.observations["images.top"] == both[1:].observations["images.top"]).all()
    assert (
        fewer.step_types == both[1:].step_types
    ).all() and not fewer.last_observation_known.any()


def test_lerobot_reads_other_shapes(tmp_path):
    parts = {
        "cell": spaces.Discrete(9),
        "one": spaces.Box(0, 9, (1,)),
        "grid": spaces.Box(0, 255, (2, 3, 4), np.uint8),
    }
    batch = make_trajectory_batch(
        [2, 3], "timeout", EnvSpec(spaces.Dict(parts), spaces.Discrete(5))
    )
    to_lerobot(batch, tmp_path, fps=12.5)
    assert_lerobot_sees(tmp_path, batch.replace(episode_infos={"task_name": np.array(["", ""])}))


def test_lerobot_reads_text(tmp_path):
    batch = make_trajectory_batch([2], "timeout")
    spec = EnvSpec(spaces.Dict(mission=spaces.Text(9)), batch.env_spec.action_space)
    texts = {"observations": np.array(["go", "stop"]), "last_observations": np.array(["done"])}
    fields = {name: {"mission": each} for name, each in texts.items()}
    to_lerobot(batch.replace(env_spec=spec, **fields), tmp_path, fps=30)
    assert open_dataset(tmp_path)[1]["observation.mission"] == "stop"


def test_lerobot_records_more_into_what_is_written(tmp_path):
    to_lerobot(batch := robot(), tmp_path, fps=30)
    dataset = LeRobotDataset.resume("test/robot", root=tmp_path, video_backend="pyav")
    for step in range(3):
        frame = {f"observation.{key}": each[step] for key, each in batch.observations.items()}
        frame |= {"action": batch.actions[step], "next.reward": batch.rewards[[step]]}
        ending = {"next.done": np.array([step == 2]), "next.truncated": np.array([False])}
        dataset.add_frame({**frame, **ending, "task": "again"})
    dataset.save_episode()
    dataset.finalize()
    back = from_lerobot(tmp_path)
    assert back.last_observation_known.tolist() == [True, True, True, False]
    assert back.step_types[-1] == StepType.TERMINAL
    assert_lerobot_sees(tmp_path, back)
