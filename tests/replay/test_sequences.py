"""Sequences that cross episodes, writing states back, and joining samples."""

import pickle

import numpy as np
import pytest
import torch

from tests.replay.builders import SPEC, as_arrays, counted, every_step, in_stream
from trajkit import TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.replay import ReplayBuffer, ReplaySample, SequenceSample


def episode(frames, lane_step, ending="terminal", stream=1, **fields):
    return in_stream(counted(frames, ending, **fields), stream, lane_step)


def holding(*batches, capacity=20, **options):
    buffer = ReplayBuffer(SPEC, capacity, seed=0, **options)
    for batch in batches:
        buffer.add(batch)
    return buffer


def runs_of(buffer, length=9, burn_in=0):
    """The observations of the run from each step, by that step's own."""
    sample = buffer.sample_sequences(300, length, burn_in, cross_episodes=True)
    rows = zip(sample.observations, sample.valids, sample.loss_mask)
    return {frames[mask][0]: frames[valids].tolist() for frames, valids, mask in rows}


def test_a_run_crosses_resets_with_true_final_observations():
    buffer = holding(
        episode([1, 2, 3], 0),
        episode([10, 11], 2, "timeout", episode=1),
        episode([20, 21, 22], 3, "fragment", episode=2),
        frame_stack=2,
        n_step=5,
        discount=0.5,
    )
    sample = buffer.sample_sequences(50, 6, cross_episodes=True)
    row = columns.take(
        {**vars(sample), "prev_actions": {}, "prev_rewards": {}, "initial_state": {}},
        sample.indices.argmin(),
    )
    assert row["observations"].tolist() == [[0, 1], [1, 2], [0, 10], [0, 20], [20, 21], [0, 0]]
    assert row["next_observations"][:, 1].tolist() == [2, 3, 11, 21, 22, 0]
    assert row["is_first"].tolist() == [1, 0, 1, 1, 0, 0]
    assert row["discounts"].tolist() == [0.5, 0, 0.5, 0.5, 0.5, 0]
    assert row["step_ids"].tolist() == [0, 1, 2, 3, 4, -1]
    # Nothing else crosses.
    assert buffer.sample_sequences(50, 6, 3).valids.sum(1).max() == 2
    assert every_step(buffer).rewards.tolist() == [1.5, 1, 1, 1.5, 1]
    assert buffer.sample_trajectories(20).lengths.max() == 2


def test_burn_in_crosses_too_but_not_into_overwritten_steps():
    buffer = holding(episode([1, 2, 3], 0), episode([10, 11, 12], 2), capacity=3)
    assert runs_of(buffer, 1, 9) == {2: [2], 10: [2, 10], 11: [2, 10, 11]}


@pytest.mark.parametrize(
    "second",
    [
        episode([10, 11], 3),
        episode([10, 11], 1),
        episode([10, 11], 2, stream=2),
        episode([10, 11], 2, start=4),
        counted([10, 11], episode=1),
    ],
    ids=["gap", "overlap", "another stream", "mid-episode", "no stream"],
)
def test_nothing_else_is_crossed(second):
    assert runs_of(holding(episode([1, 2, 3], 0), second))[1] == [1, 2]


def test_an_unknown_timeout_is_a_gap_and_an_unknown_terminal_is_not():
    def run_with(ending):
        lost = counted([1, 2, 0], ending).replace(last_observation_known=np.array([False]))
        buffer = holding(in_stream(lost, 1, 0), episode([10, 11], 2))
        return runs_of(buffer)[1], set(buffer.sample_trajectories(20).last_observation_known)

    assert run_with("timeout") == ([1], {True})
    assert run_with("terminal") == ([1, 2, 10], {True, False})


def test_fragments_of_two_streams_never_link_though_all_else_agrees():
    first, second = episode([1, 2], 0, "fragment"), episode([2, 3], 1, start=1, stream=2)
    assert runs_of(holding(first, second))[1] == [1]
    assert runs_of(holding(first, in_stream(second, 1, 1)))[1] == [1, 2]


@pytest.mark.parametrize("joined", [(), (1, 2), (0, 1, 2, 3)])
def test_two_samplers_with_one_seed_are_not_mixed(joined):
    """Their streams, lanes and lane steps are equal, so only the order could tell them apart."""
    batches = [
        episode([first, first + 1], step) for step in (0, 1) for first in (step + 1, step + 51)
    ]
    if joined:
        batches[joined[0] : joined[-1] + 1] = [
            TrajectoryBatch.concatenate(*[batches[i] for i in joined])
        ]
    assert runs_of(holding(*batches)) == {1: [1], 51: [51], 2: [2], 52: [52]}


def test_a_fragment_that_could_continue_either_of_two_samplers_continues_neither():
    ours, theirs = episode([1, 5], 0, "fragment"), episode([2, 5], 0, "fragment")
    assert runs_of(holding(ours, theirs, episode([5, 6], 1, start=1))) == {1: [1], 2: [2], 5: [5]}


def with_state(frames, **infos):
    return counted(frames, agent_infos=infos or {"state": np.zeros((len(frames) - 1, 2), "f4")})


