"""call, get_attr and set_attr: what they give, and what they refuse."""

import os
import signal
import threading

import gymnasium
import numpy as np
import pytest

from tests.sampler.parts import Constant, Counting, Drawing, fragments
from tests.sampler.steering.parts import (
    Steered,
    but_ray,
    every_sampler,
    four_lanes,
    rewards_of,
    wrapped,
)
from trajkit import Collector
from trajkit.sampler import CentralSampler, LocalSampler, WorkerError
from trajkit.testing import assert_batches_equal


@every_sampler
def test_they_reach_each_lane_through_wrappers_and_keep_its_episode(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind)
    sampler.set_attr("level", [4, 5, 6, 7])  # before any reset
    first = sampler.obtain_samples(0, 1, None)
    assert first.episode_infos["level"].tolist() == [4, 5, 6, 7]
    assert sampler.get_attr("count") == sampler.call("count") == [3] * 4

    sampler.set_attr("reward", [0.0, 1.0, 2.0, 3.0])
    assert sampler.call("note", "a", name="b") == [None] * 4
    assert [own[-1] for own in sampler.get_attr("events")] == [("a", "b", n, 3) for n in range(4)]
    second = sampler.obtain_samples(0, 1, None)
    assert (second.rewards == second.provenance["lane"].repeat(3)).all()
    assert second.provenance["start_step"].tolist() == [3] * 4
    assert (second.provenance["episode_id"] == first.provenance["episode_id"]).all()

    sampler.set_attr("reward", 8.0)
    assert rewards_of(sampler) == [8] * 4
    ended = sampler.obtain_samples(0, 1, None)
    assert ended.terminals.sum() == 4


@every_sampler
def test_bad_input_changes_no_lane_and_sampling_goes_on(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind, [[Steered, Steered], [Steered, Counting(10)]], 1)
    rewards_of(sampler)
    missing = r"1 of 4 lanes. The env in lane 3 has no attribute '(level|harder)', in any of Count"
    with pytest.raises(AttributeError, match=missing):
        sampler.set_attr("level", 5)
    with pytest.raises(AttributeError, match=missing):
        sampler.call("harder")
    with pytest.raises(AttributeError, match=missing):
        sampler.get_attr("level")
    for count in 0, 1, 2, 5:
        with pytest.raises(
            ValueError, match=rf"list of {count} values for 4 lanes.*\[values\] \* 4"
        ):
            sampler.set_attr("reward", [2.0] * count)
    with pytest.raises(TypeError, match="pickle"):
        sampler.set_attr("reward", [2.0, 2.0, 2.0, threading.Lock()])
    batch = sampler.obtain_samples(0, 1, None)
    assert batch.rewards.tolist() == batch.provenance["start_step"].tolist() == [1] * 4

    sampler.obtain_samples(0, 1, None, [None, [None, Steered]])
    assert sampler.get_attr("level") == [0] * 4
    sampler.set_attr("odds", [0.1, 0.2, 0.3, 0.4])
    with pytest.raises(WorkerError, match="lane 2 raised ArithmeticError: odds are at most 1"):
        sampler.set_attr("odds", [1.0, 1.0, 2.0, 1.0])
    assert sampler.get_attr("odds") == [0.1, 0.2, 0.3, 0.4]


@every_sampler
def test_a_method_that_raises_reports_its_lane_and_traceback(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind)
    rewards_of(sampler)
    sampler.set_attr("level", [2, 4, 0, 8])
    with pytest.raises(WorkerError, match="lane 2 raised ZeroDivisionError") as caught:
        sampler.call("invert")
    assert "in invert\n    self.reward = 1 / self.level" in str(caught.value)
    batch = sampler.obtain_samples(0, 1, None)
    assert batch.provenance["start_step"].tolist() == [3] * 4
    assert batch.rewards[::3].tolist() == [0.5, 0.25, 1, 0.125]

    with pytest.raises(TypeError, match=r"lane 0, call\('lock'\) gave what cannot be copied"):
        sampler.call("lock")
    assert sampler.get_attr("level") == [99] * 4
    with pytest.raises(TypeError, match=r"is a method\. Use call"):
        sampler.get_attr("harder")


@but_ray
def test_lanes_share_no_value_with_each_other_or_the_caller(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind)
    rewards_of(sampler)
    mine = ["mine"]
    sampler.set_attr("events", [mine] * 4)
    mine.append("changed")
    sampler.call("note")
    sampler.get_attr("events")[0].clear()
    assert sampler.get_attr("events") == [["mine", (1.0, 3)]] * 4

    bag = {"items": []}
    kept = sampler.call("keep", bag)
    for each in bag, kept[0]:
        each["items"].append(1)
    assert kept[1] == {"items": []} and sampler.get_attr("bag") == [{"items": []}] * 4

    for value in (1, 2, 3, 4), np.arange(4), "abcd":
        sampler.set_attr("bag", value)
        assert all(np.array_equal(own, value) for own in sampler.get_attr("bag"))
    sampler.set_attr("bag", lambda: 5)
    assert [own() for own in sampler.get_attr("bag")] == sampler.call("bag") == [5] * 4


@every_sampler
def test_a_pending_request_is_waited_for_and_kept(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind)
    future = sampler.request(1, None)
    sampler.set_attr("reward", 2.0)
    assert sampler.pending is future and (future.result().rewards == 1).all()
    assert rewards_of(sampler) == [2] * 4


