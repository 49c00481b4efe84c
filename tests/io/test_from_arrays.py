"""Flat arrays of offline datasets, against transitions paired one row at a time."""

import os
import pickle
import warnings

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from trajkit import EnvSpec, StepType, TrajectoryBatch, load
from trajkit.cli import main
from trajkit.io import from_arrays
from trajkit.testing import make_trajectory_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
F, M, T, O = StepType.FIRST, StepType.MID, StepType.TERMINAL, StepType.TIMEOUT  # noqa: E741


def flat(marks, **changes):
    """A row for each mark: `T` a terminal, `O` a timeout, `B` both. Row i observes i + 1."""
    rows = np.arange(len(marks), dtype=np.float32)
    arrays = {
        "observations": rows[:, None] + 1,
        "actions": -rows[:, None],
        "rewards": 10 * rows,
        "terminals": np.array([mark in "TB" for mark in marks]),
        "timeouts": np.array([mark in "OB" for mark in marks]),
        **changes,
    }
    return {key: value for key, value in arrays.items() if value is not None}


def column(*values):
    return np.array(values, np.float32)[:, None]


def outline(batch):
    return {
        "rows": (-batch.actions[:, 0]).tolist(),
        "types": batch.step_types.tolist(),
        "last": batch.last_observations[:, 0].tolist(),
        "known": batch.last_observation_known.tolist(),
    }


