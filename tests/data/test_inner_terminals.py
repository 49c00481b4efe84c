"""`terminals=` may be True before a trajectory's last row."""

import pickle

import numpy as np
import pytest

from tests.replay.builders import SPEC, counted, every_step
from trajkit import TimeStepBatch, TrajectoryBatch, save
from trajkit.replay import ReplayBuffer
from trajkit.returns import RewardScaler, discounted_returns, gae, n_step_returns, vtrace


def built(terminals=(1, 0, 1), lengths=(3,)):
    steps = np.arange(1.0, len(terminals) + 1)
    lasts = np.full(len(lengths), 9.0)
    arguments = SPEC, steps, lasts, np.ones(len(steps), int), steps, {}, {}
    return TrajectoryBatch(*arguments, lengths=lengths, terminals=np.array(terminals, bool))


PASSED = {
    "as built": lambda batch: batch,
    "replaced": lambda batch: batch.replace(env_infos={}),
    "pickled": lambda batch: pickle.loads(pickle.dumps(batch)),
    "joined": lambda batch: TrajectoryBatch.concatenate(counted([1, 2]), batch)[1],
    "listed": lambda batch: batch.from_trajectory_list(SPEC, batch.to_trajectory_list()),
}


@pytest.mark.parametrize("passed", PASSED.values(), ids=PASSED)
def test_returns_stop_there(passed):
    batch, zeros = passed(built()), np.zeros(3)
    assert (batch.lengths.tolist(), batch.returns.tolist()) == ([3], [6])
    assert TimeStepBatch.from_trajectory_batch(batch).terminals.tolist() == [True, False, True]
    for returns in (
        discounted_returns(batch, 1),
        gae(batch, zeros, [7], 1, 1)[1],
        n_step_returns(batch, zeros, [7], 1, 3),
        vtrace(batch, zeros, [7], 1, zeros)[1],
    ):
        assert returns.tolist() == [1, 5, 3]


def test_only_the_last_part_bootstraps():
    batch = built([1, 1, 0, 0, 1, 0], [3, 3])
    assert discounted_returns(batch, 1, [10, 20]).tolist() == [1, 2, 13, 9, 5, 26]
    assert discounted_returns(batch, 1, [10, 20], episodic=False)[0] == 16
    scaler = RewardScaler(1)
    scaler.update(batch)
    assert scaler.std == pytest.approx(np.std([1, 2, 3, 4, 9, 6]))


@pytest.mark.parametrize("has_provenance", [False, True])
def test_replay_starts_an_episode_there(has_provenance):
    batch = built()
    if has_provenance:
        batch = batch.replace(provenance=counted([1, 2]).provenance)
    buffer = ReplayBuffer(SPEC, 3, n_step=3, discount=1, frame_stack=2, keep_prev=True)
    buffer.add(batch)
    sample = every_step(buffer)
    assert sample.rewards.tolist() == [1, 5, 3]
    assert sample.observations.tolist() == [[0, 1], [0, 2], [2, 3]]
    sequences = buffer.sample_sequences(50, 1)
    assert set(zip(sequences.rewards.flat, sequences.prev_rewards.flat)) == {(1, 0), (2, 0), (3, 2)}


def test_a_file_refuses_them(tmp_path):
    with pytest.raises(ValueError, match="terminals is True at row 0"):
        save(built(), tmp_path / "batch")
