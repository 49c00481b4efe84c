import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data import naive
from trajkit.testing.strategies import trajectory_batches


def assert_laid_out(padded, batch, cells, shape):
    """`cells[row]` is where the flat row should be. `padded` has the extra column `row`."""
    assert padded.valids.shape == shape
    steps = naive.steps(batch)
    for cell in np.ndindex(shape):
        step = naive.step_at(padded, cell)
        assert padded.valids[cell] == (cell in cells)
        if cell in cells:
            row = cells.index(cell)
            assert (step, padded.row[cell]) == (steps[row], row)
            for name in ("terminals", "timeouts", "prev_rewards"):
                assert getattr(padded, name)[cell] == getattr(batch, name)[row]
        else:
            assert naive.is_blank([step, padded.row[cell], padded.terminals[cell]])


@given(trajectory_batches())
def test_to_padded(batch):
    cells = [(number, step) for number, size in enumerate(batch.lengths) for step in range(size)]
    padded = batch.to_padded(row=np.arange(batch.n_steps))
    assert_laid_out(padded, batch, cells, (len(batch), max(batch.lengths)))
    assert padded.last_observations is batch.last_observations


def follows(piece, earlier):
    if earlier.step_types[-1] >= 2:
        return piece.provenance["start_step"] == 0
    return piece.provenance["episode_id"] == earlier.provenance["episode_id"]


@given(trajectory_batches(), st.integers(1, 6))
def test_to_time_major(batch, length):
    batch = batch.chunk(length)
    runs, latest = [], {}  # a run is its lane, and its trajectories
    for index, piece in enumerate(batch):
        lane = index if batch.provenance is None else piece.provenance["lane"][0]
        if lane in latest and follows(piece, batch[latest[lane][-1]]):
            latest[lane].append(index)
        else:
            latest[lane] = [index]
            runs.append((sum(run[1] == lane for run in runs), lane, latest[lane]))
    order = [members for *_, members in sorted(runs)]
    clocks, cells = [0] * len(order), []
    for index, size in enumerate(batch.lengths):
        lane = next(lane for lane, members in enumerate(order) if index in members)
        cells += [(clocks[lane] + step, lane) for step in range(size)]
        clocks[lane] += size
    padded = batch.to_time_major(row=np.arange(batch.n_steps))
    assert_laid_out(padded, batch, cells, (max(clocks), len(order)))


def test_extra_columns_may_be_nested_and_stay_the_callers(make_trajectory_batch):
    values = np.array([1.0, 2, 3], np.float32)
    padded = make_trajectory_batch([1, 2]).to_padded(heads={"value": values})
    values[:] = 0
    for copy in (padded, pickle.loads(pickle.dumps(padded))):
        assert copy.heads["value"].tolist() == [[1, 0], [2, 3]]
        assert copy.heads["value"].dtype == np.float32


def test_bad_extra_columns(trajectory_batch):
    with pytest.raises(ValueError, match=r"batch dimension of 142.*'advantages'"):
        trajectory_batch.to_padded(advantages=np.zeros(8))
    with pytest.raises(ValueError, match="'valids' a name that the batch lacks"):
        trajectory_batch.to_time_major(valids=np.zeros(142))
    with pytest.raises(AttributeError, match="no column 'advantages'"):
        _ = trajectory_batch.to_padded().advantages


@pytest.mark.parametrize("layout", ["to_padded", "to_time_major"])
def test_extra_columns_can_be_read_by_name(trajectory_batch, layout):
    rows = np.arange(trajectory_batch.n_steps)
    padded = getattr(trajectory_batch, layout)(row=rows)
    assert sorted(padded["row"][padded.valids]) == rows.tolist()
    assert padded["row"] is padded.row
    with pytest.raises(KeyError, match=r"No extra column 'rewards'.*\['row'\].*padded\.rewards"):
        padded["rewards"]
    with pytest.raises(TypeError, match="by an extra column's name"):
        list(padded)
