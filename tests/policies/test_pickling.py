"""Policies are pickled and copied through one state, which names nothing private."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box

from trajkit import policies
from trajkit.policies._shared import batched, copy_policy, restore_policy

SPACE = Box(-9, 9, (1,))
ROWS = np.ones((3, 1), np.float32)


def scripted():
    return policies.FixedPolicy(None, np.arange(9, dtype=np.float32)[:, None])


def random():
    return policies.RandomPolicy(SPACE, seed=0)


WRAPPERS = {
    "epsilon": lambda inner: policies.EpsilonGreedy(inner, SPACE, policies.LinearSchedule(1, 0, 9)),
    "gaussian": lambda inner: policies.GaussianNoise(inner, SPACE),
    "correlated": lambda inner: policies.OrnsteinUhlenbeckNoise(inner, SPACE),
    "frames": lambda inner: policies.FrameStack(inner, 2),
    "normalized": lambda inner: policies.NormalizeObservations(inner, SPACE),
    "custom": policies.PolicyWrapper,
}


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("trajkit") and (module, name) != ("trajkit._state", "restore"):
            assert "._" not in f"{module}.{name}"
        return super().find_class(module, name)


def repickled(value, path):
    path.write_bytes(pickle.dumps(value))
    with path.open("rb") as file:
        return PublicOnly(file).load()


@pytest.mark.parametrize("inner", [scripted, random])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_goes_on_from_mid_episode(name, inner, tmp_path):
    policy = WRAPPERS[name](inner())
    policy.get_actions(ROWS)
    policy.reset(np.array([False, True, False]))
    copies = [repickled(policy, tmp_path / "policy"), copy_policy(policy)]
    expected = policy.get_actions(ROWS)[0]
    for each in copies:
        np.testing.assert_array_equal(each.get_actions(ROWS)[0], expected)


@pytest.mark.parametrize("name", WRAPPERS)
def test_copying_leaves_the_pickle_as_it_was(name):
    policy = WRAPPERS[name](random())
    before = pickle.dumps(policy)
    assert copy.copy(policy).policy is policy.policy
    assert copy_policy(policy).policy is not policy.policy
    assert batched(policy).abilities.takes_live
    assert pickle.dumps(policy) == before


def test_names_of_one_policy_go_on_sharing_its_lanes(tmp_path):
    policy = policies.PerAgentPolicy(dict.fromkeys("ab", scripted()))
    policy.get_actions({"a": ROWS})
    for each in repickled(policy, tmp_path / "policy"), copy_policy(policy):
        actions, _ = each.get_actions({"a": ROWS, "b": ROWS})
        assert (actions["a"].tolist(), actions["b"].tolist()) == ([[1]] * 3, [[2]] * 3)


def test_a_wrapped_function_closes_over_the_copy():
    gain = np.ones(1)
    policy = policies.PolicyWrapper(lambda rows: gain * rows)
    policy.gain = gain
    twin = copy_policy(policy)
    twin.gain += 1
    assert (policy.get_actions(ROWS)[0][0], twin.get_actions(ROWS)[0][0]) == (1, 2)


class Owner:
    """Holds its own wrapper, and has its way to act only as an attribute."""

    def __init__(self):
        self.explorer = None
        self.get_actions = random().get_actions
        self.explorer = policies.GaussianNoise(self, SPACE, seed=0)


def test_a_policy_may_hold_its_wrapper():
    owner = Owner()
    twin = pickle.loads(pickle.dumps(owner))
    assert twin.explorer.policy is twin
    np.testing.assert_array_equal(*(each.explorer.get_actions(ROWS)[0] for each in (owner, twin)))


def test_an_adapter_is_restored_with_each_lanes_copy():
    policy = random()
    assert batched(policy).stored() == {"policy": policy}
    adapted = batched(scripted())
    spare, _ = adapted.get_actions(ROWS, np.array([False, True, True]))
    restored = restore_policy(copy.deepcopy(adapted.stored()))
    np.testing.assert_array_equal(restored.get_actions(ROWS, np.zeros(3, bool))[0], spare)
    assert restored.get_actions(ROWS)[0].tolist() == [[0], [1], [1]]