@but_ray
def test_ctrl_c_waits_for_all_lanes_and_costs_no_episode(kind, make_sampler, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    sampler = four_lanes(make_sampler, kind)
    rewards_of(sampler)
    sampler.set_attr("level", [1, 0, 0, 0])
    with pytest.raises(KeyboardInterrupt):
        sampler.call("press_ctrl_c", os.getpid())
    batch = sampler.obtain_samples(0, 1, None)
    assert (batch.rewards == 7).all() and (batch.provenance["start_step"] == 3).all()


@pytest.mark.parametrize(
    ("kind", "worker"),
    [
        (LocalSampler, fragments(2, 4)),
        (LocalSampler, {}),
        pytest.param(CentralSampler, fragments(2, 4), marks=pytest.mark.slow),
    ],
)
def test_reading_changes_no_batch(kind, worker, make_sampler):
    watched, alone = (make_sampler(Constant(), Drawing, kind, n_workers=2, **worker) for _ in "ab")
    for _ in range(3):
        watched.set_attr("reward", watched.get_attr("reward"))
        watched.call("set_task", 1.0)
        assert_batches_equal(watched.obtain_samples(0, 9, None), alone.obtain_samples(0, 9, None))


def test_a_setter_that_writes_in_place_is_undone_too(make_sampler):
    class Windy(Steered):
        def __init__(self):
            super().__init__()
            self._wind = np.zeros(2)

        @property
        def wind(self):
            return self._wind

        @wind.setter
        def wind(self, value):
            self._wind[:] = value

    sampler = four_lanes(make_sampler, env=Windy)
    with pytest.raises(WorkerError, match="lane 3 raised ValueError"):
        sampler.set_attr("wind", [1, 1, 1, (1, 2, 3)])
    assert not np.any(sampler.get_attr("wind"))


@pytest.mark.parametrize("name", ["reset", "step", "close"])
def test_the_samplers_own_methods_are_refused(name, make_sampler):
    sampler = four_lanes(make_sampler)
    for attempt in sampler.call, lambda name: sampler.set_attr(name, print):
        with pytest.raises(ValueError, match=f"Only the sampler may use an env's {name}"):
            attempt(name)
    assert sampler.get_attr("events") == [[]] * 4


def test_what_would_not_fit_the_spec_is_refused(make_sampler):
    sampler = four_lanes(make_sampler)
    space = gymnasium.spaces.Discrete(2)
    for name, value in ("action_space", space), ("_max_episode_steps", 21):
        with pytest.raises(ValueError, match=r"would not fit the env_spec.*env_update"):
            sampler.set_attr(name, value)
    sampler.set_attr("_max_episode_steps", 2)
    assert sampler.obtain_samples(0, 1, None).lengths.tolist() == [2, 1] * 4


def test_a_declared_limit_cannot_rise_by_other_means(make_sampler):
    class Levelled(Counting):
        max_episode_length = 2

        def set_level(self, level):
            self.max_episode_length = level

    sampler = make_sampler(Constant(), lambda: Levelled(50), LocalSampler)
    sampler.obtain_samples(0, 1, None)
    sampler.call("set_level", 6)
    with pytest.raises(ValueError, match=r"Levelled.max_episode_length has risen from 2 to 6"):
        sampler.obtain_samples(0, 20, None)


class Levels(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    max_episode_length = 2

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}

    def set_level(self, level):
        self.max_episode_length = level


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
@pytest.mark.parametrize("kind", [gymnasium.vector.SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_nor_can_it_rise_inside_a_vector_env(kind, mode):
    def make():
        return kind([Levels] * 2, autoreset_mode=mode)

    with Collector(make, lambda seen: seen, steps=12) as collector:
        assert set(collector.collect().lengths.tolist()) == {2}
        collector.call("set_level", 6)
        with pytest.raises(ValueError, match=r"max_episode_length has risen from 2 to 6"):
            collector.collect()


def test_what_a_reset_makes_is_missing_until_the_first_batch(make_sampler):
    sampler = four_lanes(make_sampler)
    with pytest.raises(AttributeError, match="not reset until the first batch"):
        sampler.get_attr("count")


def test_a_closed_sampler_refuses(make_sampler):
    sampler = four_lanes(make_sampler)
    sampler.close()
    with pytest.raises(RuntimeError, match="LocalSampler is closed"):
        sampler.get_attr("level")


def test_an_env_cannot_steer_in_the_middle_of_a_batch(make_sampler):
    class Meddling(Counting):
        def step(self, action):
            sampler.set_attr("reward", 2.0)

    sampler = make_sampler(Constant(), Meddling, LocalSampler)
    with pytest.raises(RuntimeError, match="middle of a batch"):
        sampler.obtain_samples(0, 1, None)


def test_a_collector_has_them_and_its_returns_stay_whole():
    with Collector(wrapped, Constant(), steps=8, n_envs=2, seed=0) as collector:
        batches = []
        for itr in range(3):
            collector.set_attr("reward", [itr, 10 * itr])
            collector.call("harder")
            batches.append(collector.collect())
        assert collector.get_attr("level") == [3, 3]
    joined = type(batches[0]).concatenate(*batches).join_fragments()
    assert joined[joined.is_whole].returns.tolist() == [4 + 2 * 2, 40 + 2 * 20]


def test_levels_that_all_lanes_play_are_not_taken_for_twins(make_sampler):
    class Seeded(Steered):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=self.level)
            return self.np_random.random(1, np.float32), {}

    sampler = make_sampler(Constant(), Seeded(2), n_workers=2, **fragments(2, 2))
    for level in range(12):
        sampler.set_attr("level", level)
        starts = sampler.obtain_samples(0, 1, None).observations[::2]
        assert (starts == np.random.default_rng(level).random(1, np.float32)).all()
