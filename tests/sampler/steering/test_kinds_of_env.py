"""call, get_attr and set_attr on vector envs, games and the envs of custom workers."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tests.sampler.parts import Constant, fragments, zeros
from tests.sampler.steering.parts import Native, Steered, every_sampler, rewards_of, wrapped
from trajkit import Collector, TrajectoryBatch
from trajkit.envs import bound_actions, spec_of
from trajkit.sampler import VecSampler, VecWorker, Worker, WorkerError


@pytest.mark.parametrize(
    "vector", [SyncVectorEnv, pytest.param(AsyncVectorEnv, marks=pytest.mark.slow)]
)
def test_gymnasiums_vector_envs_survive_bad_input(vector, make_sampler):
    def make():
        return gymnasium.wrappers.vector.NormalizeObservation(vector([wrapped] * 3))

    sampler = make_sampler(Constant(), make, **fragments(3, 2))
    sampler.set_attr("level", [1, 0, 2])
    rewards_of(sampler)
    with pytest.raises(AttributeError, match="lane 0 has no attribute 'levle'"):
        sampler.set_attr("levle", 1)
    with pytest.raises(WorkerError, match=r"(?s)lane 1 raised ZeroDivisionError.*in invert"):
        sampler.call("invert")
    with pytest.raises(WorkerError, match="lane 2 raised ArithmeticError"):
        sampler.set_attr("odds", [0, 0, 2])
    assert sampler.get_attr("odds") == [0.5] * 3
    sampler.set_attr("events", [[]] * 3)
    sampler.call("note")
    assert sampler.get_attr("events") == [[(1, 2)], [(1, 2)], [(0.5, 2)]]
    assert rewards_of(sampler) == [1, 1, 0.5] and sampler.get_attr("count") == [4] * 3

    statistics = sampler.get_attr("obs_rms")  # the vector wrapper's, for all lanes
    assert [round(each.count) for each in statistics] == [3 * 5] * 3
    sampler.set_attr("update_running_mean", False)
    sampler.set_attr("obs_rms", statistics)
    rewards_of(sampler)
    assert sampler.get_attr("obs_rms")[0].count == statistics[0].count
    assert sampler.get_attr("num_envs") == [3] * 3
    with pickle.loads(pickle.dumps(sampler)) as copy:
        assert copy.obtain_samples(0, 1, None).episode_infos["level"].tolist() == [1, 0, 2]
        assert copy.get_attr("obs_rms")[0].count == statistics[0].count


def test_render_gives_each_lanes_own_as_in_gymnasium(make_sampler):
    def make():
        env = gymnasium.make_vec("FrozenLake-v1", 2, vectorization_mode="sync", render_mode="ansi")
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(env)

    env = make()
    sampler = make_sampler(zeros, env, **fragments(2, 2))
    sampler.obtain_samples(0, 1, None)
    assert sampler.call("render") == list(env.unwrapped.call("render"))


class WithMethods(Native):
    def call(self, name, *args, **kwargs):
        return [(name, args, kwargs, lane) for lane in range(self.num_envs)]

    def get_attr(self, name):
        return tuple(getattr(self, f"{name}s"))

    def set_attr(self, name, values):
        setattr(self, f"{name}s", np.array(values))


def test_a_vector_envs_own_methods_are_used(make_sampler):
    sampler = make_sampler(Constant(), WithMethods, n_workers=2, **fragments(2, 2))
    sampler.set_attr("level", [5, 6, 7, 8])
    assert sampler.get_attr("level") == rewards_of(sampler) == [5, 6, 7, 8]
    assert sampler.call("f", 1, b=2) == [("f", (1,), {"b": 2}, lane) for lane in (0, 1, 0, 1)]
    with pytest.raises(AttributeError, match="no attribute 'levles'"):
        sampler.set_attr("levle", 1)


@every_sampler
def test_a_vector_env_with_no_methods_has_a_row_for_each_lane(kind, make_sampler):
    n_workers = 1 if kind is VecSampler else 2
    make = functools.partial(Native, 4 // n_workers)
    sampler = make_sampler(Constant(), make, kind, n_workers=n_workers, **fragments(1, 2))
    sampler.set_attr("levels", [5, 6, 7, 8])
    assert rewards_of(sampler) == sampler.get_attr("levels") == [5, 6, 7, 8]
    assert sampler.call("double") == [10, 12, 14, 16]
    sampler.set_attr("scale", 0.5)
    with pytest.raises(ValueError, match=r"lane 0 .* one for all its lanes"):
        sampler.set_attr("scale", [1.0, 2.0, 3.0, 3.0])
    with pytest.raises(ValueError, match="cannot take these values"):
        sampler.set_attr("goals", [1, 1, 1, np.ones(2)])
    with pytest.raises(WorkerError, match="raised LookupError: no such terrain"):
        sampler.call("fail")
    assert sampler.get_attr("scale") == [0.5] * 4 and not np.any(sampler.get_attr("goals"))
    sampler.set_attr("names", list("wxyz"))
    assert sampler.get_attr("names") == list("wxyz") and sampler.get_attr("count") == [2] * 4
    with pickle.loads(pickle.dumps(sampler)) as copy:
        assert rewards_of(sampler) == rewards_of(copy) == [5, 6, 7, 8]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_an_array_of_a_vector_env_keeps_its_type(library):
    env = Native(2, pytest.importorskip(library).asarray)
    levels, goals = env.levels, env.goals
    with Collector(env, Constant(), steps=4) as collector:
        collector.collect()
        for given, wanted in (3, [3, 3]), ([4, 5], [4, 5]), (levels * 6, [6, 6]):
            collector.set_attr("levels", given)
            assert (type(env.levels), env.levels.dtype) == (type(levels), levels.dtype)
            assert collector.collect().rewards[::2].tolist() == wanted
        collector.set_attr("levels", [0.5, 1.5])
        collector.set_attr("levels", collector.get_attr("levels")[::-1])
        assert env.levels.tolist() == [1.5, 0.5]
        collector.set_attr("goals", (1, 2, 3))
        assert env.goals.tolist() == [[1, 2, 3]] * 2 and env.goals.dtype == goals.dtype


def test_each_lane_gets_only_its_own_row_of_a_tensor(make_sampler):
    rows = pytest.importorskip("torch").arange(6.0).reshape(2, 3)
    sampler = make_sampler(Constant(), Steered, **fragments(2, 2))
    sampler.set_attr("bag", list(rows))
    assert [each.untyped_storage().nbytes() for each in sampler.get_attr("bag")] == [12, 12]


def test_a_wrapper_that_passes_lookups_on_does_not_hide_the_value(make_sampler):
    class Duck:
        def __init__(self):
            self.env = Steered()

        def __getattr__(self, name):
            return getattr(vars(self).get("env"), name)

    sampler = make_sampler(Constant(), lambda: bound_actions(Duck()), **fragments(2, 2))
    sampler.set_attr("reward", [2.0, 3.0])
    assert rewards_of(sampler) == [2, 3]


@pytest.mark.parametrize("form", ["env", "parallel_env"])
def test_games_through_pettingzoos_wrappers(form):
    make = getattr(pytest.importorskip("pettingzoo.classic.rps.rps"), form)
    with Collector(make, zeros, steps=8, n_envs=2, seed=0) as collector:
        collector.collect()
        n_moves = collector.get_attr("num_moves")
        collector.set_attr("max_cycles", [n_moves[0] + 1, 15])
        with pytest.raises(AttributeError, match="no attribute 'max_cylces'"):
            collector.set_attr("max_cylces", 3)
        batch = collector.collect()["player_0"]
        assert batch.timeouts.sum() == 1 and batch.provenance["start_step"][0] > 0
        assert collector.call("observe", "player_0") == [0, 0]
        with pickle.loads(pickle.dumps(collector)) as copy:
            assert copy.get_attr("max_cycles") == [n_moves[0] + 1, 15]
            copy.collect()


class OwnLoop(Worker):
    """One step in each of its two envs, which it keeps under a name of its own."""

    def update_agent(self, agent_update):
        pass

    def update_env(self, env_update):
        self._pair = [env_update(), env_update()]

    def rollout(self):
        paths = []
        for env in self._pair:
            first = env.reset()[0]
            last, reward, *_ = env.step(np.zeros(1))
            paths.append(
                {
                    "observations": np.array([first, last]),
                    "actions": np.zeros((1, 1)),
                    "rewards": np.array([reward]),
                    "dones": np.array([True]),
                    "env_infos": {},
                    "agent_infos": {},
                }
            )
        return TrajectoryBatch.from_trajectory_list(spec_of(env), paths)


class Counted(VecWorker):
    def update_env(self, env_update):
        assert callable(env_update)
        super().update_env(env_update)

    def rollout(self):
        return super().rollout()


@pytest.mark.parametrize(
    "worker",
    [{"worker_class": OwnLoop}, {"worker_class": Counted, "worker_args": {"n_envs": 2}}],
    ids=["own loop", "subclass"],
)
def test_the_envs_of_a_custom_worker(worker, make_sampler):
    sampler = make_sampler(Constant(), functools.partial(Steered, 1), n_workers=2, **worker)
    sampler.set_attr("reward", [1.0, 2.0, 3.0, 4.0])
    assert sampler.obtain_exact_trajectories(2, None).rewards.tolist() == [1, 2, 3, 4]
    sampler.call("note")
    with pickle.loads(pickle.dumps(sampler)) as copy:
        assert copy.get_attr("events") == [["reset", (n, 0)] for n in (1, 2, 3, 4)]


def test_a_worker_that_hides_its_env_is_told_where_to_keep_it(make_sampler):
    class Hiding(OwnLoop):
        def update_env(self, env_update):
            self.parts = {"env": env_update()}

    with pytest.raises(AttributeError, match=r"Keep it in Hiding\.env"):
        make_sampler(Constant(), Steered, worker_class=Hiding).get_attr("level")
