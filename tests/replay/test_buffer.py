"""Options, bad input, infos, runs of steps, interruptions and threads."""

import dataclasses
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

from tests.replay.builders import SPEC, counted, every_step
from trajkit import EnvSpec, TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer, _store
from trajkit.testing import make_awkward_batch, make_env_spec, make_trajectory_batch

BOTH = pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])


@BOTH
def test_an_empty_buffer_cannot_be_sampled(kind):
    buffer = kind(SPEC, 10)
    for draw in (
        buffer.sample,
        buffer.sample_trajectories,
        lambda n: buffer.sample_sequences(n, 2),
    ):
        with pytest.raises(ValueError, match="empty buffer"):
            draw(1)


@pytest.mark.parametrize(
    "option",
    [
        {"capacity": 0},
        {"capacity": 1e6},
        {"n_step": 0},
        {"discount": 1.5},
        {"discount": np.nan},
        {"frame_stack": 0},
        {"env_infos": True},
        {"seed": -1},
        {"alpha": -1},
        {"alpha": np.inf},
        {"beta": "0.4"},
        {"env_spec": SPEC.observation_space},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        PrioritizedReplayBuffer(**{"env_spec": SPEC, "capacity": 10, **option})


@BOTH
@pytest.mark.parametrize("capacity", [10**9, 10**30])
def test_a_capacity_that_cannot_fit_is_refused_at_once(kind, capacity):
    spec = EnvSpec(spaces.Box(0, 255, (400, 400, 3), np.uint8), spaces.Discrete(2))
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GiB.*Lower the capacity"):
        kind(spec, capacity)


def test_infos_that_cannot_fit_are_refused():
    buffer = ReplayBuffer(SPEC, 10**6, env_infos=["video"], seed=0)
    buffer.add(counted([0, 1]))
    with pytest.raises(MemoryError, match="A capacity of 1,000,000 steps"):
        buffer.add(counted([2, 3], env_infos={"video": np.zeros((1, 10**8), np.uint8)}))
    assert every_step(buffer).observations.tolist() == [0]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (make_trajectory_batch, ValueError, "must have the spaces of the buffer's"),
        (lambda: counted([0, 1], rewards=np.ones((1, 2))), ValueError, "batch's rewards should"),
        (lambda: counted([0, 1], actions=np.eye(3)[:1]), ValueError, "batch's actions should"),
        (lambda: counted([[0], [1]]), ValueError, "batch's observations should"),
        (lambda: [counted([0, 1])], TypeError, "but got list"),
    ],
)
def test_a_batch_that_does_not_fit_changes_nothing(make, error, message):
    buffer = ReplayBuffer(SPEC, 10)
    buffer.add(counted([0, 1, 2]))
    before = buffer._contents()
    with pytest.raises(error, match=message):
        buffer.add(make())
    assert columns.equal(buffer._contents(), before)


def test_equal_spaces_from_any_library_and_any_limit_are_accepted():
    buffer = ReplayBuffer(SPEC, 10)
    spec = make_env_spec(SPEC.observation_space, SPEC.action_space, 3)
    buffer.add(make_trajectory_batch([3], env_spec=spec))
    assert len(buffer) == 3


@BOTH
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sample_is_frozen_and_its_arrays_are_the_callers(kind, dtype):
    buffer = kind(SPEC, 1)
    buffer.add(counted([1, 2], "timeout", np.ones(1, dtype)))
    before = buffer._contents()
    for sample in (buffer.sample(2), buffer.sample_sequences(2, 3)):
        assert len(sample) == 2
        assert sample.rewards.dtype == sample.discounts.dtype == sample.weights.dtype == dtype
        with pytest.raises(dataclasses.FrozenInstanceError):
            sample.rewards = None
        for _, leaf in columns.leaves(vars(sample)):
            if leaf is not None:
                leaf[...] = 0
    assert all(
        columns.equal(buffer._contents()[key], before[key]) for key in ("steps", "observations")
    )


def test_chosen_infos_come_along_as_concatenate_would_join_them():
    sparse = make_awkward_batch("sparse_infos")
    others = [
        make_trajectory_batch([2], env_infos=infos)
        for infos in ({}, {"bonus": np.array([2**60, 1]), "task": {"level": np.arange(2)}})
    ]
    batches = [others[0], sparse, others[1], others[0]]
    keys = ["task", "bonus", "reason", "contacts"]
    buffer = ReplayBuffer(sparse.env_spec, 20, env_infos=keys, agent_infos="hidden", seed=0)
    for batch in batches:
        buffer.add(batch)
    steps, joined = every_step(buffer), functools.reduce(TrajectoryBatch.concatenate, batches)
    assert columns.equal(steps.env_infos, joined.env_infos)
    assert columns.equal(steps.agent_infos, {"hidden": joined.agent_infos["hidden"]})


