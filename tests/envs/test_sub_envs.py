"""SyncVectorEnv and AsyncVectorEnv give the data that their envs give when stepped singly."""

import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector as vector_wrappers

from tests.envs.batched import MODES, WalkerVectorEnv, drift
from tests.envs.everywhere import open_sampler, sample
from trajkit import evaluate
from trajkit.envs import spec_of

COUNT = Box(0, 99, (1,), np.float64)


class Telling(gymnasium.Env):
    """Counts its steps, and gives `value` as an info."""

    observation_space, action_space = COUNT, Discrete(2)

    def __init__(self, value=0, length=3):
        self.value, self.length = value, length

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1), {"first": self.value}

    def step(self, action):
        self.time += 1
        info = {"value": self.value, "inner": {"value": self.value}}
        return np.full(1, float(self.time)), 1.0, self.time == self.length, False, info


class Thrifty(gymnasium.Env):
    """Returns one array again and again, as `reuses` says: in the observation or in the info."""

    observation_space, action_space = Dict(new=COUNT, old=COUNT), Discrete(2)

    def __init__(self, reuses):
        self.reuses, self.count = reuses, np.zeros(1)

    def results(self):
        old, told = (self.count if self.reuses == own else self.count.copy() for own in "oi")
        return {"new": self.count.copy(), "old": old}, {"count": told, "task": 7}

    def reset(self, *, seed=None, options=None):
        self.count[:] = 0
        return self.results()

    def step(self, action):
        self.count += 1
        observation, info = self.results()
        return observation, 1.0, False, self.count[0] == 3, info


def whole_episodes(env, **options):
    return evaluate(lambda seen: np.zeros(2, int), env, 4, seed=0, **options)


def plain(column):
    return [np.asarray(cell).tolist() for cell in column]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "values",
    [
        (0, 0.7),
        (False, 3),
        (np.float32(0.5), 0.1),
        (np.int8(1), 1000),
        (0, "text"),
        (1, None),
        (np.zeros(2, int), np.full(2, 0.7)),
        (np.zeros(2), np.ones(1)),
        (np.zeros(2), 5),
    ],
    ids=str,
)
def test_an_info_is_not_cast_to_the_first_lanes_type(values, mode):
    env = SyncVectorEnv([functools.partial(Telling, each) for each in values], autoreset_mode=mode)
    batch = whole_episodes(env)
    assert plain(batch.episode_infos["first"]) == plain(values) * 2
    for infos in (batch.env_infos, batch.env_infos["inner"]):
        assert plain(infos["value"]) == [each for each in plain(values) * 2 for _ in range(3)]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_nor_in_processes_or_under_wrappers(mode):
    def make():
        lanes = [functools.partial(Telling, each) for each in (0, 0.7)]
        return vector_wrappers.RecordEpisodeStatistics(AsyncVectorEnv(lanes, autoreset_mode=mode))

    assert sample(make, 3).env_infos["value"].tolist() == [0] * 3 + [0.7] * 3


def test_an_info_that_is_a_dict_in_only_some_lanes_is_refused():
    with pytest.raises(ValueError, match="'first' is a dict in only some lanes"):
        sample(SyncVectorEnv([Telling, lambda: Telling({"a": 1})]), 3)


def test_the_env_is_left_as_it_was():
    env = SyncVectorEnv([Telling] * 2)
    names = set(vars(env))
    with open_sampler(env, 4) as sampler:
        sampler.obtain_samples(0, 1, None)
        assert set(vars(env)) == names


def assert_true_endings(batch):
    assert batch.last_observations["old"].tolist() == [[3]] * 4
    assert batch.env_infos["count"].tolist() == [[1], [2], [3]] * 4


@pytest.mark.parametrize("reuses", "oi")
def test_a_reset_in_the_same_step_does_not_overwrite_the_last_results(reuses):
    lanes = [functools.partial(Thrifty, reuses)] * 2
    assert_true_endings(whole_episodes(SyncVectorEnv(lanes, autoreset_mode="SameStep")))
    for mode in "SameStep", "Disabled":
        make = functools.partial(AsyncVectorEnv, lanes, autoreset_mode=mode)
        assert_true_endings(whole_episodes(make))


@pytest.mark.parametrize("mode", MODES)
def test_lanes_that_return_one_array_each_keep_their_own_observation(mode):
    screen = np.zeros(1)

    class Drawing(Telling):
        def step(self, action):
            screen[:] = self.value
            return screen, *super().step(action)[1:]

    env = SyncVectorEnv([functools.partial(Drawing, each) for each in (5, 6)], autoreset_mode=mode)
    assert sample(env, 3).observations[:, 0].tolist() == [0, 5, 5, 0, 6, 6]


def test_an_observation_of_another_shape_is_not_scrambled_on_its_way_from_a_process():
    class Transposed(Telling):
        observation_space = Dict(image=Box(0, 9, (2, 3), np.float64))

        def reset(self, *, seed=None, options=None):
            return {"image": np.zeros((3, 2))}, {}

    with pytest.raises(ValueError, match=r"expected shape \(2, 3\), but got \(3, 2\)"):
        sample(lambda: AsyncVectorEnv([Transposed]), 1)


def test_without_shared_memory_a_wave_does_not_begin_with_a_false_step():
    env = AsyncVectorEnv([Telling, lambda: Telling(length=4)], shared_memory=False)
    for _ in range(2):
        with open_sampler(env) as sampler:
            for _ in range(2):
                batch = sampler.obtain_exact_trajectories(2, None)
                assert batch.observations[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 3]
    env.close()


def test_a_reset_of_some_lanes_keeps_the_records_of_the_others():
    env = SyncVectorEnv([Telling, lambda: Telling(length=7)], autoreset_mode="Disabled")
    batch = sample(vector_wrappers.RecordEpisodeStatistics(env), 7)
    assert batch.env_infos["episode"]["r"][batch.terminals].tolist() == [3, 3, 7]


@pytest.mark.parametrize("mode", MODES)
def test_a_list_of_only_some_lanes_infos_is_refused(mode):
    class Sparing(WalkerVectorEnv):
        def step(self, actions):
            return *super().step(actions)[:4], [{"score": 1}]

    with pytest.raises(ValueError, match="must be a dict of arrays with a row for each lane"):
        sample(Sparing(3, mode), 9, policy=drift)


@pytest.mark.parametrize("limit", [2**31 - 1, sys.maxsize])
def test_the_largest_integer_is_no_limit(limit):
    def make():
        return gymnasium.wrappers.TimeLimit(Telling(), limit)

    assert spec_of(make).max_episode_length is None
    assert spec_of(SyncVectorEnv([make])).max_episode_length is None


class Limited(Telling):
    """Leaves its limit to the caller."""

    max_episode_length = 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_the_limit_that_an_env_states_applies_under_wrappers_and_in_processes(kind, mode):
    def make():
        return vector_wrappers.RecordEpisodeStatistics(kind([Limited], autoreset_mode=mode))

    batch = sample(make, 6)
    assert batch.env_spec.max_episode_length == 2
    assert batch.last_observations.tolist() == [[2]] * batch.timeouts.sum() == [[2]] * 3
