"""n-step windows, and which fragments they run across."""

import numpy as np
import pytest
from gymnasium import spaces

from tests.replay.builders import SPEC, counted, every_step
from trajkit import EnvSpec, TimeStepBatch, TrajectoryBatch
from trajkit.data import _columns as columns
from trajkit.replay import ReplayBuffer
from trajkit.testing import make_trajectory_batch


def filled(*batches, capacity=50, discount=0.5):
    buffer = ReplayBuffer(batches[0].env_spec, capacity, n_step=3, discount=discount, seed=0)
    for batch in batches:
        buffer.add(batch)
    return buffer


def test_a_window_stops_at_terminal():
    steps = every_step(filled(counted([0, 1, 2], rewards=[1, 2]), counted([5, 6], rewards=[100])))
    assert steps.rewards.tolist() == [2, 2, 100]
    assert steps.discounts.tolist() == [0, 0, 0]
    assert steps.terminals.all()


def test_the_last_targets_of_an_episode_do_not_bootstrap():
    steps = every_step(filled(counted(range(7)), discount=0.9))
    targets = steps.rewards + steps.discounts * 100
    assert targets == pytest.approx([75.61, 75.61, 75.61, 2.71, 1.9, 1])


def test_a_timeout_bootstraps_from_the_final_observation():
    steps = every_step(filled(counted([0, 1, 2], "timeout"), counted([7, 8], episode=1)))
    assert steps.next_observations.tolist() == [2, 2, 8]
    assert steps.discounts.tolist() == [0.25, 0.5, 0]
    assert steps.terminals.tolist() == [False, False, True]


def test_an_unfinished_window_fills_when_the_next_fragment_comes():
    buffer = filled(counted([0, 1, 2], "fragment", [1, 2]))
    steps = every_step(buffer)
    assert steps.next_observations[0] == 2
    assert steps.rewards[0] + steps.discounts[0] * 8 == 4
    buffer.add(counted([2, 3, 4], "fragment", [4, 8], start=2))
    steps = every_step(buffer)
    assert (steps.rewards[0], steps.discounts[0], steps.next_observations[0]) == (3, 0.125, 3)


@pytest.mark.parametrize(
    "later",
    [
        lambda: counted([2, 3], start=2, episode=1),
        lambda: counted([2, 3], start=3),
        lambda: counted([9, 3], start=2),
        lambda: counted([2, 3], start=2).replace(provenance=None),
    ],
    ids=["another episode", "a gap", "another observation", "no provenance"],
)
def test_fragments_that_do_not_truly_continue_are_not_joined(later):
    steps = every_step(filled(counted([0, 1, 2], "fragment"), later()))
    assert steps.discounts.tolist() == [0.25, 0.5, 0]
    assert steps.next_observations.tolist() == [2, 2, 3]


def test_observations_that_differ_only_in_signs_are_not_joined():
    spec = EnvSpec(spaces.Box(-1, 1, (8,)), spaces.Discrete(2))
    signs = (1 - 2 * np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(-1, 8).astype("f4")) / 3
    options = {"env_spec": spec, "provenance": {"episode_id": 0}}
    first = make_trajectory_batch([1], "fragment", last_observations=signs[:1], **options)
    others = make_trajectory_batch([1] * 255, start_steps=1, observations=signs[1:], **options)
    assert every_step(filled(first, others, capacity=256)).discounts[0] == 0.5


def test_two_runs_that_repeat_ids_each_join_their_own():
    steps = every_step(
        filled(
            counted([0, 1], "fragment"),
            counted([10, 11], "fragment"),
            counted([1, 2], start=1),
            counted([11, 12], start=1),
        )
    )
    assert steps.next_observations.tolist() == [2, 12, 2, 12]


@pytest.mark.parametrize("split", [0, 1, 2])
def test_a_step_is_continued_only_once(split):
    pieces = [counted([0, 1], "fragment"), counted([1, 2], start=1), counted([1, 3], start=1)]
    buffer = filled(*pieces[:split], TrajectoryBatch.concatenate(*pieces[split:]))
    assert every_step(buffer).next_observations.tolist() == [2, 2, 3]


def test_fragments_join_after_the_observations_have_widened():
    wide = counted([1, 2.1], "fragment", start=1, dtype=np.float64)
    steps = every_step(filled(counted([0, 1], "fragment"), wide))
    assert steps.next_observations.tolist() == [2.1, 2.1]


@pytest.mark.parametrize("dtype", [str, object])
def test_text_observations_join_and_are_never_cut(dtype):
    spec = EnvSpec(spaces.Text(20), spaces.Discrete(2))

    def piece(first, last, start):
        frames = {"observations": [first], "last_observations": [last]}
        frames = {name: np.array(text, dtype) for name, text in frames.items()}
        return make_trajectory_batch([1], "fragment", spec, start_steps=start, lanes=0, **frames)

    steps = every_step(filled(piece("a", "bb", 0), piece("bb", "longer", 1), piece("c", "d", 2)))
    assert steps.next_observations.tolist() == ["longer", "longer", "d"]


def test_any_batch_gives_the_same_windows_whole_or_in_pieces(any_trajectory_batch):
    batch = any_trajectory_batch
    if batch.provenance is None:
        keys = {"episode_id": 1, "start_step": 0, "lane": 0, "policy_version": 0}
        batch = batch.replace(provenance={k: np.arange(len(batch)) * v for k, v in keys.items()})
    whole, pieces = every_step(filled(batch)), every_step(filled(*batch.chunk(1)))
    assert columns.equal(vars(whole), vars(pieces))
    assert columns.equal(whole.observations, batch.observations)
    assert columns.equal(whole.actions, batch.actions)


def test_time_steps_get_one_step_windows_and_a_warning():
    with pytest.warns(UserWarning, match="window of 1 step, not n_step=3"):
        buffer = filled(TimeStepBatch.from_trajectory_batch(counted([0, 1, 2, 3])))
    steps = every_step(buffer)
    assert steps.discounts.tolist() == [0.5, 0.5, 0]
    assert steps.next_observations.tolist() == [1, 2, 3]


def test_a_batch_larger_than_the_buffer_leaves_its_newest_steps():
    batch = TrajectoryBatch.concatenate(counted(range(8)), counted([20, 21, 22], episode=1))
    steps = every_step(filled(batch, capacity=4))
    assert steps.observations.tolist() == [5, 6, 20, 21]
    assert steps.next_observations.tolist() == [7, 7, 22, 22]


def test_integer_rewards_are_summed_as_floats():
    buffer = ReplayBuffer(SPEC, 5, n_step=2, discount=0.5, seed=0)
    buffer.add(counted([0, 1, 2], rewards=np.array([127, 127], np.int8)))
    assert every_step(buffer).rewards.tolist() == [190.5, 127]