def test_sequences_start_in_column_zero_with_as_much_burn_in_as_there_is():
    buffer = ReplayBuffer(SPEC, 10, n_step=3, agent_infos=["state"], seed=0)
    buffer.add(counted([1, 2, 3, 4, 5, 6], agent_infos={"state": np.arange(5) * 10}))
    sample = buffer.sample_sequences(100, length=2, burn_in=2)
    _, rows = np.unique(sample.indices, return_index=True)
    expected = [[1, 2, 0, 0], [1, 2, 3, 0], [1, 2, 3, 4], [2, 3, 4, 5], [3, 4, 5, 0]]
    assert sample.observations[rows].tolist() == expected
    learned = [row[mask].tolist() for row, mask in zip(np.array(expected), sample.loss_mask[rows])]
    assert learned == [[1, 2], [2, 3], [3, 4], [4, 5], [5]]
    assert sample.initial_state[rows].tolist() == [0, 0, 0, 10, 20]
    assert sample.prev_actions is None


def test_trajectories_are_equally_likely_whatever_their_lengths():
    buffer = PrioritizedReplayBuffer(SPEC, 31, seed=0)
    for piece in (*counted(range(41)).chunk(7), counted([0, 1], "fragment", episode=1)):
        buffer.add(piece)
    batch = buffer.sample_trajectories(1000)
    assert set(batch.lengths) == {1, 30}
    assert 420 < np.count_nonzero(batch.lengths == 1) < 580
    assert batch[int(batch.lengths.argmax())].observations.tolist() == list(range(10, 40))


def test_ctrl_c_in_the_middle_of_an_add_leaves_right_data():
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code is _store.Store._write.__code__:
            raise KeyboardInterrupt  # which also ends the profiling

    buffer = ReplayBuffer(SPEC, 3, seed=0)
    buffer.add(counted([0, 1, 2, 3]))
    batch = counted([7, 8, 9], rewards=5)
    sys.setprofile(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            buffer.add(batch)
    finally:
        sys.setprofile(None)
    steps = every_step(buffer)
    assert (steps.observations.tolist(), steps.rewards.tolist()) == ([2, 7, 8], [1, 5, 5])


def test_one_thread_adds_while_another_samples_and_updates():
    frames = np.arange(1, 4002)
    pieces = counted(frames, "fragment", frames[:-1]).chunk(4).split()
    buffer = PrioritizedReplayBuffer(SPEC, 16, n_step=2, discount=1, frame_stack=2, seed=0)
    buffer.add(pieces[0])
    learning = threading.Event()

    def act():
        learning.wait(60)
        for piece in pieces[1:]:
            buffer.add(piece)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            actor = pool.submit(act)
            while not actor.done():
                sample = buffer.sample(32)
                learning.set()
                first, after = sample.observations[:, 1], sample.next_observations[:, 1]
                assert np.array_equal(first, sample.indices + 1)
                assert np.array_equal(sample.observations[:, 0], first - 1)
                assert np.array_equal(sample.rewards, (first + after - 1) * (after - first) / 2)
                buffer.update_priorities(sample.indices, first % 5 + 1)
            actor.result()
    finally:
        sys.setswitchinterval(interval)
    assert buffer.total_steps == 4000


def test_samples_convert_to_tensors():
    torch = pytest.importorskip("torch")
    from trajkit.torch import to_torch

    batch = make_awkward_batch("dict")
    buffer = PrioritizedReplayBuffer(batch.env_spec, 20, frame_stack=2)
    buffer.add(batch)
    for sample in (buffer.sample(4), buffer.sample_sequences(4, 3)):
        tensors = to_torch(sample, dtype=torch.float32)
        assert tensors.observations["img"].shape[-3:] == (2, 4, 4)
        assert tensors.weights.dtype == torch.float32


@pytest.mark.parametrize("sequences", [False, True])
def test_changing_the_objects_in_a_sample_reaches_neither_buffer_nor_batch(sequences):
    ragged = np.fromiter([np.ones(1), np.ones(2)], object)
    batch = counted([1, 2, 3], env_infos={"contacts": ragged})
    buffer = ReplayBuffer(SPEC, 2, env_infos=["contacts"], seed=0)
    buffer.add(counted([1, 2], env_infos={"contacts": np.ones(1)}))  # no objects at first
    buffer.add(batch)
    sample = buffer.sample_sequences(20, 1) if sequences else buffer.sample(20)
    for contacts in sample.env_infos["contacts"].flat:
        contacts += 1
        assert (contacts == 2).all()
    for infos in (every_step(buffer).env_infos, batch.env_infos):
        assert np.concatenate(infos["contacts"]).tolist() == [1, 1, 1]
