"""Frame stacks, and the memory that observations take."""

import gc
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from tests.replay.builders import SPEC, counted, every_step
from trajkit import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.policies import FrameStack, RandomPolicy
from trajkit.replay import ReplayBuffer
from trajkit.testing import make_awkward_batch, make_trajectory_batch


def test_a_stack_has_zeros_before_its_episode():
    buffer = ReplayBuffer(SPEC, 10, frame_stack=3, seed=0)
    buffer.add(counted([1, 2, 3, 4]))
    buffer.add(counted([7, 8, 9], episode=1))
    steps = every_step(buffer)
    assert steps.observations.tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 7], [0, 7, 8]]
    assert steps.next_observations[[2, 4]].tolist() == [[2, 3, 4], [7, 8, 9]]


def test_frames_outlive_their_overwritten_steps():
    buffer = ReplayBuffer(SPEC, 2, frame_stack=4, seed=0)
    for piece in counted(range(1, 11)).chunk(1):
        buffer.add(piece.replace(history=None))
    assert every_step(buffer).observations.tolist() == [[5, 6, 7, 8], [6, 7, 8, 9]]


def test_a_fragment_in_mid_episode_takes_its_frames_from_history():
    buffer = ReplayBuffer(SPEC, 10, frame_stack=3, seed=0)
    buffer.add(counted([5, 6, 7], start=4, history={"observations": np.float32([[2, 3, 4]])}))
    assert every_step(buffer).observations.tolist() == [[3, 4, 5], [4, 5, 6]]


@pytest.mark.parametrize("history", [False, {"observations": np.float32([[4]])}])
def test_a_fragment_without_its_earlier_frames_is_refused(history):
    buffer = ReplayBuffer(SPEC, 10, frame_stack=3, seed=0)
    buffer.add(counted([1, 2], "fragment"))
    before = buffer._contents()
    with pytest.raises(ValueError, match=r"lacks the 2 frames.*FrameStack\(policy, 3\)"):
        buffer.add(counted([5, 6], start=4, history=history, dtype=np.float64))
    assert columns.equal(buffer._contents(), before)
    buffer.add(counted([2, 3], start=1))
    stacks = every_step(buffer).observations
    assert (stacks.dtype, stacks.tolist()) == (np.float32, [[0, 0, 1], [0, 1, 2]])


@pytest.mark.parametrize("at_once", [False, True])
def test_history_tells_apart_two_runs_that_meet(at_once):
    def piece(frames, start, earlier):
        return counted(
            frames, "fragment", start=start, history={"observations": np.float32(earlier)}
        )

    pieces = [piece([1, 5], 0, [[0]]), piece([2, 5], 0, [[0]]), piece([5, 6], 1, [[1]])]
    buffer = ReplayBuffer(SPEC, 10, n_step=2, frame_stack=2, seed=0)
    for batch in [TrajectoryBatch.concatenate(*pieces)] if at_once else pieces:
        buffer.add(batch)
    steps = every_step(buffer)
    assert steps.observations[2].tolist() == [1, 5]
    assert steps.next_observations[1].tolist() == [2, 5]


def test_time_steps_cannot_be_stacked():
    with pytest.raises(ValueError, match="frame_stack=2 needs to know what came before"):
        ReplayBuffer(SPEC, 10, frame_stack=2).add(
            TimeStepBatch.from_trajectory_batch(counted([1, 2]))
        )


@pytest.mark.parametrize("case", ["dict", "tuple", "image", "discrete"])
def test_stacks_equal_those_of_the_policy_wrapper(case):
    spec = make_awkward_batch(case).env_spec
    batch = make_trajectory_batch([5, 1, 4], "timeout", spec, start_steps=[0, 1, 7], frame_stack=4)
    wrapper = FrameStack(RandomPolicy(spec), 4)
    buffer = ReplayBuffer(spec, 10, frame_stack=4, seed=0)
    buffer.add(batch)
    steps, expected = every_step(buffer), wrapper.stack(batch)
    assert columns.equal(steps.observations, expected)
    dtypes = [
        columns.map_leaves(lambda leaf: leaf.dtype, x) for x in (steps.observations, expected)
    ]
    assert dtypes[0] == dtypes[1]
    last = columns.take(steps.next_observations, np.array([4, 5, 9]))
    assert columns.equal(last, wrapper.stack(batch, last=True))
    again = ReplayBuffer(spec, 10, frame_stack=4, seed=0)
    again.add(drawn := buffer.sample_trajectories(1))
    assert columns.equal(every_step(again).observations, wrapper.stack(drawn))


def allocated_by(work):
    tracemalloc.start()
    try:
        result = work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], result
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("as_time_steps", [False, True])
def test_each_image_is_stored_once(as_time_steps):
    spec = EnvSpec(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(4))
    pieces = make_trajectory_batch([300] * 3, "timeout", spec, provenance=True).chunk(10).split()
    if as_time_steps:
        pieces = [TimeStepBatch.from_trajectory_batch(piece) for piece in pieces]

    def fill():
        buffer = ReplayBuffer(spec, 500, frame_stack=1 if as_time_steps else 4)
        for piece in pieces:
            buffer.add(piece)
        return buffer

    fill()  # which compiles
    assert allocated_by(fill)[0] < 1.05 * 500 * 84 * 84


def test_abandoned_episodes_do_not_pile_up():
    buffer = ReplayBuffer(SPEC, 100, n_step=3, frame_stack=2)

    def abandon(episode_ids):
        for ids in episode_ids.reshape(-1, 50):
            buffer.add(
                make_trajectory_batch([1] * 50, "fragment", SPEC, provenance={"episode_id": ids})
            )

    abandon(np.arange(500))
    grown, _ = allocated_by(lambda: abandon(np.arange(500, 5500)))
    assert grown < 5000 * 8  # less than a pointer for each
