import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from trajkit.returns import RewardScaler
from trajkit.testing import make_trajectory_batch


def spread(batch, discount):
    sums = []
    for trajectory in batch:
        total = 0
        for reward in trajectory.rewards:
            total = discount * total + reward
            sums.append(total)
    return np.std(sums, 0)


@pytest.mark.parametrize("length", [1, 3, 100])
def test_the_spread_is_the_same_however_episodes_are_cut(length):
    episodes = make_trajectory_batch([7, 1, 12, 5], lanes=[0, 0, 1, 0])
    at_once, in_turn = RewardScaler(0.9), RewardScaler(0.9)
    at_once.update(episodes.chunk(length))
    for fragment in episodes.chunk(length):
        in_turn.update(fragment)
        in_turn = pickle.loads(pickle.dumps(in_turn))
    for scaler in (at_once, in_turn):
        assert scaler.count == 25
        assert_allclose(scaler.std, spread(episodes, 0.9))
        assert_allclose(scaler.scale(episodes.rewards), episodes.rewards / scaler.std, 1e-6)


def test_another_run_with_the_same_ids_does_not_continue_the_sum():
    first, second = (make_trajectory_batch([4], seed=s, provenance=True).chunk(2) for s in (0, 1))
    scaler = RewardScaler(0.9)
    scaler.update(first[0])
    scaler.update(second[1])
    assert_allclose(scaler.std, spread(first.concatenate(first[0], second[1]), 0.9))


def test_vector_rewards_are_scaled_one_by_one():
    rewards = np.random.default_rng(0).normal(size=(9, 2)) * [1, 100]
    batch = make_trajectory_batch([9], rewards=rewards, provenance=True)
    scaler = RewardScaler([0.5, 0.9])
    scaler.update(batch.chunk(4))
    assert_allclose(scaler.std, spread(batch, np.array([0.5, 0.9])))
    with pytest.raises(ValueError, match=r"shape \[\.\.\., 2\]"):
        scaler.scale(rewards[:, :1])


def test_rewards_are_clipped_and_zeros_stay_zeros():
    scaler = RewardScaler(0.9, clip=5)
    assert_allclose(scaler.scale([2, -9]), [2, -5])
    scaler.update(make_trajectory_batch([3], rewards=0))
    assert scaler.scale([0, 1]).tolist() == [0, 5]


def test_a_tensor_gives_a_tensor():
    torch = pytest.importorskip("torch")
    assert torch.equal(RewardScaler(0.9, clip=2).scale(torch.tensor([3.0])), torch.tensor([2.0]))


@pytest.mark.parametrize("bad", [[1, np.nan], [np.inf, 1], np.ones((2, 2))])
def test_bad_rewards_change_nothing(bad):
    episode = make_trajectory_batch([4], provenance=True)
    first, second = episode.chunk(2)
    scaler = RewardScaler(0.9)
    scaler.update(first)
    with pytest.raises(ValueError, match="rewards must"):
        scaler.update(second, rewards=bad)
    scaler.update(second)
    assert_allclose(scaler.std, spread(episode, 0.9))


@pytest.mark.parametrize("options", [{"discount": 2}, {"clip": 0}, {"epsilon": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        RewardScaler(**{"discount": 0.9, **options})


@pytest.mark.parametrize("reward", [0.01, -300.0, np.float32(0.1)])
def test_returns_with_no_spread_scale_to_at_most_one(reward):
    scaler = RewardScaler(0.99)
    rewards = reward * (1 + 1e-7 * np.arange(8))
    scaler.update(make_trajectory_batch([1] * 8, "fragment", rewards=rewards))
    scaled = scaler.scale([reward / 2, reward, 5 * reward]) * np.sign(reward)
    assert_allclose(scaled, [0.5, 1, 1], rtol=1e-3)
    assert scaled.max() <= 1


def test_each_part_of_a_vector_reward_waits_for_its_own_spread():
    scaler = RewardScaler(0.99)
    scaler.update(make_trajectory_batch([1, 1], rewards=np.array([[0.01, 3], [0.01, 5]])))
    assert_allclose(scaler.scale([0.01, 5]), [1, 5], rtol=1e-3)
