"""robomimic's files, against the arrays that were written."""

import json
import tracemalloc

import numpy as np
import pytest

from tests.io.helpers import refusal, shared_file
from trajkit.cli import main
from trajkit.data import _columns as columns
from trajkit.io import Dataset, from_arrays, from_robomimic

h5py = pytest.importorskip("h5py")


def demo(number, **changes):
    """It has `number + 2` steps."""
    steps = number + 2
    seen = 100.0 * number + np.arange(steps + 1)[:, None]
    eye = np.broadcast_to(seen[..., None, None], (steps + 1, 1, 2, 3)).astype(np.uint8)
    arrays = {
        "obs/arm/joints": seen[:-1],
        "obs/arm/hand": -seen[:-1],
        "obs/eye": eye[:-1],
        "next_obs/arm/joints": seen[1:],
        "next_obs/arm/hand": -seen[1:],
        "next_obs/eye": eye[1:],
        "states": 2 * seen[:-1],
        "actions": 3 * seen[:-1],
        "rewards": np.arange(steps) == steps - 1.0,
        "dones": (np.arange(steps) >= steps - 2).astype(int),
        **changes,
    }
    return {key: array for key, array in arrays.items() if array is not None}


@pytest.fixture
def write(tmp_path):
    def write(count=3, without=(), edit=lambda file: None):
        with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
            for number in range(count):
                group = file.create_group(f"data/demo_{number}")
                group.attrs["num_samples"] = number + 2
                group.update({k: v for k, v in demo(number).items() if not k.startswith(without)})
            file["data"].attrs["total"] = sum(range(2, count + 2))
            file["data"].attrs["env_args"] = json.dumps({"env_name": "Lift"})
            file["mask/valid"] = np.array([f"demo_{count - 1}", "demo_1"], "S")
            edit(file)
        return path

    return write


def test_every_row_is_a_step_and_dones_end_nothing(write):
    batch = from_robomimic(write(11))
    assert batch.lengths.tolist() == list(range(2, 13))
    assert batch.timeouts.sum() == 11 and batch.is_whole.all() and batch.check() == []
    assert batch.episode_infos["task_name"].tolist() == ["Lift"] * 11
    for number, episode in enumerate(batch):
        found = {
            "obs/arm/joints": episode.observations["arm"]["joints"],
            "actions": episode.actions,
            "next_obs/eye": episode.next_observations["eye"],
            "rewards": episode.rewards,
            "dones": episode.env_infos["done"],
        }
        assert columns.equal(found, {key: demo(number)[key] for key in found})


def test_splits_episodes_and_keys(write):
    path = write(4)
    assert from_robomimic(path, split="valid").lengths.tolist() == [3, 5]
    assert from_robomimic(path, [1], split="valid").lengths.tolist() == [5]
    batch = from_robomimic(path, [2, 0], keys=["arm/hand"])
    assert batch.lengths.tolist() == [4, 2]
    assert columns.equal(batch.last_observations, {"arm": {"hand": np.array([[-204], [-2]])}})
    both = from_robomimic(path, keys=["states", "eye"], ending="terminal")
    assert set(both.observations) == {"states", "eye"} and not both.last_observation_known.any()


def test_a_file_of_states_alone(write):
    batch = from_robomimic(write(without=("obs", "next_obs", "rewards", "dones")))
    assert columns.equal(batch[1].observations, {"states": demo(1)["states"]})
    assert not batch.rewards.any() and not batch.last_observation_known.any()


def test_the_ending_is_asked_for_where_replay_would_lose_the_only_reward(write, capsys):
    path = write(without=("next_obs",))
    assert "only reward of demo_0" in refusal(capsys, path)
    assert main(["inspect", str(path)]) == 0
    assert from_robomimic(path, ending="terminal").terminals.sum() == 3
    assert from_robomimic(path, ending="timeout").timeouts.sum() == 3
    with pytest.raises(ValueError, match="ending must be"):
        from_robomimic(path, ending="done")


def test_other_arrays_are_infos_if_all_demos_have_them_alike(write):
    def edit(file):
        for number, group in enumerate(file["data"].values()):
            group["action_dict/rot"] = np.full((number + 2, 2), number)
            group["objects"] = np.ones((number + 2, number + 1))
        group["last_only"] = np.ones(number + 2)

    infos = from_robomimic(write(edit=edit)).env_infos
    assert set(infos) == {"done", "action_dict"}
    assert infos["action_dict"]["rot"][:, 0].tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 2]


@pytest.mark.slow
def test_isaac_lab_s_file():
    path = shared_file("robomimic_isaaclab", "generated_dataset_small.hdf5")
    batch = from_robomimic(path)
    assert (len(batch), batch.n_steps) == (10, 2328) and batch.episode_infos["success"].all()
    with h5py.File(path) as file:
        for number, episode in enumerate(batch):
            assert np.array_equal(episode.actions, file[f"data/demo_{number}/actions"])
    # Its states are those after each action, so they are moved to where they were observed.
    states = from_robomimic(path, keys=["states"])
    cube = states.observations["states"]["rigid_object"]["cube_1"]["root_pose"]
    assert np.allclose(cube[:, 3:], batch.observations["cube_orientations"][:, :4], atol=1e-6)
    assert states.last_observation_known.all()


