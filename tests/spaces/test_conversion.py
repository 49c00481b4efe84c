import copy
import pickle
import subprocess
import sys
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given

from tests.data import naive
from trajkit.spaces import to_akro, to_gymnasium
from trajkit.testing import make_env_spec, make_trajectory_batch
from trajkit.testing.strategies import spaces

# A sample of a Box with shape () is a numpy scalar, which `contains` remarks on.
pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array")

AWKWARD = [
    Box(0, 255, (2, 2), np.uint8),
    Box(-np.inf, np.inf, (2,), np.float64),
    Box(np.array([0.1, -np.inf]), np.array([0.3, 2]), dtype=np.float64),
    Box(-(2**62) - 1, 2**62 + 1, (1,), np.int64),
    Box(0, 1, (2,), bool),
    Box(-1, 1, ()),
    Discrete(3, start=-1),
    MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 1], [-2, 0]]),
    MultiBinary([2, 3]),
    Dict(OrderedDict(z=Box(0, 255, (2,), np.uint8), a=Dict(pos=Box(-1, 1, (3,), np.float64)))),
    Tuple([Discrete(2, start=5), Tuple([Box(0, 9, (1,), np.int16), MultiBinary(2)])]),
]


def assert_faithful(space):
    converted = to_akro(space)
    assert to_gymnasium(converted) == space
    assert repr(to_gymnasium(converted)) == repr(space)  # which shows the order of keys
    for twin in (
        to_akro(converted),
        copy.deepcopy(converted),
        pickle.loads(pickle.dumps(converted)),
    ):
        assert twin == converted
        assert hash(twin) == hash(converted)
    converted.seed(0)
    space.seed(0)
    for _ in range(3):
        assert space.contains(converted.sample())
        assert converted.contains(space.sample())


def assert_flattens_as_gymnasium_does(space):
    spec = make_env_spec(space)
    converted = spec.observation_space
    observations = make_trajectory_batch([4], env_spec=spec).observations
    samples = [naive.row(observations, index) for index in range(4)]
    expected = [gymnasium.spaces.flatten(space, sample).tolist() for sample in samples]

    flat = converted.flatten_n(observations)
    assert flat.shape == (4, converted.flat_dim)
    assert flat.tolist() == converted.flatten_n(samples).tolist() == expected
    assert converted.flatten(samples[1]).tolist() == expected[1]

    restored = converted.unflatten_n(flat)
    assert naive.plain(restored) == naive.plain(observations)
    assert [a.dtype for a in naive.arrays(restored)] == [
        a.dtype for a in naive.arrays(observations)
    ]
    assert naive.plain(converted.unflatten(flat[1])) == naive.plain(samples[1])


@pytest.mark.parametrize("space", AWKWARD, ids=repr)
def test_awkward_spaces(space):
    assert_faithful(space)
    assert_flattens_as_gymnasium_does(space)


@given(spaces())
def test_any_space(space):
    assert_faithful(space)
    assert_flattens_as_gymnasium_does(space)


def test_the_results_are_akro_spaces():
    converted = [to_akro(space) for space in AWKWARD]
    import akro

    assert all(isinstance(space, akro.Space) for space in converted)
    assert list(map(isinstance, converted[-2:], [akro.Dict, akro.Tuple])) == [True, True]
    assert len(set(converted)) == len(AWKWARD)


def test_spaces_from_akro_and_gym():
    to_akro(Discrete(2))  # so that gym is imported quietly
    import akro
    import gym

    assert to_gymnasium(akro.Image((4, 4, 3))) == Box(0, 255, (4, 4, 3), np.uint8)
    old = gym.spaces.Dict(
        img=gym.spaces.Box(0, 255, (2,), np.uint8),
        keys=gym.spaces.MultiDiscrete([2, 3]),
        pick=gym.spaces.Discrete(3, start=1),
    )
    assert to_gymnasium(to_akro(old)) == Dict(
        img=Box(0, 255, (2,), np.uint8), keys=MultiDiscrete([2, 3]), pick=Discrete(3, start=1)
    )


def test_flattening_follows_the_spaces_key_order_and_not_the_columns():
    space = to_akro(Dict(OrderedDict(z=Box(0, 9, (1,)), a=Discrete(2, start=7))))
    columns = {"a": np.array([8, 7]), "z": np.array([[3.0], [4.0]])}
    assert space.flatten_n(columns).tolist() == [[3, 0, 1], [4, 1, 0]]


@pytest.mark.parametrize("values", [[0], [4], [[1, 2]], [1.5]])
def test_a_value_that_has_no_one_hot_is_refused(values):
    with pytest.raises(ValueError, match="Discrete"):
        to_akro(Discrete(3, start=1)).flatten_n(np.array(values))


def test_conversion_shares_no_bounds():
    space = Box(0, 1, (2,))
    converted = to_akro(space), to_gymnasium(space)
    space.high[:] = 5
    assert [twin.high.tolist() for twin in converted] == [[1, 1], [1, 1]]


def test_a_space_with_no_flat_form_is_kept_but_cannot_be_flattened():
    space = to_akro(Dict(say=Text(5), at=Discrete(2)))
    assert space["say"] == Text(5)
    with pytest.raises(TypeError, match="no flat form"):
        _ = space.flat_dim


@pytest.mark.parametrize("convert", [to_akro, to_gymnasium])
def test_what_is_not_a_space_is_refused(convert):
    with pytest.raises(TypeError, match="Expected a Gymnasium, gym or akro space"):
        convert((3,))


def test_gyms_notice_is_not_shown():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).flat_dim)"
    pickled = pickle.dumps(to_akro(Discrete(3)))
    result = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True)
    assert (result.stdout, result.stderr) == (b"3\n", b"")
