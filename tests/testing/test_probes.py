"""Each probe passes a right learner, and names the bug in a wrong one."""

import functools

import numpy as np
import pytest

from trajkit.policies import RandomPolicy
from trajkit.testing import make_sampler
from trajkit.testing.probes import (
    ActionProbe,
    ConstantProbe,
    DiscountProbe,
    MemoryProbe,
    ObservationProbe,
    TimeoutProbe,
)


@functools.cache
def experience(probe, continuous=False):
    with make_sampler(RandomPolicy(probe(continuous)), probe(continuous)) as sampler:
        return sampler.obtain_samples(0, 400, None)


def fit(batch, discount, bug=None, sweeps=100):
    """Tabular Q-iteration, as the arguments of `assert_solved`."""
    states, following = batch.observations.argmax(1), batch.next_observations.argmax(1)
    actions = (batch.actions.ravel() > 0).astype(int)
    rewards, goes_on, factor = np.sign(batch.rewards), ~batch.terminals, discount
    match bug:
        case "no update":
            sweeps = 0
        case "negated":
            rewards = -rewards
        case "no mask":
            goes_on = True
        case "shifted rewards":
            rewards = np.roll(rewards, 1)
        case "shifted actions":
            actions = np.roll(actions, 1)
        case "no discount":
            factor = 1
        case "discounted twice":
            factor = discount**2
        case "own reward discounted":
            rewards = discount * rewards
        case "no bootstrap":
            goes_on = False
        case "timeout as terminal":
            goes_on = goes_on & ~batch.timeouts
        case "reset observation":
            following = np.roll(states, -1)
        case "last row":
            following = states
    q = np.zeros((4, 2))
    cells = 2 * states + actions
    for _ in range(sweeps):
        targets = rewards + factor * goes_on * q[following].max(1)
        q = (np.bincount(cells, targets, 8) / np.bincount(cells, minlength=8).clip(1)).reshape(4, 2)
    return {
        "discount": discount,
        "value": lambda rows: rows @ q.mean(1, keepdims=True),
        "q_value": lambda rows, actions: q[rows.argmax(1), (actions.ravel() > 0).astype(int)],
    }


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("discount", [0.5, 0.9])
def test_a_right_learner_passes(probe_env, discount, continuous):
    env = type(probe_env)(continuous)
    learned = fit(experience(type(env), continuous), discount)
    env.assert_solved(**learned)
    best = learned["q_value"](
        env.observations.repeat(2, 0), np.resize([0, 1], 2 * len(env.observations))
    )
    assert np.allclose(best.reshape(-1, 2).max(1), env.true_values(discount))


@pytest.mark.parametrize("discount", [0.5, 0.9])
@pytest.mark.parametrize(
    ("probe", "bug", "cause"),
    [
        (ConstantProbe, "no update", "little was learned"),
        (ConstantProbe, "negated", "a sign is flipped"),
        (ConstantProbe, "no mask", "the target bootstraps after a TERMINAL"),
        (ObservationProbe, "shifted rewards", "targets are paired with the wrong observations"),
        (DiscountProbe, "no discount", "the discount is not applied"),
        (DiscountProbe, "discounted twice", "the discount is applied twice"),
        (DiscountProbe, "own reward discounted", "a step's own reward is discounted"),
        (DiscountProbe, "no bootstrap", "later rewards never reach"),
        (TimeoutProbe, "timeout as terminal", "a TIMEOUT is treated as TERMINAL"),
        (TimeoutProbe, "reset observation", "a TIMEOUT bootstraps from the next episode"),
        (TimeoutProbe, "last row", "a TIMEOUT bootstraps from the last row"),
        (TimeoutProbe, "no mask", "the target bootstraps after a TERMINAL"),
        (ActionProbe, "shifted actions", "rewards are paired with the wrong actions"),
    ],
)
def test_each_bug_is_named(probe, bug, cause, discount):
    with pytest.raises(AssertionError, match=f"Most likely, {cause}"):
        probe().assert_solved(**fit(experience(probe), discount, bug))


@pytest.mark.parametrize("bug", ["timeout as terminal", "reset observation", "last row"])
def test_a_timeout_bug_passes_the_probes_without_a_future(bug):
    for probe in (ConstantProbe, ObservationProbe, ActionProbe):
        probe().assert_solved(**fit(experience(probe), 0.9, bug))


@pytest.mark.parametrize(
    ("values", "cause"),
    [([np.nan, 1], "diverged"), ([1.9, 1.5], "not converged"), ([3, 3], "after a TERMINAL")],
)
def test_other_wrong_values(values, cause):
    with pytest.raises(AssertionError, match=f"(?s)A, .* expected 1.900.*{cause}"):
        TimeoutProbe().assert_solved(discount=0.9, value=lambda rows: values)


def test_the_actor():
    ActionProbe().assert_solved(discount=0.9, policy=lambda rows: rows.argmax(1))
    ActionProbe(True).assert_solved(discount=0.9, policy=lambda rows: rows[:, 1:2] - 0.5)
    for policy, cause in (
        (lambda rows: 1 - rows.argmax(1), "0% .*a sign is flipped"),
        (lambda rows: np.zeros(len(rows), int), "50% .*paired with the wrong actions"),
        (lambda rows: rows.argmax(1) ^ (np.arange(len(rows)) < 3), "81% .*still learning"),
    ):
        with pytest.raises(AssertionError, match=f"(?s){cause}"):
            ActionProbe().assert_solved(discount=0.9, policy=policy)


class Remembers:
    """Sums its observations, and plays the cue that it has seen most."""

    def __init__(self, kept=1, resets=True):
        self.kept, self.resets, self.seen = kept, resets, np.zeros(4)

    def reset(self):
        self.seen = self.seen * (not self.resets)

    def get_action(self, observation):
        self.seen = self.kept * self.seen + observation
        return self.seen[:2].argmax(), {}


def test_memory():
    env = MemoryProbe()
    env.assert_solved(discount=0.9, policy=Remembers())
    with pytest.raises(AssertionError, match="the cue does not last"):
        env.assert_solved(discount=0.9, policy=Remembers(kept=0))
    with pytest.raises(AssertionError, match="leaves the last episode's state"):
        env.assert_solved(discount=0.9, policy=Remembers(resets=False))
    with make_sampler(Remembers(), env) as sampler:
        for episode in sampler.obtain_samples(0, 30, None):
            returns = [episode.rewards[t:] @ 0.9 ** np.arange(3 - t) for t in range(3)]
            assert np.allclose(returns, episode.observations @ env.true_values(0.9))


@pytest.mark.parametrize(
    ("probe", "options", "message"),
    [
        (ConstantProbe, {"policy": np.tanh}, "needs value= or q_value="),
        (MemoryProbe, {"value": np.tanh}, "needs policy="),
        (ConstantProbe, {"value": np.tanh}, r"one value for each .* shape \(1, 4\)"),
        (DiscountProbe, {"value": lambda rows: rows.sum(1), "discount": 0.99}, "cannot tell"),
        (ConstantProbe, {"discount": 1}, "discount must be"),
        (ActionProbe, {"accuracy": 0.5}, "accuracy must be"),
        (ActionProbe, {"policy": lambda rows: np.full(len(rows), 2)}, "action must be in"),
        (ActionProbe, {"policy": np.argmax}, "an action for each"),
    ],
)
def test_what_could_prove_nothing_is_refused(probe, options, message):
    with pytest.raises(ValueError, match=message):
        probe().assert_solved(**{"discount": 0.9, **options})
