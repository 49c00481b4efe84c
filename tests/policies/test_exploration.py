import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from numpy.testing import assert_allclose, assert_array_equal

from trajkit.policies import (
    EpsilonGreedy,
    FixedPolicy,
    GaussianNoise,
    LinearSchedule,
    OrnsteinUhlenbeckNoise,
    PolicyWrapper,
    RandomPolicy,
)

WIDE = Box(-100, 100, (2,))
MANY = np.zeros((10_000, 2), np.float32)


def echo(observations):
    return observations


def test_epsilon_is_the_chance_of_a_uniform_action_in_each_lane():
    policy = EpsilonGreedy(echo, Discrete(4, start=1), 0.4, seed=0)
    actions, infos = policy.get_actions(np.full(10_000, 2))
    assert_allclose(np.bincount(actions) / 10_000, [0, 0.1, 0.7, 0.1, 0.1], atol=0.015)
    assert set(infos["proposed_action"]) == set(infos["mode"]) == {2}


def test_the_parts_of_a_nested_action_explore_together():
    policy = EpsilonGreedy(echo, Dict(a=Box(1, 2, (2,)), b=Discrete(2, start=1)), 0.5, seed=0)
    actions, _ = policy.get_actions({"a": MANY[:99], "b": np.zeros(99, int)})
    assert_array_equal(actions["a"].all(1), actions["b"] > 0)
    assert 30 < np.count_nonzero(actions["b"]) < 70


def test_random_actions_keep_to_the_mask():
    space = Discrete(4, start=10)
    policy = EpsilonGreedy(RandomPolicy(space), space, 1, mask_key="legal", seed=0)
    actions, _ = policy.get_actions({"legal": np.tile([[1, 0, 1, 0], [0, 0, 0, 1]], (50, 1))})
    assert (set(actions[::2]), set(actions[1::2])) == ({10, 12}, {13})


def test_gaussian_noise_has_its_scale_and_is_clipped():
    actions, infos = GaussianNoise(echo, WIDE, np.array([1, 3]), seed=0).get_actions(MANY + 5)
    assert_allclose([actions.mean(0), actions.std(0)], [[5, 5], [1, 3]], 0.03)
    assert_array_equal(infos["proposed_action"], MANY + 5)
    for kind in (GaussianNoise, OrnsteinUhlenbeckNoise):
        actions, _ = kind(echo, Box(-1, 2, (2,)), 5, seed=0).get_actions(MANY)
        assert (actions.min(), actions.max(), actions.dtype) == (-1, 2, np.float32)


def test_ornstein_uhlenbeck_noise_follows_its_equation_and_resets_by_lane():
    policy = OrnsteinUhlenbeckNoise(echo, WIDE, 2, theta=0.8, dt=0.25, seed=0)
    first, _ = policy.get_actions(MANY)
    resets = np.arange(len(MANY)) % 2 == 0
    policy.reset(resets)
    second, _ = policy.get_actions(MANY)
    for lanes, kept in ((resets, 0), (~resets, 0.8)):
        slope, _ = np.polyfit(first[lanes].ravel(), second[lanes].ravel(), 1)
        assert slope == pytest.approx(kept, abs=0.03)
        assert (second - kept * first)[lanes].std() == pytest.approx(1, abs=0.03)


def test_noise_goes_on_in_a_replacement():
    old = OrnsteinUhlenbeckNoise(echo, WIDE, 1, theta=0.5)
    new = OrnsteinUhlenbeckNoise(echo, WIDE, 0, theta=0.5)
    actions, _ = old.get_actions(MANY[:3])
    new.set_state(old.get_state())
    assert_allclose(new.get_actions(MANY[:3])[0], actions / 2)
    with pytest.raises(ValueError, match=r"Call reset\(\)"):
        new.get_actions(MANY[:1])


def test_schedules_follow_total_steps_in_every_layer():
    inner = GaussianNoise(echo, WIDE, lambda steps: 1 / (1 + steps))
    outer = EpsilonGreedy(inner, WIDE, LinearSchedule(1, 0.2, 100))
    assert (outer.epsilon, inner.sigma) == (1, 1)
    for steps, epsilon in ((50, 0.6), (100, 0.2), (999, 0.2)):
        outer.set_total_steps(steps)
        assert_allclose([outer.epsilon, inner.sigma], [epsilon, 1 / (1 + steps)])


def test_layers_get_streams_of_their_own_and_keep_the_innermost_proposal():
    policy = GaussianNoise(GaussianNoise(echo, WIDE, 1), WIDE, 1)
    policy.seed(0)
    actions, infos = policy.get_actions(MANY)
    assert actions.std() == pytest.approx(2**0.5, 0.03)  # equal streams would give 2
    assert not infos["proposed_action"].any() and not infos["mode"].any()
    policy.seed(0)
    assert_array_equal(policy.get_actions(MANY)[0], actions)


def test_a_wrapped_policy_with_only_get_action_is_not_asked_in_idle_lanes():
    policy = PolicyWrapper(EpsilonGreedy(FixedPolicy(None, [1, 2]), Discrete(3), 0))
    policy.reset(np.ones(2, bool))
    for live, expected in (([True, False], 1), ([True, False], 2), ([False, True], 1)):
        actions, _ = policy.get_actions(np.zeros(2), np.array(live))
        assert actions[live] == expected


def test_a_subclass_need_not_take_live():
    class Doubled(GaussianNoise):
        def get_actions(self, observations):
            return super().get_actions(2 * observations)

    actions, _ = PolicyWrapper(Doubled(echo, WIDE, 0)).get_actions(
        np.ones((1, 2)), np.array([True])
    )
    assert actions.tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: EpsilonGreedy(echo, Discrete(2), 1.5), "epsilon must be"),
        (lambda: EpsilonGreedy(echo, WIDE, lambda n: n).set_total_steps(2), "epsilon must be"),
        (lambda: EpsilonGreedy(echo, WIDE, mask_key="legal"), "needs a Discrete"),
        (lambda: EpsilonGreedy(echo, Discrete(2), 1).get_actions(MANY), "action space's shape"),
        (lambda: GaussianNoise(echo, Discrete(2)), "needs a Box of floats"),
        (lambda: GaussianNoise(echo, WIDE, -1), "sigma must be"),
        (lambda: GaussianNoise(echo, WIDE, np.ones(3)), "sigma must be"),
        (lambda: GaussianNoise(echo, WIDE).get_actions(np.zeros((2, 1))), "action space's shape"),
        (lambda: OrnsteinUhlenbeckNoise(echo, WIDE, theta=2), "theta"),
        (lambda: LinearSchedule(1, 0, 0), "steps must be positive"),
    ],
)
def test_bad_input_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
