import json
import os
import weakref

import gymnasium
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from tests.io.lerobot.datasets import edit_rows, make
from trajkit import Collector, EnvSpec, TrajectoryBatch
from trajkit.io import Dataset, Episodes, FormatError, from_lerobot, to_lerobot
from trajkit.io._lerobot import series, statistics, writer
from trajkit.testing import assert_batches_equal, make_trajectory_batch

FRAME, VECTOR = spaces.Box(0, 255, (5, 7, 3), np.uint8), spaces.Box(-9, 9, (2,))
ROBOT = EnvSpec(spaces.Dict({"images.top": FRAME, "state": VECTOR}), VECTOR, 10)


def robot(lengths=(3, 2, 4), endings=("terminal", "timeout", "timeout"), **options):
    batch = make_trajectory_batch(lengths, endings, ROBOT, **options)
    rng = np.random.default_rng(batch.n_steps)
    fields = {
        name: {**old, "images.top": rng.integers(256, size=old["images.top"].shape, dtype=np.uint8)}
        for name in ("observations", "last_observations")
        for old in [getattr(batch, name)]
    }
    tasks = np.array([f"task {k % 2}" for k in range(len(batch))])
    return batch.replace(**fields, episode_infos={"task_name": tasks})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "robot"


def test_a_round_trip_keeps_everything(path):
    batch = robot(
        [3, 1, 4, 2, 2],
        ["terminal", "timeout", "timeout", "fragment", "terminal"],
        start_steps=[0, 0, 0, 0, 3],
        history=True,
    )
    notes = np.array([{"a": 1}, None, "b"] * 4, object)
    batch = batch.replace(
        env_infos={"success": np.arange(12) == 2, "deep": {"note": notes}},
        agent_infos={"value": np.arange(12.0)},
        last_agent_infos={"value": np.arange(5.0)},
    )
    to_lerobot(batch, path, fps=10)
    back = from_lerobot(path)
    assert_batches_equal(back, batch, dtypes=True, provenance=True)
    assert back.is_whole.tolist() == [True, True, True, False, False]
    assert (
        list(back.env_spec.observation_space) == list(back.observations) == list(batch.observations)
    )


def test_an_unknown_final_observation_stays_unknown(tmp_path, path):
    batch = from_lerobot(make(tmp_path / "source", next_done=np.arange(22) == 4))
    to_lerobot(batch, path, fps=30)
    assert_batches_equal(from_lerobot(path), batch, dtypes=True)


def test_final_frames_are_resized_and_left_out_with_the_others(path):
    batch = robot([2], "timeout")
    batch = batch.replace(
        last_observations={key: each[:1] for key, each in batch.observations.items()}
    )
    to_lerobot(batch, path, fps=10)
    small = from_lerobot(path, image_size=(3, 4))
    assert small.last_observations["images.top"].shape == (1, 3, 4, 3)
    assert (small.last_observations["images.top"][0] == small.observations["images.top"][0]).all()
    assert list(from_lerobot(path, cameras=[]).last_observations) == ["state"]


def test_the_endings_are_in_lerobots_own_columns(path):
    to_lerobot(batch := robot(), path, fps=10, task="stack")
    (path / "meta/trajkit.traj").unlink()
    back = from_lerobot(
        path,
    )
    assert (back.step_types == batch.step_types).all() and not back.last_observation_known.any()
    assert back.episode_infos["task_name"].tolist() == ["stack"] * 3


def test_final_observations_of_other_episodes_are_refused(path):
    to_lerobot(robot(), path, fps=10)
    edit_rows(
        path / "data/chunk-000/file-000.parquet", lambda rows: rows[2].update(action=[0.0, 0.0])
    )
    with pytest.raises(FormatError, match=r"trajkit\.traj does not match episode 0.*Delete"):
        from_lerobot(path)


@pytest.mark.parametrize(
    ("space", "leaves"),
    [
        (spaces.Discrete(50), {"state": lambda x: x}),
        (FRAME, {"image": lambda x: x}),
        (spaces.Box(0, 255, (2, 3, 4), np.uint8), {"state": lambda x: x}),
        (
            spaces.Tuple([spaces.MultiBinary(3), spaces.Dict(a=spaces.Box(0, 9, (1,), float))]),
            {"0": lambda x: x[0], "1.a": lambda x: x[1]["a"]},
        ),
    ],
)
def test_other_spaces(space, leaves, path):
    batch = make_trajectory_batch([2, 3], "timeout", EnvSpec(space, space), np.ones((5, 2)))
    to_lerobot(batch, path, fps=2.5)
    back = from_lerobot(path)
    observations, last = (
        {key: leaf(each) for key, leaf in leaves.items()}
        for each in (batch.observations, batch.last_observations)
    )
    spec = EnvSpec(back.env_spec.observation_space, space)
    expected = batch.replace(
        env_spec=spec,
        observations=observations,
        last_observations=last,
        episode_infos={"task_name": np.array(["", ""])},
    )
    assert_batches_equal(back, expected, dtypes=True)


def test_text_observations(path):
    space = spaces.Dict(mission=spaces.Text(30, charset="abcgot ü"), state=VECTOR)
    batch = make_trajectory_batch([1, 2], "timeout", EnvSpec(VECTOR, VECTOR))
    missions = np.array(["go", "go to ü", "go to b"])
    batch = batch.replace(
        env_spec=EnvSpec(space, VECTOR),
        observations={"mission": missions, "state": batch.observations},
        last_observations={"mission": missions[1:], "state": batch.last_observations},
        episode_infos={"task_name": np.array(["a", "b"])},
    )
    to_lerobot(batch, path, fps=10)
    assert_batches_equal(from_lerobot(path), batch)


