import copy
import itertools
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given

from trajkit import EnvSpec, TrajectoryBatch
from trajkit.spaces import to_akro
from trajkit.testing import make_trajectory_batch
from trajkit.testing.strategies import spaces


@given(spaces(), spaces())
def test_a_spec_equals_its_copies_and_its_akro_form(observations, actions):
    spec = EnvSpec(observations, actions, 5)
    converted = EnvSpec(to_akro(observations), to_akro(actions), 5)
    assert spec == converted == copy.deepcopy(spec) == pickle.loads(pickle.dumps(converted))


def test_structure_shapes_dtypes_and_bounds_tell_specs_apart():
    different = [
        Box(0, 1, (2,)),
        Box(0, 2, (2,)),
        Box(-1, 1, (2,)),
        Box(0, 1, (2, 1)),
        Box(0, 1, (2,), np.float64),
        Box(0, 1, (2,), np.int8),
        Discrete(2),
        Discrete(3),
        Discrete(2, start=1),
        MultiBinary(2),
        MultiDiscrete([2, 2]),
        MultiDiscrete([2, 2], start=[0, 1]),
        Dict(a=Discrete(2)),
        Dict(b=Discrete(2)),
        Dict(a=Discrete(3)),
        Tuple([Discrete(2)]),
        Tuple([Discrete(2), Discrete(2)]),
        Text(3),
        Text(4),
    ]
    for first, second in itertools.product(different, repeat=2):
        twin = copy.deepcopy(second)
        assert (EnvSpec(first, Discrete(2)) == EnvSpec(twin, Discrete(2))) == (first is second)
        assert (EnvSpec(Discrete(2), first) == EnvSpec(Discrete(2), twin)) == (first is second)


def test_the_limit_counts_and_can_be_assigned():
    spec = EnvSpec(Discrete(2), Discrete(2))
    assert spec != EnvSpec(Discrete(2), Discrete(2), 5)
    spec.max_episode_length = 5
    assert spec == EnvSpec(Discrete(2), Discrete(2), 5)


@pytest.mark.parametrize("limit", [0, -1, 2.5, "10", True, np.nan])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="max_episode_length must be an integer"):
        EnvSpec(Discrete(2), Discrete(2), limit)


@pytest.mark.parametrize("library", ["akro", "gym.spaces", "gymnasium.spaces"])
def test_batches_take_spaces_from_any_library(library):
    def spec(module):
        observations = module.Dict({"a": module.Box(0, 1, (2,)), "b": module.Discrete(3)})
        return EnvSpec(observations, module.Tuple([module.Discrete(2)]))

    theirs = make_trajectory_batch([2], env_spec=spec(pytest.importorskip(library)))
    ours = make_trajectory_batch([2], env_spec=spec(pytest.importorskip("gymnasium.spaces")))
    assert theirs == ours
    assert TrajectoryBatch.concatenate(theirs, ours).check() == []
