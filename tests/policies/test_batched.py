"""Every kind of policy behind the one protocol, which a bare PolicyWrapper shows."""

import threading

import numpy as np
import pytest
from gymnasium.spaces import Discrete

from tests.sampler.parts import Constant, Counting, Remembering, fragments, value
from trajkit.policies import FixedPolicy, PolicyWrapper, RandomPolicy
from trajkit.sampler import VecSampler
from trajkit.testing import assert_batches_equal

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
    with pytest.raises(TypeError, match="A policy must be an instance"):
        PolicyWrapper(policy)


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
    policy = PolicyWrapper(policy)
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

    policy = PolicyWrapper(kind(act))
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
    moves, ones = PolicyWrapper(policy).get_actions({"x": ROWS})[0]["move"]
    assert (moves.tolist(), ones.tolist()) == (ROWS.tolist(), [1, 1, 1])


def test_an_info_of_some_lanes_gets_a_mask():
    policy = PolicyWrapper(Single(lambda row: (0, {"big": 0.5} if row > 2 else {})))
    infos = policy.get_actions(ROWS)[1]
    assert (infos["big"].tolist(), infos["_big"].tolist()) == ([0, 0, 0.5], [False, False, True])


@pytest.mark.parametrize("kind", [Single, Several])
@pytest.mark.parametrize(
    ("result", "phrase"), [(np.zeros(2), "must return a pair"), ((0, 1), "a dict as its info")]
)
def test_a_result_of_the_wrong_form(kind, result, phrase):
    with pytest.raises(TypeError, match=phrase):
        PolicyWrapper(kind(lambda _: result)).get_actions(ROWS)


def test_reset_is_called_bare_for_one_lane():
    calls, policy = [], Constant()
    policy.reset = lambda *arguments: calls.append([each.tolist() for each in arguments])
    for do_resets in (None, mask(1), mask(0), mask(0, 1)):
        PolicyWrapper(policy).reset(do_resets)
    assert calls == [[], [], [[False, True]]]


def test_lanes_have_their_own_copies_and_idle_ones_do_not_advance():
    policy = PolicyWrapper(FixedPolicy(None, range(9)))
    policy.get_actions(ROWS)
    policy.get_actions(ROWS, mask(0, 1, 1))
    assert len(policy.get_actions(ROWS, mask(0, 0, 0))[0]) == 3
    policy.reset(mask(0, 0, 1))
    assert policy.get_state().tolist() == [1, 2, 0]

    successor = PolicyWrapper(FixedPolicy(None, range(10, 19)))
    successor.set_state(policy.get_state())
    assert successor.get_actions(ROWS)[0].tolist() == [11, 12, 10]


def test_a_lane_s_stream_is_its_own_whenever_its_copy_was_made():
    class Dice:
        def seed(self, seed):
            self.policy = RandomPolicy(Discrete(10**9), seed)

        def get_action(self, observation):
            return self.policy.get_action(observation)

    early, late = PolicyWrapper(Dice()), PolicyWrapper(Dice())
    early.reset(mask(1, 1, 1))
    early.seed(4)
    late.seed(4)
    actions = early.get_actions(ROWS)[0].tolist()
    assert len(set(actions)) == 3
    assert late.get_actions(ROWS)[0].tolist() == actions


def test_a_number_named_seed_is_not_called():
    policy = Constant()
    policy.seed = 7
    PolicyWrapper(policy).seed(1)
    assert policy.seed == 7


def test_a_policy_that_cannot_be_copied_works_in_one_lane_only():
    policy = Single(lambda row: (row, {}))
    policy.lock = threading.Lock()
    assert PolicyWrapper(policy).get_actions(ROWS[:1])[0].tolist() == [[1]]
    with pytest.raises(TypeError, match=r"Cannot copy the policy \(Single\)"):
        PolicyWrapper(policy).get_actions(ROWS)


def test_a_policy_for_each_worker_acts_as_one_policy_over_all_lanes(make_sampler):
    def batches(make_policy):
        envs = [[Counting(2, 0.5), Counting(7, 1.5)], [Counting(3, 2.5), Counting(3, 3.5)]]
        sampler = make_sampler(make_policy(), envs, VecSampler, n_workers=2, **fragments(2, 5))
        # The new policies take over the state of the open episodes.
        return [sampler.obtain_samples(0, 1, update) for update in (None, None, make_policy())]

    pairs = zip(batches(lambda: [Remembering(), Remembering()]), batches(Remembering))
    for found, expected in pairs:
        assert len(expected.last_agent_infos["next"]) > 4
        assert_batches_equal(found, expected, provenance=True)


def test_the_policies_of_all_workers_get_parameters_and_steps(make_sampler):
    policies = [Constant(1), Constant(2), Constant(3)]
    sampler = make_sampler(policies, Counting, VecSampler, n_workers=3, **fragments())
    assert sampler.obtain_samples(0, 1, None).actions.ravel().tolist() == [1, 2, 3]
    batch = sampler.obtain_samples(1, 1, value(5))
    assert batch.actions.ravel().tolist() == [5] * 3
    assert batch.agent_infos["total"].tolist() == [3] * 3


def test_more_lanes_extend_the_seeds_of_fewer():
    class ShowsSeed:
        def seed(self, seed):
            self.own = seed

        def get_action(self, observation):
            return str(self.own), {}

    def seeds(seed, n_lanes):
        policy = PolicyWrapper(ShowsSeed())
        policy.seed(seed)
        return policy.get_actions(np.zeros(n_lanes))[0].tolist()

    assert seeds(1, 5)[:2] == seeds(1, 2)
    assert len({*seeds(1, 5), *seeds(2, 5)}) == 10


def test_parameters_in_the_wrong_form_are_explained(make_sampler):
    sampler = make_sampler(Constant(), Counting)
    with pytest.raises(TypeError, match="with the parentheses"):
        sampler.obtain_samples(0, 1, RandomPolicy(Discrete(2)).get_param_values)
    with pytest.raises(TypeError, match=r"Cannot copy the parameters \(generator\)"):
        sampler.obtain_samples(0, 1, (row for row in ROWS))