def test_states_are_written_back_but_for_padding_and_stale_steps():
    buffer = holding(with_state([1, 2, 3, 4]), capacity=4, agent_infos=["state"])
    sample = buffer.sample_sequences(30, 3)
    buffer.add(with_state([7, 8, 9]))
    states = torch.tensor(sample.observations, dtype=torch.float64)[..., None] * torch.tensor(
        [1, -1]
    )
    buffer.update_agent_infos(torch.tensor(sample.step_ids), {"state": states.requires_grad_()})
    stored = every_step(buffer).agent_infos["state"]
    assert (stored.tolist(), stored.dtype) == ([[2, -2], [3, -3], [0, 0], [0, 0]], np.float32)
    buffer.update_agent_infos([4, 4], {"state": [[5, 5], [6, 6]]})
    assert every_step(buffer).agent_infos["state"][-1].tolist() == [6, 6]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("has_some", [False, True])
def test_steps_that_had_no_state_gain_one_and_its_mask(has_some, device):
    state = {"deter": np.ones((1, 2)), "pair": (np.ones(1), np.ones(1, bool))}
    buffer = holding(counted([1, 2, 3]), agent_infos=["state"], device=device)
    buffer.add(with_state([4, 5], state=state) if has_some else counted([4, 5]))
    buffer.update_agent_infos([1], {"state": state})
    buffer.add(with_state([6, 7], state=state))
    infos = every_step(pickle.loads(pickle.dumps(buffer))).agent_infos
    assert infos["_state"].tolist() == [False, True, has_some, True]
    assert np.array_equal(infos["state"]["deter"][:, 0], infos["_state"])


@pytest.mark.parametrize(
    ("ids", "infos", "error", "message"),
    [
        ([0], {"count": [1], "value": [1]}, ValueError, r"keeps.*'count'\], and not 'value'"),
        ([0, 1], {"count": [1, 1], "state": np.ones((3, 2))}, ValueError, "shape of step_ids"),
        ([0], {"count": [1], "state": np.ones((1, 3))}, ValueError, r"stored shape a step, \[2\]"),
        ([0], {"state": {"h": np.ones((1, 2))}}, ValueError, "stored shape"),
        ([0], {"state": np.ones((1, 2)), "count": [0.5]}, ValueError, "int64, which cannot hold"),
        ([0, 2], {"count": [1, 1]}, ValueError, "2 is not one of its 2 steps"),
        ([0.0], {"count": [1]}, ValueError, "integer step_ids"),
        ([0], np.ones((1, 2)), TypeError, "must be a dict"),
    ],
)
def test_a_bad_write_changes_nothing(ids, infos, error, message):
    batch = with_state([1, 2, 3], state=np.zeros((2, 2)), count=np.zeros(2, int))
    buffer = holding(batch, agent_infos=["state", "count"])
    before = buffer._contents()
    with pytest.raises(error, match=message):
        buffer.update_agent_infos(ids, infos)
    assert columns.equal(buffer._contents(), before)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_offline_and_online_samples_join(device):
    offline = holding(counted([1, 2, 3], rewards=np.float32([1, 1])))
    online = holding(
        with_state([7, 8], state=np.ones((1, 2))),
        agent_infos=["state"],
        keep_prev=True,
        device=device,
    )
    for kind, draw in [
        (ReplaySample, lambda buffer, count: buffer.sample(count)),
        (SequenceSample, lambda buffer, count: buffer.sample_sequences(count, 3)),
    ]:
        parts = draw(offline, 3), draw(online, 2)
        joined = kind.concatenate(*parts)
        assert (
            torch.is_tensor(joined.observations)
            == torch.is_tensor(joined.agent_infos["_state"])
            == bool(device)
        )
        assert isinstance(joined.indices, np.ndarray)
        joined, parts = as_arrays(joined), list(map(as_arrays, parts))
        for name, value in vars(parts[0]).items():
            if isinstance(value, np.ndarray):
                expected = np.concatenate([getattr(part, name) for part in parts])
                assert np.array_equal(getattr(joined, name), expected)
        assert joined.agent_infos["_state"].reshape(5, -1)[:, 0].tolist() == [0, 0, 0, 1, 1]
        assert np.array_equal(joined.agent_infos["state"][3:], parts[1].agent_infos["state"])
    assert joined.initial_state.tolist() == [[0, 0]] * 3 + [[1, 1]] * 2
    assert joined.prev_actions is None


def test_samples_that_cannot_be_joined_say_why():
    plain, stacked = holding(counted([1, 2])), holding(counted([1, 2]), frame_stack=2)
    sample = plain.sample(2)
    for samples, error, message in [
        ((), ValueError, "at least one ReplaySample"),
        (([sample],), TypeError, r"write concatenate\(\*samples\)"),
        ((sample, plain.sample_sequences(2, 2)), TypeError, "but got a SequenceSample"),
        ((sample, stacked.sample(2)), ValueError, "observations must have one structure"),
    ]:
        with pytest.raises(error, match=message):
            ReplaySample.concatenate(*samples)
    with pytest.raises(ValueError, match=r"one burn_in \+ length.*\[2, 3\]"):
        SequenceSample.concatenate(plain.sample_sequences(1, 2), plain.sample_sequences(1, 3))
