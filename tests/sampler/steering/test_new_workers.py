"""What call and set_attr leave for a worker that replaces another, a pickle and a checkpoint."""

import os
import pickle
import signal
import threading

import numpy as np
import pytest
from gymnasium.utils import EzPickle

from tests.sampler.faults import assert_all_end
from tests.sampler.parts import Constant, fragments
from tests.sampler.steering.parts import (
    Native,
    Steered,
    but_ray,
    every_sampler,
    four_lanes,
    in_processes,
    rewards_of,
)
from tests.stored.names import private_names
from trajkit import load_checkpoint, save_checkpoint
from trajkit.sampler import SetTaskUpdate, VecSampler, WorkerError
from trajkit.sampler._base import supervisor_of
from trajkit.testing import assert_batches_equal


def kill_worker_of(sampler, lane):
    pid = sampler.call("pid")[lane]
    os.kill(pid, signal.SIGKILL)
    assert_all_end([pid])


def unpickled(sampler):
    return pickle.loads(pickle.dumps(sampler))


@in_processes
def test_a_killed_worker_comes_back_with_the_latest_values_and_calls(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind)
    rewards_of(sampler)
    sampler.set_attr("level", 9)
    sampler.call("note", "old")
    sampler.set_attr("reward", 5.0)
    sampler.call("note", "new")
    sampler.set_attr("level", [4, 5, 6, 7])
    sampler.call("harder")
    kill_worker_of(sampler, 2)
    with pytest.warns(RuntimeWarning, match="Worker 1"):
        batch = sampler.obtain_samples(0, 1, None)
    assert (batch.rewards == 5).all() and batch.n_steps == 12
    assert batch.provenance["start_step"].tolist() == [3, 3, 0, 0]
    assert batch.episode_infos["level"][2:].tolist() == [7, 8]
    assert sampler.get_attr("events")[2:] == [["reset", ("new", 5.0, 0), "reset"]] * 2

    kill_worker_of(sampler, 0)
    with pytest.warns(RuntimeWarning, match="Worker 0"):
        sampler.set_attr("reward", [0.0, 1.0, 2.0, 3.0])
    assert sampler.get_attr("level") == [5, 6, 7, 8]
    assert rewards_of(sampler) == [0, 1, 2, 3]


@in_processes
def test_a_worker_that_dies_in_a_call_is_replaced_and_answers(kind, make_sampler, tmp_path):
    sampler = four_lanes(make_sampler, kind)
    sampler.set_attr("level", [0, 0, 0, 7])
    with pytest.warns(RuntimeWarning, match="Worker 1"):
        assert sampler.call("die_once", tmp_path / "struck") == [0, 0, 0, 7]
    assert sampler.obtain_samples(0, 1, None).episode_infos["level"].tolist() == [0, 0, 0, 7]


@every_sampler
def test_a_pickle_has_them_and_none_that_failed(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind)
    sampler.set_attr("level", [2, 4, 0, 8])
    sampler.set_attr("odds", 0.25)
    for failing in lambda: sampler.call("invert"), lambda: sampler.set_attr("odds", 2):
        with pytest.raises(WorkerError):
            failing()
    assert not private_names(pickle.dumps(sampler))
    with unpickled(sampler) as copy:
        assert copy.get_attr("odds") == [0.25] * 4
        batch = copy.obtain_samples(0, 1, None)
    assert batch.episode_infos["level"].tolist() == [2, 4, 0, 8] and (batch.rewards == 1).all()


@every_sampler
def test_a_checkpoint_holds_all_their_effects(kind, make_sampler, tmp_path):
    sampler = four_lanes(make_sampler, kind, n_ticks=7)
    rewards_of(sampler)
    sampler.set_attr("reward", [0.0, 1.0, 2.0, 3.0])
    for _ in range(3):
        sampler.call("harder")
    save_checkpoint(tmp_path / "run", sampler=sampler)
    with load_checkpoint(tmp_path / "run")["sampler"] as resumed:
        assert resumed.get_attr("level") == [3] * 4
        assert_batches_equal(resumed.obtain_samples(0, 1, None), sampler.obtain_samples(0, 1, None))
        with unpickled(resumed) as copy:
            assert rewards_of(copy) == [0, 1, 2, 3]


class Uncapturable(Steered, EzPickle):
    def __init__(self):
        Steered.__init__(self)
        EzPickle.__init__(self)
        self.simulator = threading.Lock()


