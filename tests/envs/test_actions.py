import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from numpy.testing import assert_array_equal

from trajkit.envs import bound_actions

UNEVEN = Box(np.float32([0.1, -4]), np.float32([0.7, 0]))


class OldMirror:
    """Observes the action that it was given."""

    def __init__(self, space=UNEVEN):
        self.observation_space = self.action_space = space

    def step(self, action):
        return action, 0.0, False, {}


class Mirror(OldMirror, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return action, 0.0, False, False, {}


@pytest.mark.parametrize("kind", [Mirror, OldMirror])
@pytest.mark.parametrize(
    ("rescale", "action", "expected"),
    [
        (False, [0.5, -9], [0.5, -4]),
        (False, [np.inf, 1], [0.7, 0]),
        (True, [-1, 1], [0.1, 0]),
        (True, [np.inf, 0.5], [0.7, -1]),
    ],
)
def test_the_env_gets_a_bounded_copy(kind, rescale, action, expected):
    wrapped = bound_actions(kind(), rescale=rescale)
    for env in (wrapped, copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        given = np.array(action)
        assert_array_equal(env.step(given)[0], np.float32(expected), strict=True)
        assert given.tolist() == action
        assert env.action_space == (Box(-1, 1, (2,)) if rescale else UNEVEN)
        assert env.observation_space == UNEVEN


def test_only_boxes_of_floats_are_touched():
    env = bound_actions(Mirror(Dict(a=Tuple([Box(0, 10, ())]), b=Discrete(9))), rescale=True)
    assert env.action_space == Dict(a=Tuple([Box(-1, 1, ())]), b=Discrete(9))
    assert env.step({"a": (0.0,), "b": 7})[0] == {"a": (5,), "b": 7}


def test_a_vector_env_stays_one():
    envs = bound_actions(gymnasium.vector.SyncVectorEnv([Mirror] * 2), rescale=True)
    envs.reset()
    assert (envs.single_action_space, envs.action_space) == (Box(-1, 1, (2,)), Box(-1, 1, (2, 2)))
    assert_array_equal(envs.step(np.array([[-1, -1], [5, 5]]))[0], [UNEVEN.low, UNEVEN.high])


def test_an_id_is_made_and_its_spec_makes_the_wrapper_again():
    env = gymnasium.make(bound_actions("Pendulum-v1", rescale=True).spec)
    env.reset(seed=0)
    env.step(np.array([0.5]))
    assert env.unwrapped.last_u == 1


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="finite bounds"):
        bound_actions(Mirror(Box(0, np.inf, (1,))), rescale=True)
    with pytest.raises(ValueError, match="a Box of floats"):
        bound_actions(Mirror(Discrete(2)))
    with pytest.raises(ValueError, match=r"must have shape \(2,\)"):
        bound_actions(Mirror()).step(np.zeros(1))
    with pytest.raises(TypeError, match="For a constructor"):
        bound_actions(Mirror)
