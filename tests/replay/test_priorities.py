import math

import numpy as np
import pytest

from tests.replay.builders import SPEC, counted, every_step
from trajkit.data import _columns as columns
from trajkit.policies import LinearSchedule
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer
from trajkit.replay._sum_tree import SumTree

DRAWS = 100_000


def prioritized(priorities, capacity=None, **options):
    count = len(priorities)
    buffer = PrioritizedReplayBuffer(SPEC, capacity or count, **{"alpha": 1, "seed": 0, **options})
    buffer.add(counted(range(count + 1)))
    buffer.update_priorities(np.arange(count), priorities)
    return buffer


def assert_frequencies(indices, masses):
    """Within five standard deviations, and so exactly where a mass is 0."""
    expected = np.array(masses) / np.sum(masses)
    found = np.bincount(indices, minlength=len(expected)) / len(indices)
    assert (np.abs(found - expected) <= 5 * np.sqrt(expected * (1 - expected) / len(indices))).all()


@pytest.mark.parametrize(
    ("alpha", "expected"), [(1, [0.2, 0.8]), (0.5, [1 / 3, 2 / 3]), (0, [0.5, 0.5])]
)
def test_probabilities_follow_priority_to_the_alpha(alpha, expected):
    assert_frequencies(prioritized([1, 4], alpha=alpha).sample(DRAWS).indices, expected)


def test_frequencies_match_priorities_after_wrapping_around():
    buffer = PrioritizedReplayBuffer(SPEC, 100, alpha=0.6, seed=0)
    buffer.add(counted(range(138)))
    priorities = np.random.default_rng(0).uniform(0.1, 5, 137) * (np.arange(137) % 7 > 0)
    buffer.update_priorities(np.arange(137), priorities)
    masses = priorities**0.6 * (np.arange(137) >= 37)
    assert_frequencies(buffer.sample(DRAWS).indices, masses)
    assert_frequencies(buffer.sample_sequences(DRAWS, 2, 1).indices, masses)


def test_a_uniform_buffer_is_uniform_whatever_the_priorities():
    buffer = ReplayBuffer(SPEC, 10, seed=0)
    buffer.add(counted(range(14)))
    buffer.update_priorities([5], [100])
    sample = buffer.sample(DRAWS)
    assert_frequencies(sample.indices, [0] * 3 + [1] * 10)
    assert (sample.weights == 1).all()


def test_new_steps_enter_at_the_top_priority_of_their_time():
    buffer = prioritized([1, 4], capacity=1000)
    buffer.add(counted([0, 1]))
    buffer.update_priorities([0, 1], [9, 2])
    buffer.add(counted([0, 1]))
    assert_frequencies(buffer.sample(DRAWS).indices, [9, 2, 4, 9])


def test_weights_follow_beta_and_its_schedule():
    buffer = prioritized([1, 4], capacity=4, beta=LinearSchedule(0, 1, 4))
    assert every_step(buffer).weights.tolist() == [1, 0.5]
    buffer.add(counted([0, 1, 2]))
    assert buffer.beta == 1
    assert every_step(buffer).weights.tolist() == [1, 0.25, 0.25, 0.25]
    buffer.beta = 0
    assert every_step(buffer).weights.tolist() == [1, 1, 1, 1]
    buffer.beta = lambda steps: 2
    with pytest.raises(ValueError, match=r"beta\(4\) must be a number from 0 to 1"):
        buffer.sample(1)


@pytest.mark.parametrize(
    ("indices", "priorities", "message"),
    [
        ([0, 1], [7, np.nan], "entry 1 is nan"),
        ([0, 1], [7, np.inf], "entry 1 is inf"),
        ([0, 1], [7, -1], "entry 1 is -1"),
        ([0, 1], [7, 1e308], "small enough to sum"),
        ([0, 1], [7], "one for each"),
        ([0, 1], ["7", "8"], "must be numbers"),
        ([0.0, 1.0], [7, 8], "integer indices"),
        ([0, 2], [7, 8], "2 is not one of its 2 steps"),
        ([0, -1], [7, 8], "-1 is not one of its 2 steps"),
    ],
)
def test_a_bad_update_changes_nothing(indices, priorities, message):
    buffer = prioritized([1, 4])
    before = buffer._contents()
    with pytest.raises(ValueError, match=message):
        buffer.update_priorities(indices, priorities)
    assert columns.equal(buffer._contents(), before)


def test_an_update_for_an_overwritten_step_is_ignored():
    buffer = prioritized([1, 4])
    buffer.add(counted([5, 6]))
    buffer.update_priorities([0, 1], [1000, 2])
    buffer.update_priorities([0], [1000])
    assert_frequencies(buffer.sample(DRAWS).indices, [0, 2, 4])
    buffer.add(counted([7, 8]))
    assert_frequencies(buffer.sample(DRAWS).indices, [0, 0, 4, 4])


def test_the_last_priority_of_a_repeated_index_counts():
    buffer = prioritized([1, 1])
    buffer.update_priorities([0, 1, 0], [[5], [3], [1]])
    assert_frequencies(buffer.sample(DRAWS).indices, [1, 3])


@pytest.mark.parametrize("draw", [lambda b: b.sample(3), lambda b: b.sample_sequences(3, 2)])
def test_update_batch_priorities_is_for_the_last_sample(draw):
    buffer = prioritized([1] * 10)
    with pytest.raises(ValueError, match="no batch to update"):
        buffer.update_batch_priorities([1])
    buffer.sample(5)
    indices = draw(buffer).indices
    masses = np.ones(10)
    masses[indices] = 0
    indices[:] = 0  # the caller's to change
    buffer.update_batch_priorities(0)
    assert_frequencies(buffer.sample(DRAWS).indices, masses)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_can_update(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    buffer = prioritized([1, 1])
    errors = torch.tensor([1, -3], dtype=torch.bfloat16, device=device, requires_grad=True)
    buffer.update_priorities(torch.arange(2, device=device), errors.abs())
    assert_frequencies(buffer.sample(DRAWS).indices, [1, 3])


def test_sampling_needs_a_priority_above_zero():
    with pytest.raises(ValueError, match="every step's priority is 0"):
        prioritized([0, 0]).sample(1)


@pytest.mark.parametrize("size", [1, 8, 9, 64, 65, 700])
def test_the_tree_finds_what_a_cumulative_sum_does(size):
    rng = np.random.default_rng(size)
    masses = rng.integers(0, 3, size).astype(float)
    masses[size // 2] = 1
    tree = SumTree(size)
    tree.set(np.arange(size), masses)
    fractions = rng.random(1000)
    expected = np.searchsorted(np.cumsum(masses), fractions * masses.sum(), "right")
    assert np.array_equal(tree.find(fractions), expected)
    assert tree.find(np.array([0.0, 1.0])).tolist() == np.flatnonzero(masses)[[0, -1]].tolist()


def test_the_tree_does_not_drift():
    rng, tree = np.random.default_rng(0), SumTree(300)
    for _ in range(500):
        tree.set(rng.integers(0, 300, 50), 10 ** rng.uniform(-100, 100, 50))
    assert tree.total == pytest.approx(math.fsum(tree.masses), rel=1e-14)
    tree.set(np.arange(300), (np.arange(300) == 123) * 1e-300)
    assert tree.total == 1e-300
    assert set(tree.find(np.linspace(0, 1, 100))) == {123}
