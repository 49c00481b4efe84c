"""Flat arrays in other libraries' files: d3rlpy's, finding the layout, and bad ones."""

import io
import zipfile

import numpy as np
import pytest

from tests.io.helpers import refusal, shared_file
from tests.io.test_from_arrays import F, M, O, T, column, flat, outline, with_doubts, write
from trajkit import load
from trajkit.cli import main
from trajkit.io import Dataset, from_arrays

h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_d3rlpy_s_episode_terminals_mark_every_ending():
    arrays = flat(".T...T", timeouts=None, episode_terminals=[0, 1, 0, 0, 1, 1], version="1.0")
    batch, _ = with_doubts({**arrays, "discrete_action": False}, "d3rlpy")
    assert outline(batch) == {
        "rows": [0, 1, 2, 3, 5],
        "types": [F, T, F, O, T],
        "last": [0, 5, 0],
        "known": [False, True, False],
    }
    assert batch.env_infos == {} and batch == with_doubts(arrays, "d4rl")[0]
    batch, doubts = with_doubts(flat(".T..T", timeouts=None, discrete_action=False), "d3rlpy")
    assert outline(batch)["types"] == [F, T, F, M, T] and "one row after its action" in doubts


@pytest.mark.slow
def test_d3rlpy_s_pendulum(tmp_path, capsys):
    path = shared_file("d3rlpy_pendulum", "pendulum_v1.1.0.h5")
    assert main(["convert", str(path), str(tmp_path / "out")]) == 0
    assert "Doubtful" not in capsys.readouterr().out
    episodes = Dataset(tmp_path / "out").episodes()
    assert episodes.lengths.tolist() == [198] * 500
    assert episodes[:] == from_arrays(path, "d3rlpy")


def test_d3rlpy_2_has_arrays_for_each_episode(tmp_path, capsys):
    arrays = {"columns": [b"observations"], "version": "2.1", "num_episodes": 11}
    for k in range(11):
        seen = column(k, k + 0.25, k + 0.5)
        arrays |= {f"observations_{k}_0": seen, f"observations_{k}_1": -seen}
        arrays |= {f"actions_{k}": seen, f"rewards_{k}": seen, f"terminated_{k}": k == 10}
    write(source := tmp_path / "in.h5", arrays)
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    batch = load(tmp_path / "out")
    assert batch.lengths.tolist() == [2] * 10 + [3] and batch.terminals[-1]
    assert batch.last_observations[1][:10, 0].tolist() == [-k - 0.5 for k in range(10)]
    assert np.array_equal(batch.rewards, batch.observations[0][:, 0])
    for changes, message in [
        ({"num_episodes": 12}, "observations_11 is missing"),
        ({"num_episodes": 10}, "there are more"),
        ({"actions_3": column(1)}, "episode 3 must have equally many rows"),
    ]:
        write(source, arrays | changes)
        assert message in refusal(capsys, source)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("d4rl", {}),
        ("d3rlpy", {"timeouts": None, "episode_terminals": [0, 0, 1, 0, 1]}),
        ("ogbench", {"timeouts": None, "rewards": None}),
        ("ogbench", {"timeouts": None, "masks": np.ones(5)}),
        ("transitions", {"timeouts": None, "next_observations": column(2, 3, 9, 5, 6)}),
        (None, {"timeouts": None}),
    ],
)
def test_the_layout_is_found_where_the_file_shows_it(tmp_path, capsys, layout, changes):
    write(source := tmp_path / "in.npz", flat("..T.T", **changes))
    if layout is None:
        assert "Give --layout" in refusal(capsys, source)
        return
    assert main(["convert", str(source), str(tmp_path / "out")]) == 0
    assert load(tmp_path / "out") == from_arrays(source, layout)
    assert main(["inspect", str(source)]) == 0
    assert f"in.npz ({layout})" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["in.npz", "in.hdf5"])