def test_the_commands(write, tmp_path, capsys):
    path, out = write(5), tmp_path / "out.traj"
    assert main(["convert", str(path), str(out)]) == 0
    assert "5 trajectories, 20 steps, from the layout robomimic" in capsys.readouterr().out
    assert Dataset(out)[:] == from_robomimic(path)
    options = ["--episodes", "3:5", "0", "--keys", "eye", "--ending", "terminal"]
    assert main(["convert", str(path), str(out), *options]) == 0
    expected = from_robomimic(path, [3, 4, 0], keys="eye", ending="terminal")
    assert Dataset(out).episodes()[:] == expected
    Dataset(out, "a").append(expected)
    assert main(["inspect", str(path), "--split", "valid"]) == 0
    assert "2 (0 terminal, 2 timeout, 0 unfinished)" in capsys.readouterr().out
    for options, message in [
        (["--split", "train"], "no split 'train', but ['valid']"),
        (["--keys", "arm/foot"], "no observation 'arm/foot'"),
        (["--episodes", "5"], "No episode 5"),
        (["--cameras", "arm"], "no camera 'arm', but ['eye']"),
        (["--image-size", "0"], "takes a height and a width"),
        (["--max-episode-length", "9"], "does not apply to robomimic"),
    ]:
        assert message in refusal(capsys, path, *options)


@pytest.mark.slow
def test_the_wrong_reader_and_a_bad_span_are_told_what_would_work(write, capsys):
    path = write()
    with pytest.raises(ValueError, match="use from_robomimic"):
        from_arrays(path, "d4rl")
    with pytest.raises(SystemExit):
        main(["inspect", str(path), "--episodes", "5:"])
    assert "expected N or START:STOP" in capsys.readouterr().err


def test_convert_takes_cameras_and_an_image_size(write, tmp_path):
    pytest.importorskip("av")
    path, out = write(), tmp_path / "out.traj"
    assert main(["convert", str(path), str(out), "--cameras"]) == 0
    assert Dataset(out)[:] == from_robomimic(path, keys=["arm"])
    assert main(["convert", str(path), str(out), "--cameras", "eye", "--image-size", "4", "6"]) == 0
    seen, whole = Dataset(out)[:].next_observations, from_robomimic(path).next_observations
    assert seen["eye"].shape == (9, 4, 6, 3) and columns.equal(seen["arm"], whole["arm"])
    assert np.allclose(seen["eye"], whole["eye"][:, :, :1].astype(int), atol=2)


def test_convert_holds_one_episode_and_reading_holds_no_frame_twice(tmp_path):
    frames = np.ones((100, 100, 100, 3), np.uint8)
    with h5py.File(path := tmp_path / "demos.hdf5", "w") as file:
        for number in range(4):
            file.create_group(f"data/demo_{number}").update(states=frames, actions=np.ones(100))

    def peak(job):
        job()  # imports are not counted
        tracemalloc.start()
        try:
            job()
            return tracemalloc.get_traced_memory()[1] / frames.nbytes
        finally:
            tracemalloc.stop()

    assert 1 < peak(lambda: main(["convert", str(path), str(tmp_path / "out")])) < 1.5
    assert 4 < peak(lambda: from_robomimic(path)) < 5.5


def replace(name, value=None, **options):
    def edit(file):
        del file[name]
        if options:
            file.create_dataset(name, **options)
        elif value is not None:
            file[name] = value

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replace("data/demo_2/actions"), "demo_2 has no actions"),
        (replace("data/demo_2"), "total is 9 steps, but its demos have 5"),
        (replace("data/demo_2/rewards", np.ones(3)), "4 steps, but /data/demo_2/rewards has"),
        (replace("data/demo_2/rewards", np.full(4, np.nan)), "is nan"),
        (replace("data/demo_2/obs/eye"), "obs/eye are missing in demo_2"),
        (replace("data/demo_2/obs/eye", np.array([b"a"] * 4)), "eye is not numbers"),
        (replace("data/demo_2/obs/eye", shape=(4, 1, 2, 3), dtype="u1"), "not all of it"),
        (replace("data/demo_2/obs", h5py.SoftLink("/data/demo_2")), "linked more than once"),
        (replace("data/demo_2", h5py.ExternalLink("../b.h5", "/")), "stored in another file"),
    ],
)
def test_bad_files(write, capsys, edit, message):
    line = refusal(capsys, write(edit=edit))
    assert "demos.hdf5" in line and message in line


def test_damage_in_a_later_demo_leaves_no_output(write, capsys):
    path = write(edit=replace("data/demo_2/actions", data=np.ones((4, 1)), compression="gzip"))
    with h5py.File(path) as file:
        start = file["data/demo_2/actions"].id.get_chunk_info(0).byte_offset
    data = path.read_bytes()
    path.write_bytes(data[:start] + bytes(8) + data[start + 8 :])
    assert f"Cannot read {path}" in refusal(capsys, path)
    path.write_bytes(data[:-100])
    assert "truncated" in refusal(capsys, path)


def test_what_would_not_fit_in_memory_is_refused_with_the_options(write, monkeypatch, tmp_path):
    monkeypatch.setattr("trajkit.io._demonstrations.memory_limit", lambda: 300)
    with pytest.raises(MemoryError, match=r"episodes.*keys.*trajkit convert"):
        from_robomimic(path := write())
    assert len(from_robomimic(path, [0])) == 1
    assert main(["convert", str(path), str(tmp_path / "out.traj")]) == 0
