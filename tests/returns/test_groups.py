import numpy as np
import pytest
from gymnasium.spaces import Discrete

from tests.text.parts import Dice, play
from trajkit import EnvSpec, TrajectoryBatch
from trajkit.returns import group_advantages


def episodes(rewards, groups):
    """Of two steps each."""
    n = len(groups)
    return TrajectoryBatch(
        *(EnvSpec(Discrete(1), Discrete(1)), np.zeros(2 * n, int), np.zeros(n, int)),
        *(np.zeros(2 * n, int), rewards, {}, {}, np.tile([0, 2], n), np.full(n, 2)),
        episode_infos={"group": np.array(groups)},
    )


@pytest.mark.parametrize("scale", [None, "std"])
@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_uneven_scattered_groups_agree_with_a_naive_loop(baseline, scale, shape):
    groups = np.array(list("abacbaadb"))
    batch = episodes(np.random.default_rng(0).normal(size=(18, *shape)), groups)
    expected = np.zeros_like(batch.returns)
    for index, group in enumerate(groups):
        members = groups == group
        if members.sum() > 1:
            others = members & ((np.arange(9) != index) | (baseline == "mean"))
            expected[index] = batch.returns[index] - batch.returns[others].mean(0)
            expected[index] /= batch.returns[members].std(0) if scale else 1
    np.testing.assert_allclose(group_advantages(batch, baseline=baseline, scale=scale), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_not_scaled_up_but_small_differences_are(dtype):
    rewards = np.array([0.1, 0.2, 0.3, 0, 0.7, -0.4, 1e-20, 0, 0, 0], dtype)
    advantages = group_advantages(episodes(rewards, [0, 0, 0, 1, 1]), scale="std")
    np.testing.assert_allclose(advantages, [0, 0, 0, 1, -1])


class Generous(Dice):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 10, *rest


@pytest.mark.parametrize("options", [{"seed": 1}, {"tasks": "cd"}, {"make_env": Generous}, {}])
def test_groups_of_joined_calls_keep_their_own_baselines(options):
    parts = play(), play(**options)
    expected = np.concatenate([group_advantages(own, baseline="leave_one_out") for own in parts])
    joined = TrajectoryBatch.concatenate(*parts)
    np.testing.assert_allclose(group_advantages(joined, baseline="leave_one_out"), expected)
    if options:
        order = np.random.default_rng(0).permutation(12)
        shuffled = group_advantages(joined[order], baseline="leave_one_out")
        np.testing.assert_allclose(shuffled, expected[order])


def test_groups_may_be_redrawn():
    batch = play()
    batch = batch.replace(episode_infos={**batch.episode_infos, "group": np.zeros(6, int)})
    np.testing.assert_allclose(group_advantages(batch), batch.returns - batch.returns.mean())


def test_missing_groups_fragments_and_bad_options_are_refused():
    batch = play()
    bare = batch.replace(episode_infos={})
    for bad, options, message in [
        (bare, {}, "Every episode needs"),
        (TrajectoryBatch.concatenate(batch, bare), {}, "Every episode needs"),
        (batch.chunk(1), {}, "fragment"),
        (batch, {"baseline": "median"}, "baseline must"),
        (batch, {"scale": True}, "scale must"),
    ]:
        with pytest.raises(ValueError, match=message):
            group_advantages(bad, **options)
