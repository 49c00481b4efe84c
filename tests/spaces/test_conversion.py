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


@pytest.mark.parametrize("part", [Text(5), gymnasium.spaces.Sequence(Discrete(9))], ids=repr)
def test_a_space_with_such_a_part_seeds(part):
    for space, seeds in [
        (Tuple([part, Discrete(99)]), [4, 5]),
        (Dict(a=Tuple([part]), b=Discrete(99)), {"b": 4, "a": 5}),
    ]:
        space, draws = to_akro(space), []
        for seed in (1, 1, 2, seeds, seeds, None):
            space.seed(seed)
            draws.append(repr([space.sample() for _ in range(5)]))
        assert draws[0] == draws[1] and draws[3] == draws[4] and len(set(draws)) == 4


def test_seeding_draws_what_gyms_does():
    space = to_akro(Tuple([Discrete(99), Dict(a=Box(0, 1, (2,)))]))
    import gym.spaces as old

    twin = old.Tuple([old.Discrete(99), old.Dict(a=old.Box(0, 1, (2,)))])
    assert space.seed(1) == twin.seed(1)
    np.testing.assert_equal(space.sample(), twin.sample())


def test_parts_of_a_multi_discrete_keep_their_start_and_dtype():
    space = to_akro(MultiDiscrete([2, 3], start=[5, 5]))
    assert list(space) == [to_akro(Discrete(n, start=5)) for n in (2, 3)]
    assert space[0].flatten(6).tolist() == [0, 1]
    assert repr(space) == "MultiDiscrete([2 3], start=[5 5])"
    grid = to_akro(MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 1], [-2, 0]]))
    assert to_gymnasium(grid[:, 0]) == MultiDiscrete([2, 4], np.int32, start=[1, -2])
    assert grid[1, 0].dtype == np.int32


def test_concatenated_spaces_keep_their_starts_and_dtypes():
    pick, pixels = Discrete(2, start=5), Box(0, 255, (2,), np.uint8)
    joined = to_akro(Tuple([pick])).concat(to_akro(Tuple([pixels])))
    assert to_gymnasium(joined) == Tuple([pick, pixels])
    joined = to_akro(Dict(b=pixels, c=pick)).concat(to_akro(Dict(a=pick, b=pixels)))
    assert repr(to_gymnasium(joined)) == repr(Dict(a=pick, b=Box(0, 255, (4,), np.uint8), c=pick))


def test_some_keys_flatten_and_come_back():
    space = to_akro(Dict(a=Box(0, 9, (1,)), b=Box(0, 9, (1,)), c=Discrete(2, start=7)))
    flat = space.flatten_with_keys({"a": [1], "b": [2], "c": 8}, ["b", "c"])
    np.testing.assert_equal(space.unflatten_with_keys(flat, ["b", "c"]), {"b": [2], "c": 8})


@pytest.mark.parametrize("convert", [to_akro, to_gymnasium])
def test_what_is_not_a_space_is_refused(convert):
    with pytest.raises(TypeError, match="Expected a Gymnasium, gym or akro space"):
        convert((3,))


def test_gyms_notice_is_not_shown():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).flat_dim)"
    pickled = pickle.dumps(to_akro(Discrete(3)))
    result = subprocess.run([sys.executable, "-c", code], input=pickled, capture_output=True)
    assert (result.stdout, result.stderr) == (b"3\n", b"")
