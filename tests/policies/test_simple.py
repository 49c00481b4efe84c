"""RandomPolicy, FixedPolicy and ScriptedPolicy."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from tests.sampler.parts import Counting, fragments
from trajkit import evaluate
from trajkit.data import _columns as columns
from trajkit.envs import GridWorldEnv, spec_of
from trajkit.policies import FixedPolicy, RandomPolicy, ScriptedPolicy
from trajkit.spaces import to_akro

LARGEST = np.finfo(np.float64).max
SPACES = [
    Discrete(3, start=-1),
    MultiDiscrete([2, 3], start=[5, -1]),
    MultiDiscrete([[2, 3], [4, 200]], np.uint8),
    MultiBinary([2, 2]),
    Box(-1, 1, ()),
    Box(0, 255, (2,), np.uint8),
    Box(0, 1, (2,), bool),
    Box(-np.inf, np.inf, (2,), np.int64),
    Box(0.1, 0.1, (20,), np.float64),
    Box(-LARGEST, LARGEST, (2,), np.float64),
    Box(np.float32([-np.inf, 5, -np.inf, 1]), np.float32([np.inf, np.inf, -5, 2])),
    Dict(move=Tuple([Discrete(2), Box(0, 1, (1,))]), say=Text(4)),
]


def draw(space, count=4000, seed=0):
    return RandomPolicy(space, seed).get_actions(np.zeros(count))[0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("space", SPACES, ids=lambda space: str(space)[:30])
@pytest.mark.parametrize("convert", [lambda space: space, to_akro], ids=["gymnasium", "akro"])
def test_random_actions_are_in_the_space(space, convert):
    actions = draw(convert(space), 50)
    rows = [columns.take(actions, row) for row in range(50)]
    for action in [*rows, RandomPolicy(convert(space), 0).get_action(None)[0]]:
        assert (np.asarray(action) if isinstance(space, Box) else action) in space


def test_random_actions_are_uniform():
    assert np.bincount(draw(Discrete(4))) == pytest.approx([1000] * 4, rel=0.1)
    assert np.bincount(draw(Box(0, 1, (), np.int8))) == pytest.approx([2000] * 2, rel=0.1)
    assert np.histogram(draw(Box(2, 6, ())), 4, (2, 6))[0] == pytest.approx([1000] * 4, rel=0.1)


def test_unbounded_actions_are_normal_or_exponential():
    actions = draw(SPACES[-2])
    assert actions.mean(0) == pytest.approx([0, 6, -6, 1.5], abs=0.1)
    assert actions.std(0) == pytest.approx([1, 1, 1, 12**-0.5], abs=0.1)


def test_the_seed_decides():
    policy = RandomPolicy(Discrete(1000))
    policy.seed(1)
    actions = policy.get_actions(np.zeros(9))[0].tolist()
    assert actions == draw(Discrete(1000), 9, 1).tolist() != draw(Discrete(1000), 9, 2).tolist()


def test_the_space_may_come_from_a_spec_an_env_or_a_vector_env():
    vector = gymnasium.vector.SyncVectorEnv([GridWorldEnv] * 2)
    for source in (spec_of(GridWorldEnv), GridWorldEnv(), vector):
        assert draw(source, 9).tolist() == draw(Discrete(4), 9).tolist()
    with pytest.raises(TypeError, match="Expected an EnvSpec"):
        RandomPolicy(None)


def test_each_lane_follows_the_script_even_across_new_policies(make_sampler):
    policy = FixedPolicy(None, np.array([[5.0], [6.0], [7.0]]))
    sampler = make_sampler(policy, [[Counting(2), Counting(3)]], n_workers=1, **fragments(2, 1))
    ticks = [sampler.obtain_samples(0, 1, policy).actions.ravel().tolist() for _ in range(4)]
    assert ticks == [[5, 5], [6, 6], [5, 7], [6, 5]]


def test_a_script_that_runs_out():
    with pytest.raises(IndexError, match="has 2 scripted actions, but the episode is longer"):
        evaluate(FixedPolicy(None, np.zeros((2, 1))), Counting(3), 1, seed=0)


def test_a_scripted_policy_crosses_the_lake():
    policy = ScriptedPolicy({0: 2, 1: 2, 2: 1, 6: 1, 10: 1, 14: 2})
    batch = evaluate(policy, GridWorldEnv(), 1, seed=0)
    assert batch.observations.tolist() == [0, 1, 2, 6, 10, 14]
    assert batch.rewards.sum() == 1


def test_how_observations_are_looked_up():
    assert ScriptedPolicy([7, 8]).get_action(np.float32([1])) == (8, {})
    assert ScriptedPolicy({(14, 3): 1}).get_action((np.int64(14), 3)) == (1, {})
    for script, observation in [([7], 1), ([7], 0.5), ({}, (1, 2))]:
        with pytest.raises(KeyError, match="no action for the observation"):
            ScriptedPolicy(script).get_action(observation)


@pytest.mark.parametrize(
    "policy", [RandomPolicy(Discrete(2)), FixedPolicy(None, [0]), ScriptedPolicy([0])]
)
def test_they_take_their_own_parameters_only(policy):
    policy.set_param_values(policy.get_param_values())
    with pytest.raises(ValueError, match="has no parameters, but got 1"):
        policy.set_param_values({"weight": 1})
