"""`last_observation_known`, in batches and in the estimators."""

import pickle

import numpy as np
import pytest

from trajkit import TimeStepBatch, TrajectoryBatch
from trajkit.returns import discounted_returns, gae, n_step_returns, vtrace
from trajkit.testing import assert_batches_equal, make_trajectory_batch

FULL = make_trajectory_batch([3, 2, 4], ["timeout", "terminal", "timeout"], rewards=1, lanes=0)
BATCH = FULL.replace(last_observation_known=[False, False, True])
VALUES, LAST_VALUES = np.arange(9.0), np.array([50.0, 60, 70])


def known(batch):
    assert not batch.last_observation_known.flags.writeable
    return batch.last_observation_known.astype(int).tolist()


def test_it_is_all_true_by_default():
    assert known(FULL) == [1, 1, 1]
    assert FULL.replace(last_observation_known=np.ones(3, bool)) == FULL
    assert BATCH.replace(last_observation_known=None) == FULL != BATCH
    with pytest.raises(AssertionError, match="last_observation_known at trajectory 0"):
        assert_batches_equal(BATCH, FULL)


def test_it_survives_every_way_to_a_new_batch():
    assert known(BATCH[1:]) == known(BATCH[[0, 2]]) == [0, 1]
    assert [known(part) for part in BATCH] == [[0], [0], [1]]
    assert known(BATCH.chunk(2)) == [1, 0, 0, 1, 1]
    assert known(TrajectoryBatch.concatenate(FULL[0], BATCH)) == [1, 0, 0, 1]
    for same in pickle.loads(pickle.dumps(BATCH)), BATCH.replace(copy=True), BATCH.to_padded():
        assert known(same) == [0, 0, 1]


@pytest.mark.parametrize("given", [[True], [0, 1, 1], True])
def test_it_is_validated(given):
    with pytest.raises(ValueError, match=r"last_observation_known must be bool with shape \(3,\)"):
        FULL.replace(last_observation_known=given)


def test_transitions_leave_out_a_timeout_with_no_next_observation():
    usable = [0, 1, 3, 4, 5, 6, 7, 8]
    steps = TimeStepBatch.from_trajectory_batch(BATCH)
    assert np.array_equal(steps.observations, BATCH.observations[usable])
    drawn = list(BATCH.minibatches(3, 0))
    assert sorted(np.concatenate([rows for rows, _ in drawn])) == usable
    assert all(np.array_equal(part.actions, BATCH.actions[rows]) for rows, part in drawn)
    with pytest.raises(ValueError, match="Every step lacks its next observation"):
        TimeStepBatch.from_trajectory_batch(BATCH.chunk(2)[1])


@pytest.mark.parametrize(
    ("estimator", "last"), [(gae, 0.9), (n_step_returns, 2), (vtrace, np.zeros(9))]
)
def test_an_unknown_timeout_raises_or_takes_the_last_steps_value(estimator, last):
    with pytest.raises(ValueError, match=r"trajectory 0 \(1 in all\).*allow_missing_final=True"):
        estimator(BATCH, VALUES, LAST_VALUES, 0.5, last)
    found = estimator(BATCH, VALUES, LAST_VALUES, 0.5, last, allow_missing_final=True)
    assert np.array_equal(found, estimator(FULL, VALUES, [2, 60, 70], 0.5, last))


def test_only_a_value_that_is_needed_must_be_known():
    assert discounted_returns(BATCH, 1)[:3].tolist() == [3, 2, 1]
    assert discounted_returns(BATCH[1], 1, [9]).tolist() == [2, 1]
    assert discounted_returns(BATCH, 1, LAST_VALUES, episodic=False)[0] == 79
    for batch, episodic in (BATCH[0], True), (BATCH[1], False):
        with pytest.raises(ValueError, match=r"np\.where"):
            discounted_returns(batch, 1, [9], episodic=episodic)
    assert discounted_returns(BATCH[0], 1, [9], allow_missing_final=True)[0] == 12
