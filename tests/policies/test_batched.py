"""Every kind of policy behind the one protocol."""

import threading

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from tests.sampler.parts import Constant, Remembering, value
from trajkit.policies import FixedPolicy, RandomPolicy
from trajkit.policies._shared import PolicyGroup, batched, child_seeds, copy_policy, is_policy

ROWS = np.array([[1.0], [2.0], [3.0]])


class Single:
    """Has only get_action, for which it calls `act`."""

    def __init__(self, act):
        self.act = act

    def get_action(self, observation):
        return self.act(observation)


class Several:
    def __init__(self, act):
        self.get_actions = act


def mask(*values):
    return np.array(values, bool)


@pytest.mark.parametrize("policy", [None, 3, "name", {"weight": 1}, Constant, [Constant()]])
def test_what_is_not_a_policy(policy):
    assert not is_policy(policy)
    with pytest.raises(TypeError, match="A policy must be an instance"):
        batched(policy)


@pytest.mark.parametrize(
    "policy",
    [
        lambda rows: 2 * rows,
        lambda rows: (2 * rows).tolist(),
        Several(lambda rows: (2 * rows, None)),
        Single(lambda row: [2 * row, {}]),
    ],
)
def test_all_kinds_act_alike_and_lack_hooks_harmlessly(policy):
    policy = batched(policy)
    policy.seed(0)
    policy.set_total_steps(5)
    policy.reset(mask(1, 1, 1))
    actions, infos = policy.get_actions(ROWS)
    policy.observe(actions, np.ones(3))
    assert (actions.tolist(), infos) == ([[2], [4], [6]], {})
    assert policy.final_info(ROWS, mask(1, 0, 0)) == {}
    assert policy.get_state() is policy.get_param_values() is None
    with pytest.raises(TypeError, match="has no set_param_values"):
        policy.set_param_values(value(1))


@pytest.mark.parametrize(("kind", "expected"), [(Several, [1, 1, 1]), (Single, [1, 2, 3])])
def test_a_policy_may_reuse_its_buffers(kind, expected):
    buffer = np.zeros((3, 1) if kind is Several else 1)

    def act(_):
        buffer[:] += 1
        return buffer, {"nested": {"value": buffer}}

    policy = batched(kind(act))
    actions, infos = policy.get_actions(ROWS)
    policy.get_actions(ROWS)
    assert actions.ravel().tolist() == infos["nested"]["value"].ravel().tolist() == expected


@pytest.mark.parametrize(
    "policy",
    [
        lambda rows: [{"move": (row, 1)} for row in rows["x"]],
        Single(lambda row: ({"move": (row["x"], 1)}, {})),
    ],
)
def test_structured_actions_become_columns(policy):
    moves, ones = batched(policy).get_actions({"x": ROWS})[0]["move"]
    assert (moves.tolist(), ones.tolist()) == (ROWS.tolist(), [1, 1, 1])


def test_an_info_of_some_lanes_gets_a_mask():
    policy = batched(Single(lambda row: (0, {"big": 0.5} if row > 2 else {})))
    infos = policy.get_actions(ROWS)[1]
    assert (infos["big"].tolist(), infos["_big"].tolist()) == ([0, 0, 0.5], [False, False, True])


@pytest.mark.parametrize("kind", [Single, Several])
@pytest.mark.parametrize(
    ("result", "phrase"), [(np.zeros(2), "must return a pair"), ((0, 1), "a dict as its info")]
)
def test_a_result_of_the_wrong_form(kind, result, phrase):
    with pytest.raises(TypeError, match=phrase):
        batched(kind(lambda _: result)).get_actions(ROWS)


def test_reset_is_called_bare_for_one_lane():
    calls, policy = [], Constant()
    policy.reset = lambda *arguments: calls.append([each.tolist() for each in arguments])
    for do_resets in (None, mask(1), mask(0), mask(0, 1)):
        batched(policy).reset(do_resets)
    assert calls == [[], [], [[False, True]]]


def test_lanes_have_their_own_copies_and_idle_ones_do_not_advance():
    policy = batched(FixedPolicy(None, range(9)))
    policy.get_actions(ROWS)
    policy.get_actions(ROWS, mask(0, 1, 1))
    assert len(policy.get_actions(ROWS, mask(0, 0, 0))[0]) == 3
    policy.reset(mask(0, 0, 1))
    assert policy.get_state().tolist() == [1, 2, 0]

    successor = batched(FixedPolicy(None, range(10, 19)))
    successor.set_state(policy.get_state())
    assert successor.get_actions(ROWS)[0].tolist() == [11, 12, 10]


def test_a_lane_s_stream_is_its_own_whenever_its_copy_was_made():
    class Dice:
        def seed(self, seed):
            self.policy = RandomPolicy(Discrete(10**9), seed)

        def get_action(self, observation):
            return self.policy.get_action(observation)

    early, late = batched(Dice()), batched(Dice())
    early.reset(mask(1, 1, 1))
    early.seed(4)
    late.seed(4)
    actions = early.get_actions(ROWS)[0].tolist()
    assert len(set(actions)) == 3
    assert late.get_actions(ROWS)[0].tolist() == actions


def test_a_number_named_seed_is_not_called():
    policy = Constant()
    policy.seed = 7
    batched(policy).seed(1)
    assert policy.seed == 7


def test_a_policy_that_cannot_be_copied_works_in_one_lane_only():
    policy = Single(lambda row: (row, {}))
    policy.lock = threading.Lock()
    assert batched(policy).get_actions(ROWS[:1])[0].tolist() == [[1]]
    with pytest.raises(TypeError, match=r"Cannot copy the policy \(Single\)"):
        batched(policy).get_actions(ROWS)


def test_a_group_acts_as_one_policy_over_all_its_lanes():
    group = PolicyGroup([batched(Remembering()), batched(Remembering())], 2)
    whole, rng = batched(Remembering()), np.random.default_rng(0)
    for do_resets in (mask(1, 1, 1, 1), mask(0, 1, 0, 0), mask(0, 0, 1, 1), mask(0, 0, 0, 0)):
        rows, rewards, found = rng.random((4, 1)), rng.random(4), []
        for policy in (group, whole):
            policy.reset(do_resets)
            actions, _ = policy.get_actions(rows)
            policy.observe(actions, rewards)
            last = policy.final_info(rows, mask(0, 0, 1, 0))["next"][2]
            found.append((actions.tolist(), policy.get_state().tolist(), last))
        assert found[0] == found[1]


def test_a_group_passes_parameters_and_steps_to_all():
    group = PolicyGroup([batched(Constant(1)), batched(Constant(2)), batched(Constant(3))], 1)
    group.set_param_values(value(5))
    group.set_total_steps(40)
    actions, infos = group.get_actions(ROWS)
    assert (actions.ravel().tolist(), infos["total"].tolist()) == ([5] * 3, [40] * 3)


def test_more_child_seeds_extend_fewer():
    assert child_seeds(1, 5)[:2] == child_seeds(1, 2)
    assert len({*child_seeds(1, 5), *child_seeds(2, 5)}) == 10


def test_parameters_in_the_wrong_form_are_explained():
    with pytest.raises(TypeError, match="with the parentheses"):
        batched(RandomPolicy(Discrete(2)).get_param_values)
    with pytest.raises(TypeError, match=r"Cannot copy the parameters \(generator\)"):
        copy_policy(row for row in ROWS)
