"""JaxPolicy by itself, and in envs that are not JAX's."""
# ruff: noqa: E402

import copy
import itertools
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

jax = pytest.importorskip("jax")

import jax.numpy as jnp

import trajkit
from tests.outside import jax_parts as parts
from trajkit import Collector
from trajkit.jax import JaxPolicy
from trajkit.sampler import CentralSampler, LocalSampler
from trajkit.testing import check_policy

pytestmark = pytest.mark.outside

ENV = "Acrobot-v1"


def constant(params, seen):
    return jax.tree.map(lambda row: jnp.broadcast_to(row, (len(seen), *row.shape)), params)


def softmax(*logits):
    return np.exp(logits) / np.exp(logits).sum()


@pytest.mark.parametrize(
    ("space", "logits", "chances"),
    [
        (Discrete(3, start=-1), [0, -np.inf, 1], [softmax(0, -np.inf, 1)]),
        (MultiDiscrete([2, 3], start=[5, 0]), [0, 1, 2, 0, 1], [softmax(0, 1), softmax(2, 0, 1)]),
        (MultiBinary(2), [-1, 2], [softmax(0, -1), softmax(0, 2)]),
    ],
)
def test_categorical_draws_have_their_log_probs(space, logits, chances):
    policy = JaxPolicy(constant, np.array(logits, np.float32), space, seed=0)
    actions, infos = policy.get_actions(np.zeros((20_000, 1)))
    assert actions.dtype == space.dtype and actions[0] in space
    indices, entropy = (actions - getattr(space, "start", 0)).reshape(20_000, -1), 0
    for choice in itertools.product(*[range(len(own)) for own in chances]):
        chance = np.prod([own[index] for own, index in zip(chances, choice)])
        drawn = (indices == choice).all(1)
        assert drawn.mean() == pytest.approx(chance, abs=0.015 if chance else 0)
        np.testing.assert_allclose(np.exp(infos["log_prob"][drawn]), chance, 1e-5)
        entropy -= chance * np.log(chance or 1)

    def figures(logits):
        own, other = policy.distribution(logits), policy.distribution(2 * logits)
        return own.entropy().sum() + own.kl(other).sum(), (own.entropy(), own.log_prob(actions[:2]))

    gradient, (entropies, log_probs) = jax.jit(jax.grad(figures, has_aux=True))(infos["logits"][:2])
    assert np.isfinite(gradient).all()
    np.testing.assert_allclose([entropies, log_probs], [[entropy] * 2, infos["log_prob"][:2]], 1e-5)
    policy.deterministic = True
    best = policy.get_action(np.zeros(1))[0] - getattr(space, "start", 0)
    assert np.ravel(best).tolist() == [own.argmax() for own in chances]


def test_gaussian_draws_and_figures_in_bfloat16():
    outputs = {
        "mean": jnp.array([1, -2], jnp.bfloat16),
        "log_std": jnp.array([-4, 1], jnp.bfloat16),
    }
    policy = JaxPolicy(constant, outputs, Box(-9, 9, (2,)), seed=0)
    actions, infos = policy.get_actions(np.zeros((20_000, 1)))
    noise = (actions - [1, -2]) / np.exp([-4, 1])
    np.testing.assert_allclose([noise.mean(0), noise.std(0) - 1], 0, atol=0.03)
    densities = -0.5 * (noise**2).sum(1) + 3 - np.log(2 * np.pi)
    np.testing.assert_allclose(infos["log_prob"], densities, atol=1e-3)
    own = policy.distribution(infos)
    unit = policy.distribution({"mean": 0 * actions, "log_std": np.zeros(2)})
    assert own.entropy()[0] == pytest.approx(-densities.mean(), abs=0.03)
    assert own.kl(unit)[0] == pytest.approx(
        np.mean(densities - np.array(unit.log_prob(actions))), rel=0.03
    )
    assert pickle.loads(pickle.dumps(own)).entropy()[0] == own.entropy()[0]


class Carry(NamedTuple):
    count: object


def remembering(params, seen, state):
    logits = seen @ params["w"]
    return {"logits": logits, "value": seen[:, 0], "state": Carry(state.count + 1)}


def acrobot_policy(**options):
    params = {"w": jnp.asarray(np.random.default_rng(0).normal(size=(6, 3)), "float32")}
    return JaxPolicy(remembering, params, ENV, initial_state=Carry(0), **options)