def with_doubts(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        batch = from_arrays(*arguments, **options)
    return batch, "\n".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_d4rl_makes_up_no_final_observation(dtype, shape):
    arrays = flat("..T..O..")
    for key in ("terminals", "timeouts"):
        arrays[key] = arrays[key].astype(dtype).reshape(shape)
    arrays["rewards"] = arrays["rewards"].reshape(shape)
    batch = from_arrays(arrays, "d4rl")
    assert outline(batch) == {
        "rows": [0, 1, 2, 3, 4, 6],
        "types": [F, M, T, F, O, F],
        "last": [0, 6, 8],
        "known": [False, True, True],
    }
    assert batch.rewards.tolist() == [0, 10, 20, 30, 40, 60]
    assert all(array.flags.writeable for array in arrays.values())


@given(st.text("....TO", min_size=1, max_size=30))
def test_d4rl_has_the_transitions_that_its_own_loader_keeps(marks):
    """It pairs each row with the next, and skips timeouts and the last row."""
    marks = f".{marks}."
    batch, _ = with_doubts(flat(marks), "d4rl")
    expected = [
        (row + 1, 0 if mark == "T" else row + 2, 10 * row, mark == "T")
        for row, mark in enumerate(marks[:-1])
        if mark != "O"
    ]
    found = batch.observations[:, 0], batch.next_observations[:, 0], batch.rewards, batch.terminals
    assert list(zip(*found)) == expected


def test_d4rl_with_next_observations_keeps_every_row():
    batch, doubts = with_doubts(
        flat(".T.O...", next_observations=column(2, 20, 4, 40, 50, 7, 70)), "d4rl"
    )
    assert outline(batch) == {
        "rows": list(range(7)),
        "types": [F, T, F, O, F, F, M],
        "last": [20, 40, 50, 70],
        "known": [True] * 4,
    }
    assert "row 4: the next observations break" in doubts


def test_d4rl_without_timeouts_counts_steps():
    space = Box(-99, 99, (1,))
    batch = from_arrays(flat(".T......T", timeouts=None), "d4rl", env_spec=EnvSpec(space, space, 3))
    assert outline(batch)["types"] == [F, T, F, O, F, O, T]
    assert batch.env_spec.observation_space is space
    _, doubts = with_doubts(flat("....T"), "d4rl", env_spec=EnvSpec(space, space, 3))
    assert "row 4: a trajectory that ends here has more steps than the limit, 3" in doubts


@pytest.mark.parametrize(
    ("layout", "has_next"), [("d4rl", False), ("d4rl", True), ("transitions", True)]
)
def test_timeouts_that_nothing_shows_need_the_limit(layout, has_next):
    """With next observations, as D4RL's loader gives three episodes with `terminate_on_end`."""
    seen = column(*[0, 1, 2, 3] * 3)
    arrays = flat("." * 11, observations=seen[:-1], timeouts=None)
    arrays |= {"next_observations": seen[1:]} if has_next else {}
    with pytest.raises(ValueError, match=r"timed out.*max_episode_length.*`timeouts` of zeros"):
        from_arrays(arrays, layout)
    space = Box(-99, 99, (1,))
    batch, _ = with_doubts(arrays, layout, env_spec=EnvSpec(space, space, 4))
    assert len(batch) == 3 and (batch.next_observations == batch.observations + 1).all()
    assert len(from_arrays({**arrays, "timeouts": np.zeros(11)}, layout)) == 1


def test_repeated_terminals_are_kept_and_reported():
    batch, doubts = with_doubts(flat("..TTT.O.TBO"), "d4rl")
    assert outline(batch)["types"] == [F, M, T, T, T, O, F, T, T]
    assert "rows 3, 4, 9: a terminal straight after another" in doubts
    assert "row 9: both a terminal and a timeout" in doubts
    assert "row 10: a trajectory has one observation" in doubts


@pytest.mark.parametrize("resets", [False, True])
def test_timeouts_that_cut_one_run_are_told_from_resets(resets):
    angles = np.arange(201) / 20
    path = np.stack([np.cos(angles), np.sin(angles)], 1)
    if resets:
        path = path[np.arange(201) % 20]
    arrays = flat(("." * 19 + "O") * 10, observations=path[:-1])
    batch, doubts = with_doubts(arrays, "d4rl")
    assert batch.lengths.tolist() == [19] * 10
    assert np.array_equal(batch.last_observations, path[19::20])
    assert ("rows 19, 39, " in doubts and "one continuous run" in doubts) != resets

    # Next observations that were made by shifting are true only for the continuous run.
    batch, doubts = with_doubts({**arrays, "next_observations": path[1:]}, "transitions")
    assert batch.lengths.tolist()[:-1] == [19 if resets else 20] * 9
    assert batch.timeouts.sum() == 10
    assert ("may be from a reset" if resets else "goes on through a timeout") in doubts


def test_a_terminal_that_was_paired_with_the_next_start_is_unknown():
    """As D4RL's loader leaves it, with the timeout's row, which observed 6, gone."""
    arrays = flat(
        ".T....T",
        observations=column(1, 2, 3, 4, 5, 7, 8),
        next_observations=column(2, 3, 4, 5, 6, 8, 9),
        timeouts=None,
    )
    batch, doubts = with_doubts(arrays, "transitions")
    assert outline(batch) == {
        "rows": list(range(7)),
        "types": [F, T, F, M, M, F, T],
        "last": [0, 6, 0],
        "known": [False, True, False],
    }
    assert doubts.count("\n") == 0
    assert "rows 1, 6: a terminal's next observation" in doubts
    arrays["terminals"][4] = True  # now the row that is gone began an episode
    assert not with_doubts(arrays, "transitions")[0].last_observation_known.any()


@given(st.integers(0, 10**6))
def test_transitions_give_back_the_batch(seed):
    rng = np.random.default_rng(seed)
    whole = make_trajectory_batch(
        rng.integers(2, 6, 5), list(rng.choice(["terminal", "timeout", "fragment"], 5)), seed=seed
    )
    arrays = {
        name: getattr(whole, name)
        for name in ("observations", "next_observations", "actions", "rewards")
    }
    arrays |= {"terminations": whole.terminals, "truncations": whole.timeouts}
    batch = from_arrays(arrays, "transitions", env_spec=whole.env_spec)
    assert batch == whole.replace(env_infos={}, agent_infos={})


@pytest.mark.parametrize(
    "arrays",
    [
        flat("..T.T", qpos=np.arange(5)),
        flat(".TTTT", qpos=np.arange(5), valids=np.array([1.0, 1, 0, 1, 0])),
        flat(
            ".TT",
            observations=column(1, 2, 4),
            next_observations=column(2, 3, 5),
            actions=-column(0, 1, 3),
            qpos=np.array([0, 1, 3]),
        ),
    ],
    ids=["file", "compact", "regular"],
)
def test_ogbench_s_terminals_are_boundaries(arrays):
    batch = from_arrays(
        {k: v for k, v in arrays.items() if k not in ("rewards", "timeouts")}, "ogbench"
    )
    assert outline(batch) == {
        "rows": [0, 1, 3],
        "types": [F, O, O],
        "last": [3, 5],
        "known": [True] * 2,
    }
    assert batch.rewards.tolist() == [0, 0, 0]
    assert batch.env_infos["qpos"].tolist() == [0, 1, 3]


@pytest.mark.parametrize(
    "arrays",
    [
        flat("....T..T", masks=np.array([1.0, 0, 1, 0, 0, 1, 1, 0])),
        flat("...TT.TT", masks=[1, 0, 1, 0, 1, 1, 1, 1], valids=[1, 1, 1, 1, 0, 1, 1, 0]),
        flat(
            "...T.T",
            observations=column(1, 2, 3, 4, 6, 7),
            next_observations=column(2, 3, 4, 5, 7, 8),
            actions=-column(0, 1, 2, 3, 5, 6),
            masks=[1, 0, 1, 0, 1, 1],
        ),
    ],
    ids=["file", "compact", "regular"],
)
def test_ogbench_s_steps_at_the_goal_are_not_bootstrapped(arrays, tmp_path):
    np.savez(source := tmp_path / "in.npz", **arrays)
    assert main(["convert", str(source), str(tmp_path / "out"), "--layout=ogbench"]) == 0
    for batch in from_arrays(arrays, "ogbench"), load(tmp_path / "out"):
        assert outline(batch) == {
            "rows": [0, 1, 2, 3, 5, 6],
            "types": [F, T, F, T, F, O],
            "last": [3, 5, 8],
            "known": [True] * 3,
        }


def write(path, arrays):
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(arrays)


@pytest.mark.parametrize("name", ["in.npz", "in.hdf5"])
def test_files_and_the_command(tmp_path, name, capsys):
    extra = {"infos/goal": np.arange(6), "metadata/policy/bias": np.ones(6), "seed": np.array(3)}
    pixels = {"observations/eye": np.ones((6, 2, 2), np.uint8), "observations/hand": np.arange(6)}
    write(source := tmp_path / name, flat(".TT..O", observations=None, **pixels, **extra))
    batch, doubts = with_doubts(source, "d4rl")
    assert {key: own.tolist() for key, own in batch.env_infos.items()} == {"goal": [0, 1, 2, 3, 4]}
    assert batch.last_observations["hand"].tolist() == [0, 0, 5]
    assert batch.env_spec.observation_space["eye"].high.tolist() == [[255, 255]] * 2
    assert batch.check() == []
    assert "'seed' does not have 6 rows" in doubts

    out = tmp_path / "out.traj"
    assert main(["convert", str(source), str(out), "--layout", "d4rl"]) == 0
    assert isinstance(load(out), TrajectoryBatch) and load(out) == batch
    printed = capsys.readouterr().out
    assert "Doubtful: row 2: a terminal straight after another" in printed
    assert "unknown: 2" in printed

    before = source.read_bytes()
    assert main(["convert", str(source), str(source), "--layout", "d4rl"]) == 2
    assert source.read_bytes() == before
    source.write_bytes(before[: len(before) // 2])
    assert main(["convert", str(source), str(out), "--layout", "d4rl"]) == 2
    assert "Cannot read" in capsys.readouterr().err
    assert load(out) == batch


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    write(tmp_path / "a.npz", flat(".T", infos=np.array([Marker(), Marker()])))
    (tmp_path / "b.npz").write_bytes(pickle.dumps(Marker()))
    for name, message in [("a.npz", "'infos' cannot be read"), ("b.npz", "not an .npz or HDF5")]:
        with pytest.raises(ValueError, match=message):
            from_arrays(tmp_path / name, "d4rl")
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("arrays", "layout", "message"),
    [
        (flat(".T"), "minari", "one of d4rl, ogbench, transitions"),
        (flat(".T"), "transitions", "needs next_observations"),
        (flat(".T", rewards=np.ones(3)), "d4rl", r"equally many rows.*'rewards': \(3,\)"),
        (flat(""), "d4rl", "at least one"),
        (flat("O"), "d4rl", "hold no step"),
        (flat(".T", terminals=np.array([0, np.nan])), "d4rl", "0 or 1, but has nan in row 1"),
        (flat(".T", timeouts=np.zeros((2, 2))), "d4rl", r"timeouts must be.*\(2, 2\)"),
        (flat(".O.T", rewards=np.array([0, 0, 0, np.inf])), "d4rl", r"rewards\[3\] is inf"),
        (flat(".T", next_observations=np.ones((2, 3))), "d4rl", "same dimensionality"),
        (flat(".T", actions=np.array(["a", "b"])), "d4rl", "Give env_spec"),
    ],
)
def test_bad_input(arrays, layout, message):
    with pytest.raises(ValueError, match=message):
        from_arrays(arrays, layout)