def test_arrays_that_go_through_scratch_files_in_blocks_are_the_same(tmp_path, monkeypatch, name):
    seen = np.asfortranarray(np.random.default_rng(0).random((31, 3)).astype(">f4"))
    given = flat("....O.....T...O" * 2, observations=seen[:-1], note=np.array([b"ab"] * 30))
    given["nothing"] = np.zeros((30, 0))
    for arrays in given, {**given, "next_observations": seen[1:]}:
        expected, _ = with_doubts(arrays, "d4rl")
        write(source := tmp_path / name, arrays)
        with monkeypatch.context() as patch:
            patch.setattr("trajkit.data._nested._CHUNK_BYTES", 130)
            patch.setattr("trajkit.io._foreign._MOST_BYTES_IN_MEMORY", 0)
            assert main(["convert", str(source), str(tmp_path / "new" / "out")]) == 0
        assert load(tmp_path / "new" / "out") == expected
        assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]


def linked_twice(file):
    for level in range(25):
        file.create_group(f"g{level}")
    for level in range(24):
        file[f"g{level}/a"] = file[f"g{level}/b"] = file[f"g{level + 1}"]


def declared(rows, *names):
    def edit(file):
        for name in names:
            file.pop(name, None)
            file.create_dataset(name, (rows,), "f4", chunks=(8,))[:4] = 0

    return edit


def elsewhere(file):
    file.create_dataset("other", (4,), "u1", external=[("../other.bin", 0, 4)])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (linked_twice, "linked more than once"),
        (lambda file: file.update(a=h5py.SoftLink("/b"), b=h5py.SoftLink("/a")), "broken link"),
        (lambda file: file.update(a=h5py.SoftLink("/")), "linked more than once"),
        (lambda file: file.update(a=h5py.ExternalLink("../b.h5", "/")), "in another file"),
        (elsewhere, "in another file"),
        (lambda file: file.create_group("a/" * 5000), "at most 32 deep"),
        (lambda file: (file.pop("actions"), file.update(actions=h5py.Empty("f"))), "needs actions"),
        (lambda file: (file.pop("actions"), file.create_group("actions")), "needs actions"),
        (declared(10**12, "rewards"), "equally many rows"),
        (declared(10**12, *flat("")), "not all of it was written"),
        (declared(2 * 10**8, "unused"), None),
        (lambda file: file.update(unused=h5py.Empty("f")), None),
    ],
)
def test_bad_hdf5_is_refused_in_a_line_or_skipped(tmp_path, capsys, edit, message):
    write(source := tmp_path / "in.hdf5", flat(".T.O"))
    with h5py.File(source, "a") as file:
        edit(file)
    if message is None:
        assert main(["convert", str(source), str(tmp_path / "out")]) == 0
        assert load(tmp_path / "out") == from_arrays(flat(".T.O"), "d4rl")
    else:
        line = refusal(capsys, source)
        assert "in.hdf5" in line and message in line


def npy(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + bytes(16)


def shaped(shape):
    return npy(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("rewards", shaped((10**12,))),
        ("rewards", shaped((10**30,))),
        ("rewards", shaped((10**30, 0))),
        ("rewards", shaped((-2, -2))),
        ("rewards", shaped("(4,")),
        ("rewards", npy("{[]: 1}")),
        ("rewards", npy("-" * 9000 + "1")),
        ("rewards", npy("{'descr': (), 'fortran_order': False, 'shape': (4,)}")),
        ("rewards", b"\x93NUM"),
        ("a/" * 5000 + "b", shaped((4,))),
    ],
    ids=range(10),
)
def test_bad_npy_is_refused_in_a_line(tmp_path, capsys, name, data):
    np.savez(source := io.BytesIO(), **flat(".T.O", **{name: None}))
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr(f"{name}.npy", data)
    (path := tmp_path / "in.npz").write_bytes(source.getvalue())
    assert f"Cannot read {path}" in refusal(capsys, path)