@but_ray
@pytest.mark.filterwarnings("ignore:.*Uncapturable")
def test_envs_that_a_checkpoint_makes_anew_get_them(kind, make_sampler, tmp_path):
    sampler = four_lanes(make_sampler, kind, Uncapturable)
    rewards_of(sampler)
    sampler.set_attr("reward", [0.0, 1.0, 2.0, 3.0])
    sampler.call("harder")
    save_checkpoint(tmp_path / "run", sampler=sampler, exact=False)
    with load_checkpoint(tmp_path / "run")["sampler"] as resumed:
        assert rewards_of(resumed) == [0, 1, 2, 3]
        assert resumed.get_attr("level") == [1] * 4


@but_ray
def test_they_stay_with_the_envs_that_an_update_keeps(kind, make_sampler):
    sampler = four_lanes(make_sampler, kind, Steered)
    sampler.set_attr("level", [4, 5, 6, 7])
    sampler.set_attr("reward", 2.0)
    update = [[None, SetTaskUpdate(Steered, 3.0)], [Steered, None]]
    assert rewards_of(sampler, update) == [2, 3, 1, 2]
    with unpickled(sampler) as copy:
        assert rewards_of(copy) == [2, 3, 1, 2]
        assert copy.get_attr("level") == sampler.get_attr("level") == [4, 5, 0, 7]
    assert rewards_of(sampler, Steered) == [1] * 4
    with unpickled(sampler) as copy:
        assert copy.get_attr("level") == [0] * 4


class Other(Steered):
    pass


def test_a_new_worker_is_as_the_old_one_and_the_journal_stays_short(make_sampler):
    rng = np.random.default_rng(0)
    sampler = make_sampler(Constant(), Steered, VecSampler, **fragments(2, 1))
    moves = [
        lambda n: sampler.set_attr("level", [n, n + 1]),
        lambda n: sampler.set_attr("reward", float(n)),
        lambda n: sampler.call("set_task", n + 0.5),
        lambda n: rewards_of(sampler, SetTaskUpdate(Other, -float(n))),
        lambda n: rewards_of(sampler, [[None, Steered]]),
    ]
    for n in range(120):
        moves[rng.integers(len(moves))](n)
        assert len(supervisor_of(sampler).slots[0].envs) <= 12
        if n % 4 == 0:
            with unpickled(sampler) as copy:
                for name in "level", "reward":
                    assert copy.get_attr(name) == sampler.get_attr(name)


def test_a_change_that_a_new_env_cannot_repeat_is_an_error_until_an_env_update(make_sampler):
    sampler = four_lanes(make_sampler)
    sampler.set_attr("level", 2)
    sampler.call("invert")
    sampler.set_attr("level", 3)  # so the first is not repeated
    with unpickled(sampler) as copy:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"(?s)call\('invert'\).*env_update.*ZeroDiv"):
                rewards_of(copy)
        assert rewards_of(copy, Steered) == [1] * 4


def test_a_getter_that_a_new_env_cannot_repeat_does_not_stop_the_run(make_sampler):
    sampler = four_lanes(make_sampler)
    sampler.set_attr("level", 2)
    assert sampler.call("inverse") == [0.5] * 4
    sampler.set_attr("level", 3)
    with unpickled(sampler) as copy:
        assert copy.get_attr("level") == [3] * 4


class Promoting(Steered):
    def promote(self):
        self.reward = 1 / self.level
        return self.reward

    def promote_by_helper(self):
        return self.promote()

    def promote_by_name(self):
        setattr(self, "REWARD".lower(), 1 / self.level)
        return True


@pytest.mark.parametrize("name", ["promote", "promote_by_helper", "promote_by_name"])
def test_a_change_that_gave_results_is_not_lost_in_silence(make_sampler, name):
    sampler = four_lanes(make_sampler, env=Promoting)
    sampler.set_attr("level", 2)
    assert all(sampler.call(name))
    sampler.set_attr("level", 3)
    with unpickled(sampler) as copy:
        with pytest.raises(RuntimeError, match=rf"(?s)call\('{name}'\).*env_update.*get_attr"):
            rewards_of(copy)
        assert rewards_of(copy, Steered) == [1] * 4


def test_an_env_whose_reset_needs_a_value_gets_it(make_sampler):
    class Needy(Steered):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"size": len(self.bag)}

    sampler = four_lanes(make_sampler, env=Needy)
    sampler.call("keep", "abc")
    with unpickled(sampler) as copy:
        assert copy.obtain_samples(0, 1, None).episode_infos["size"].tolist() == [3] * 4


def test_an_env_that_is_used_as_given_is_not_called_twice(make_sampler):
    sampler = make_sampler(Constant(), Native(), **fragments(2, 2))
    sampler.call("double")
    with pytest.raises(KeyError):
        sampler.obtain_samples(0, 1, {"refused": 1})  # which makes a new worker
    assert rewards_of(sampler) == [2, 2]
