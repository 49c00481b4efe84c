"""MetaEvaluator."""

import pickle

import numpy as np
import pytest
from gymnasium.utils import EzPickle

from tests.evaluation.test_evaluate import bounded
from tests.sampler.parts import Constant, Counting
from trajkit import load_checkpoint, save_checkpoint
from trajkit.envs import NamedTask, PointEnv, spec_of
from trajkit.evaluation import MetaEvaluator
from trajkit.policies import RandomPolicy
from trajkit.sampler import ConstructEnvsSampler, EnvPoolSampler, SetTaskSampler, VecWorker


class GoalSeeker:
    """Explores at random, then heads for the goal that it saw."""

    def __init__(self):
        self.explorations = []

    def get_exploration_policy(self):
        return RandomPolicy(PointEnv())

    def adapt_policy(self, policy, batch):
        assert isinstance(policy, RandomPolicy)
        self.explorations.append(batch)
        goal = batch.env_infos["task"]["goal"][0]
        return lambda observations: goal - observations[:, :2]


class Unchanging:
    discount = 0.5

    def get_exploration_policy(self):
        return Constant()

    def adapt_policy(self, policy, batch):
        return policy


def point_evaluator(**options):
    options = {"n_test_tasks": 3, "n_exploration_traj": 2, "max_episode_length": 25, **options}
    return MetaEvaluator(test_task_sampler=SetTaskSampler(lambda: PointEnv()), **options)


@pytest.mark.parametrize("workers", [{}, {"worker_class": VecWorker, "worker_args": {"n_envs": 3}}])
def test_each_task_is_explored_and_then_tested(workers, performance_log):
    algo = GoalSeeker()
    batch = point_evaluator(n_test_rollouts=4, seed=0, **workers).evaluate(algo)
    assert list(map(len, algo.explorations)) == [2, 2, 2]
    goals = np.array([each.episode_infos["goal"][0] for each in algo.explorations])
    assert len(np.unique(goals)) == 6
    np.testing.assert_array_equal(batch.episode_infos["goal"], goals.repeat(4, 0))
    (row,) = performance_log.rows()
    assert row["MetaTest/Average/NumTrajs"] == row["MetaTest/__unnamed_task__/NumTrajs"] == 12
    assert row["MetaTest/Average/SuccessRate"] == 1


def test_each_task_is_logged_under_its_name(performance_log):
    names = ["short", "long", "absent"]
    envs = [NamedTask(Counting(n), name, one_hot_of=names) for name, n in zip(names, (1, 3))]
    evaluator = MetaEvaluator(
        test_task_sampler=EnvPoolSampler(envs),
        max_episode_length=None,
        prefix="Test",
        test_task_names=names,
    )
    evaluator.evaluate(Unchanging())
    performance_log.rows()
    evaluator.evaluate(Unchanging(), test_rollouts_per_task=5)
    first, second = performance_log.rows()
    assert [first[f"Test/{name}/NumTrajs"] for name in names] == [1, 1, 0]
    assert [second[f"Test/{name}/NumTrajs"] for name in names] == [5, 5, 0]
    assert (first["Test/long/Iteration"], second["Test/long/Iteration"]) == (0, 1)
    assert first["Test/long/AverageDiscountedReturn"] == 1.75
    assert first["Test/TaskAverage/AverageReturn"] == 2
    assert not any(env.unwrapped.is_closed for env in envs)


def test_tasks_may_differ_in_their_bounds(performance_log):
    tasks = ConstructEnvsSampler([lambda: bounded(0, 5), lambda: bounded(-1, 3)])
    batch = MetaEvaluator(test_task_sampler=tasks, max_episode_length=None).evaluate(Unchanging())
    assert batch.env_spec == spec_of(bounded(-1, 5))


def test_a_seed_fixes_the_tasks_and_a_pickle_goes_on(performance_log):
    evaluator = point_evaluator(seed=1)
    first = evaluator.evaluate(GoalSeeker())
    assert point_evaluator(seed=1).evaluate(GoalSeeker()) == first
    restored = pickle.loads(pickle.dumps(evaluator))
    assert restored.evaluate(GoalSeeker()) == evaluator.evaluate(GoalSeeker()) != first
    assert performance_log.rows()[-1]["MetaTest/Average/Iteration"] == 1


def test_without_a_seed_numpy_s_global_generator_decides(performance_log):
    def run(seed):
        np.random.seed(seed)
        return point_evaluator().evaluate(GoalSeeker())

    assert run(0) == run(0) != run(1)


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"n_test_tasks": None}, ValueError, "Give n_test_tasks"),
        ({"n_exploration_traj": 0}, ValueError, "n_exploration_traj must be"),
        ({"n_test_rollouts": 1.5}, ValueError, "n_test_rollouts must be"),
        ({"test_task_names": "reach"}, TypeError, "a list of names"),
    ],
)
def test_bad_arguments(options, error, phrase):
    with pytest.raises(error, match=phrase):
        point_evaluator(**options)


def test_an_algorithm_that_returns_no_policy():
    algo = GoalSeeker()
    algo.adapt_policy = lambda policy, batch: None
    with pytest.raises(TypeError, match="adapt_policy must return"):
        point_evaluator().evaluate(algo)


class Rebuilt(PointEnv, EzPickle):
    """A plain pickle calls its constructor again, and so loses its task."""

    def __init__(self):
        PointEnv.__init__(self)
        EzPickle.__init__(self)


def test_a_checkpoint_keeps_the_state_of_its_envs(tmp_path, performance_log):
    (env := Rebuilt()).set_task({"goal": (-2, 0.5)})
    tasks = EnvPoolSampler([env])
    evaluator = MetaEvaluator(test_task_sampler=tasks, max_episode_length=3, seed=0)
    save_checkpoint(tmp_path / "run.ckpt", exact=True, evaluator=evaluator)
    batch = load_checkpoint(tmp_path / "run.ckpt")["evaluator"].evaluate(GoalSeeker())
    assert batch.env_infos["task"]["goal"][0].tolist() == [-2, 0.5]
    assert batch == evaluator.evaluate(GoalSeeker())
