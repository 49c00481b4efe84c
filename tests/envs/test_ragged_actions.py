"""Actions whose size varies are recorded as the policy gave them, and so reach the env."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete, Graph, GraphInstance, Sequence
from gymnasium.vector import SyncVectorEnv

import trajkit
from tests.envs.everywhere import sample
from trajkit.policies import PolicyWrapper

NUMBERS = Sequence(Discrete(9))
# A space, its sample of n items, and the size of a sample.
FORMS = {
    "tuples": (NUMBERS, lambda n: tuple(range(n)), len),
    "lists": (NUMBERS, lambda n: list(range(n)), len),
    "arrays": (Sequence(Discrete(9), stack=True), np.arange, len),
    "nested": (
        Dict(items=NUMBERS, n=Discrete(9)),
        lambda n: {"items": tuple(range(n)), "n": n},
        lambda action: len(action["items"]),
    ),
    "graphs": (
        Graph(Discrete(9), None),
        lambda n: GraphInstance(np.arange(n), None, None),
        lambda action: len(action.nodes),
    ),
}


class Weighing(gymnasium.Env):
    """Shows the size that it wants, and pays the size of the action. It empties a list."""

    observation_space = Discrete(4)

    def __init__(self, form, sizes):
        self.action_space, self.form, self.sizes = FORMS[form][0], form, sizes

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.sizes[0], {}

    def step(self, action):
        self.time += 1
        size = FORMS[self.form][2](action)
        if isinstance(action, list):
            action.clear()
        return self.sizes[self.time], float(size), self.time == 4, False, {}


def lanes_of(form):
    """In some ticks both lanes want one size."""
    return [Weighing(form, sizes) for sizes in ([2, 1, 0, 3, 0], [2, 3, 0, 1, 0])]


class Listing:
    def __init__(self, form):
        self.form = form

    def get_actions(self, sizes):
        return [FORMS[self.form][1](size) for size in sizes], {}


class OneByOne:
    def __init__(self, form):
        self.form = form

    def get_action(self, size):
        return FORMS[self.form][1](size), {}


def assert_recorded(batch, form):
    assert batch.rewards.tolist() == batch.observations.tolist() == [2, 1, 0, 3, 2, 3, 0, 1]
    actions = batch.actions
    if form == "nested":
        actions = [{"items": items} for items in actions["items"]]
    assert list(map(FORMS[form][2], actions)) == batch.rewards.tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("policy", [Listing, OneByOne, lambda form: PolicyWrapper(Listing(form))])
def test_ragged_actions_are_recorded(policy, form, tmp_path):
    batch = sample([lanes_of(form)], 4, policy=policy(form), n_envs=2)
    assert_recorded(batch, form)
    trajkit.save(batch, tmp_path / "batch.traj")
    assert_recorded(trajkit.load(tmp_path / "batch.traj"), form)


@pytest.mark.parametrize("form", FORMS)
def test_ragged_actions_reach_a_vector_env(form):
    env = SyncVectorEnv([lambda own=own: own for own in lanes_of(form)])
    assert_recorded(sample(env, 4, policy=Listing(form)), form)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tuples", "nested"])
def test_ragged_actions_reach_other_processes(form):
    options = {"policy": Listing(form), "n_envs": 2, "kind": "CentralSampler"}
    assert_recorded(sample([lanes_of(form)], 4, **options), form)


def test_ragged_actions_in_a_game():
    class Bidding(pytest.importorskip("pettingzoo").ParallelEnv):
        possible_agents = ("ann", "bob")

        def observation_space(self, agent):
            return Discrete(4)

        def action_space(self, agent):
            return NUMBERS

        def reset(self, seed=None, options=None):
            self.agents, self.time = list(self.possible_agents), 0
            return {"ann": 1, "bob": 3}, {"ann": {}, "bob": {}}

        def step(self, actions):
            self.time += 1
            self.agents = self.agents if self.time < 2 else []
            seen, *others = (
                dict.fromkeys(actions, each) for each in (2, self.time == 2, False, {})
            )
            return seen, {name: len(bid) for name, bid in actions.items()}, *others

    batch = trajkit.evaluate(Listing("tuples"), Bidding, 2, seed=0)["bob"]
    assert batch.actions.tolist() == [(0, 1, 2), (0, 1)] * 2
    assert batch.rewards.tolist() == [3, 2] * 2