def test_a_state_is_never_rounded_to_the_integers_that_it_started_as():
    def apply(params, seen, state):
        return {"logits": seen, "state": state + 0.5}

    with pytest.raises(ValueError, match="initial_state of float32"):
        JaxPolicy(apply, None, Discrete(2), initial_state=0).get_action(np.ones(2))


def test_copies_have_params_of_their_own():
    policy = acrobot_policy()
    for twin in copy.copy(policy), copy.deepcopy(policy), pickle.loads(pickle.dumps(policy)):
        twin.params = {"w": 0 * twin.params["w"]}
        assert not twin.get_action(np.ones(6))[1]["logits"].any()
        assert policy.get_action(np.ones(6))[1]["logits"].all()


def test_it_conforms_to_the_protocol():
    check_policy(acrobot_policy(), trajkit.envs.spec_of(ENV))


def test_it_acts_alike_in_every_sampler_and_workers_get_its_changes():
    def batches(sampler_class):
        policy = acrobot_policy()
        options = {"n_envs": 4, "n_workers": 2, "max_episode_length": 7, "seed": 0}
        with Collector(ENV, policy, steps=20, sampler_class=sampler_class, **options) as collector:
            first = collector.collect()
            policy.params, policy.deterministic = {"w": -policy.params["w"]}, True
            second = collector.collect()
            policy.apply = lambda params, seen, state: {"action": state.count % 3, "state": state}
            third = collector.collect()
        logits = second.observations @ policy.params["w"]
        np.testing.assert_array_equal(second.actions, logits.argmax(1))
        assert second.agent_infos["state"][0].tolist() == [5, 6, 0, 1, 2] * 4
        np.testing.assert_allclose(second.last_agent_infos["value"], second.last_observations[:, 0])
        assert third.actions.tolist() == [0] * 20 and "logits" not in third.agent_infos
        return first, second

    assert batches(None) == batches(LocalSampler)
    batches(CentralSampler)


def test_evaluate_takes_the_mode_and_compiles_once():
    policy = acrobot_policy()
    trajkit.evaluate(policy, ENV, 2, seed=0, max_episode_length=5)
    policy.params = {"w": -policy.params["w"]}
    with parts.compilations() as later:
        batch = trajkit.evaluate(policy, ENV, 2, seed=0, max_episode_length=5)
    assert not later
    np.testing.assert_array_equal(
        batch.actions, (batch.observations @ policy.params["w"]).argmax(1)
    )


def test_evaluate_refuses_a_squashed_policy_without_a_mode():
    def apply(params, seen):
        return {"mean": seen[:, :1], "action": jnp.tanh(seen[:, :1])}

    policy = JaxPolicy(apply, {}, "Pendulum-v1")
    assert policy.get_action(np.ones(3))[0] == pytest.approx(np.tanh(1))
    with pytest.raises(ValueError, match="no 'mode'"):
        trajkit.evaluate(policy, "Pendulum-v1", 1, seed=0)


@pytest.mark.parametrize(
    ("apply", "space", "message"),
    [
        (lambda p, seen: (seen, seen), Discrete(3), "an array or a dict"),
        (lambda p, seen: seen, Discrete(4), r"logits must have shape \[\.\.\., 4\]"),
        (lambda p, seen: seen[0], Discrete(3), "a row of 'logits' for each of 2 lanes"),
        (lambda p, seen: {"logits": seen}, Box(0, 1, (3,)), "logits need a Discrete"),
        (lambda p, seen: {"mean": seen}, Box(0, 1, (3,)), "'mean' and 'log_std'"),
        (lambda p, seen: {"mean": seen, "log_std": seen[:, 0]}, Box(0, 1, (3,)), "log_std must"),
        (lambda p, seen: {"logits": seen, "state": seen}, Discrete(3), "initial_state="),
        (lambda p, seen: seen if seen.sum() else -seen, Discrete(3), "cannot be traced"),
        (lambda p, seen: jnp.log(seen), Discrete(3), "not all -inf.* in lane 1"),
        (lambda p, seen: 1 / seen, Box(0, 1, (3,)), "must be finite.* in lane 1"),
    ],
)
def test_bad_outputs_are_named(apply, space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        JaxPolicy(apply, None, space).get_actions(np.array([[1.0, 1, 1], [0, 0, 0]]))
