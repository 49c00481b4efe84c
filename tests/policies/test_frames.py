import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from trajkit.data import _columns as columns
from trajkit.policies import FrameStack
from trajkit.testing import make_trajectory_batch
from trajkit.testing.strategies import env_specs


class Witness:
    """Records what it is shown."""

    def get_actions(self, observations):
        return np.zeros(columns.n_rows(observations), int), {"seen": observations}

    def final_info(self, observations, mask):
        return {"seen": observations}


def seen(policy, observations):
    return policy.get_actions(np.array(observations))[1]["seen"].tolist()


def test_stacks_start_from_zeros_in_each_lane():
    policy = FrameStack(Witness(), 3)
    for frame in (1, 2):
        seen(policy, [frame, -frame])
    assert seen(policy, [3, -3]) == [[1, 2, 3], [-1, -2, -3]]
    policy.reset([True, False])
    seen(policy, [7, -4])
    assert seen(policy, [8, -5]) == [[0, 7, 8], [-3, -4, -5]]


def test_final_info_does_not_advance_and_a_replacement_goes_on():
    old, new = FrameStack(Witness(), 3), FrameStack(Witness(), 3)
    seen(old, [1])
    assert old.final_info(np.array([9]), np.array([True]))["seen"].tolist() == [[0, 1, 9]]
    new.set_state(old.get_state())
    assert seen(old, [2]) == seen(new, [2]) == [[0, 1, 2]]
    with pytest.raises(ValueError, match="stacks of 2 frames from stacks of 3"):
        FrameStack(Witness(), 2).set_state(old.get_state())


@given(env_specs(), st.integers(1, 4), st.integers(1, 5))
def test_stack_rebuilds_what_the_policy_saw_however_the_batch_is_cut(spec, n_frames, length):
    batch = make_trajectory_batch([5, 1, 3], env_spec=spec, frame_stack=n_frames)
    policy, stacks, last_stacks = FrameStack(Witness(), n_frames), [], []
    for episode in batch:
        policy.reset()
        for step in range(episode.n_steps):
            frame = columns.take(episode.observations, np.array([step]))
            stacks.append(policy.get_actions(frame)[1]["seen"])
        last_stacks.append(policy.final_info(episode.last_observations, np.array([True]))["seen"])
    assert columns.equal(policy.stack(batch.chunk(length)), columns.concatenate(stacks))
    assert columns.equal(policy.stack(batch, last=True), columns.concatenate(last_stacks))


def test_a_fragment_needs_its_history_and_a_whole_episode_does_not():
    batch, policy = make_trajectory_batch([4]), FrameStack(Witness(), 2)
    assert_array_equal(policy.stack(batch)[1:, 0], batch.observations[:-1])
    with pytest.raises(ValueError, match="Trajectory 1 starts in mid-episode"):
        policy.stack(batch.chunk(2))
