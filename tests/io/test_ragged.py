import numpy as np
import pytest
from gymnasium.spaces import Discrete

import trajkit
from trajkit import EnvSpec, TrajectoryBatch
from trajkit.io import Dataset, FormatError, _records


def with_cells(cells):
    """A trajectory of one step for each cell."""
    zeros, infos = np.zeros(len(cells), int), {"x": np.fromiter(cells, object, len(cells))}
    spec = EnvSpec(Discrete(1), Discrete(1))
    return TrajectoryBatch(spec, zeros, zeros, zeros, zeros, {}, infos, zeros + 2, zeros + 1)


def assert_same_cells(batch, cells):
    for found, cell in zip(batch.agent_infos["x"], cells, strict=True):
        np.testing.assert_array_equal(found, cell, strict=True)
        assert type(found) is type(cell)
        assert not isinstance(found, np.ndarray) or not found.flags.writeable


@pytest.mark.parametrize(
    ("cells", "version"),
    [
        ([np.arange(3), np.arange(0), np.arange(2000)], 3),
        ([np.ones((n, 2), ">f4") * n for n in (2, 0, 5)], 3),
        (["漢\0", "", '"\ud83d\ude00\\'], 3),
        (["a", None, "b"], 1),
        ([np.zeros(0, bool)] * 3, 3),
        ([np.array(["a", "b"]), np.array(["c"]), np.array(["d"])], 3),
        ([np.arange(3), np.arange(2), np.ones(2, np.float32)], 1),
        ([np.arange(3), np.arange(2), np.arange(2, dtype=np.int32)], 1),
        ([np.ones((1, 2)), np.ones((1, 3)), np.ones(2)], 1),
        ([np.array(1), np.array(2), np.array(3)], 1),
        ([np.arange(3), None, np.arange(1)], 1),
    ],
)
def test_cells_come_back_exactly_and_are_flat_where_only_lengths_differ(cells, version, tmp_path):
    trajkit.save(with_cells(cells), path := tmp_path / "batch.traj")
    assert path.read_bytes()[8] == version
    for mmap in (False, True):
        assert_same_cells(trajkit.load(path, mmap=mmap), cells)
    dataset = Dataset(tmp_path / "dataset.traj", "a")
    dataset.append(with_cells(cells))
    assert_same_cells(dataset.episodes()[1:], cells[1:])


@pytest.mark.parametrize("bounds", [[0, 4, 3], [0, 2, 6], [-1, 2, 5], [0, 5]])
def test_bounds_that_do_not_fit_are_damage(bounds, tmp_path, monkeypatch):
    packed = "ragged_column", np.array(bounds), np.arange(5)
    monkeypatch.setattr(_records, "pack_objects", lambda _: packed)
    trajkit.save(with_cells([np.arange(2), np.arange(3)]), tmp_path / "batch.traj")
    with pytest.raises(FormatError, match="is damaged"):
        trajkit.load(tmp_path / "batch.traj")