@pytest.mark.parametrize("kind", ["batches", "dataset", "episodes"])
def test_fragments_are_joined(kind, tmp_path, path):
    whole = robot([5, 3], "timeout", provenance=True)
    pieces = whole.chunk(2).split()
    dataset = Dataset(tmp_path / "pieces.traj", "a")
    for piece in pieces:
        dataset.append(piece)
    source = {"batches": iter(pieces), "dataset": dataset, "episodes": Episodes(dataset)}[kind]
    to_lerobot(source, path, fps=10)
    assert_batches_equal(from_lerobot(path), whole)


@pytest.mark.slow
def test_a_collectors_batches(path):
    with Collector(
        lambda: gymnasium.make("CartPole-v1"),
        lambda seen: np.zeros(len(seen), int),
        n_envs=2,
        steps=40,
        seed=0,
    ) as collector:
        batches = [collector.collect() for _ in range(3)]
    to_lerobot(batches, path, fps=50)
    back, expected = from_lerobot(path), TrajectoryBatch.concatenate(*batches).join_fragments()
    back, expected = (each[np.argsort(each.provenance["episode_id"])] for each in (back, expected))
    assert back.env_spec.action_space == expected.env_spec.action_space
    assert (back.step_types == expected.step_types).all() and not back.is_whole.all()
    assert (back.last_observations["state"] == expected.last_observations).all()


def test_statistics_are_those_of_all_the_values(path, monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK_VALUES", 8)
    to_lerobot(batch := robot(), path, fps=10)
    total = json.loads((path / "meta/stats.json").read_text())
    record = pq.ParquetFile(path / "meta/episodes/chunk-000/file-000.parquet").read().to_pylist()[2]
    for part, read in [
        (batch, lambda name, key: total[name][key]),
        (batch[2], lambda name, key: record[f"stats/{name}/{key}"]),
    ]:
        for name, values in {
            "observation.images.top": part.observations["images.top"].reshape(-1, 3, 1, 1) / 255,
            "observation.state": part.observations["state"].astype(float),
            "action": part.actions.astype(float),
            "next.reward": part.rewards[:, None].astype(float),
        }.items():
            expected = {key: getattr(values, key)(0) for key in ("min", "max", "mean", "std")}
            expected |= {f"q{q:02}": np.percentile(values, q, 0) for q in (1, 10, 50, 90, 99)}
            for key, value in (expected | {"count": np.array([part.n_steps])}).items():
                assert np.shape(read(name, key)) == value.shape
                np.testing.assert_allclose(read(name, key), value, atol=1e-12)


def test_large_data_goes_to_several_files_and_row_groups(path, monkeypatch):
    for name, value in ("FILE_MB", 1e-6), ("CHUNK_FILES", 2), ("_GROUP_BYTES", 1):
        monkeypatch.setattr(series, name, value)
    monkeypatch.setattr(writer, "_PART_BYTES", 400)
    to_lerobot(batch := robot(), path, fps=10)
    assert pq.ParquetFile(path / "data/chunk-001/file-000.parquet").num_row_groups == 2
    assert_batches_equal(from_lerobot(path), batch)


def test_written_episodes_are_let_go(path):
    frames = []

    def batches():
        for _ in range(4):
            batch = robot([2], "terminal")
            frames.append(weakref.ref(batch.observations["images.top"]))
            assert all(each() is None for each in frames[:-2])
            yield batch

    to_lerobot(batches(), path, fps=10)
    assert len(from_lerobot(path)) == 4


def test_a_failure_leaves_nothing(tmp_path, path):
    def batches():
        yield robot()
        assert not path.exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        to_lerobot(batches(), path, fps=10)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("room", [100, 3000, 9000])
def test_a_full_disk_leaves_nothing(room, tmp_path, path, room_for):
    with room_for(room), pytest.raises(OSError):
        to_lerobot(robot(), path, fps=10)
    assert os.listdir(tmp_path) == []


def test_only_an_empty_folder_is_replaced(tmp_path):
    to_lerobot(batch := robot(), tmp_path, fps=10)
    with pytest.raises(FileExistsError, match="already exists"):
        to_lerobot(batch[0], tmp_path, fps=10)
    assert len(from_lerobot(tmp_path)) == 3


def test_refusals(tmp_path, path):
    def of(space):
        return make_trajectory_batch([2], "terminal", EnvSpec(space, VECTOR))

    plain = of(VECTOR)
    for batches, fps, cause in [
        ([], 10, "at least one episode"),
        (plain, 0, "fps must be"),
        (plain.replace(env_infos={"x": np.array([object()] * 2)}), 10, r"store env_infos\['x'\]"),
        (of(spaces.Dict({"a/b": VECTOR})), 10, "allows no /"),
        (of(spaces.Dict({"a.b": VECTOR, "a": spaces.Dict(b=VECTOR)})), 10, "both be written"),
        ([plain, of(spaces.Box(-9, 9, (3,)))], 10, "space"),
        ([plain, plain.replace(actions=np.full((2, 2), 0.1))], 10, "float32 in the first episode"),
    ]:
        with pytest.raises(ValueError, match=cause):
            to_lerobot(batches, path, fps=fps)
    assert os.listdir(tmp_path) == []
