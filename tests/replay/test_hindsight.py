"""Hindsight, by hand and on Gymnasium-Robotics. test_against_naive combines it with the rest."""

import collections
import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.replay.builders import GOALS, POINT, SPEC, goal_episodes, near
from trajkit import EnvSpec, TimeStepBatch
from trajkit.data import _columns as columns
from trajkit.policies import RandomPolicy
from trajkit.replay import Hindsight, PrioritizedReplayBuffer, ReplayBuffer
from trajkit.sampler import FragmentWorker, LocalSampler, WorkerFactory
from trajkit.testing import make_trajectory_batch

NUMBER = spaces.Box(-np.inf, np.inf, ())
LINE = EnvSpec(spaces.Dict(achieved_goal=NUMBER, desired_goal=NUMBER), spaces.Discrete(2))


def walk(positions, ending="timeout", *, goal=-1, start=0, episode=0, **fields):
    """One trajectory through `positions`, with rewards of -5."""
    both = {
        "achieved_goal": np.float32(positions),
        "desired_goal": np.float32([goal] * len(positions)),
    }
    return make_trajectory_batch(
        [len(positions) - 1],
        ending,
        LINE,
        -5.0,
        start_steps=start,
        provenance={"episode_id": episode},
        observations=columns.take(both, slice(-1)),
        last_observations=columns.take(both, slice(-1, None)),
        **fields,
    )


def reached(achieved, desired, _):
    return achieved == desired


def filled(*batches, capacity=50, n_step=1, **options):
    hindsight = Hindsight(reached, **{"probability": 1, **options})
    buffer = ReplayBuffer(LINE, capacity, n_step=n_step, discount=0.5, hindsight=hindsight, seed=0)
    for batch in batches:
        buffer.add(batch)
    return buffer


def outcomes(buffer, count=600):
    """How often each (position, goal, reward, next position, discount) is drawn."""
    sample = buffer.sample(count)
    now, after = sample.observations, sample.next_observations
    assert np.array_equal(now["desired_goal"], after["desired_goal"])
    assert np.array_equal(sample.terminals, sample.discounts == 0)
    values = (*map(now.get, LINE.observation_space), sample.rewards, after["achieved_goal"])
    return collections.Counter(zip(*[column.tolist() for column in (*values, sample.discounts)]))


def goals_by_position(buffer):
    goals = collections.defaultdict(set)
    for position, goal, *_ in outcomes(buffer):
        goals[position].add(goal)
    return goals


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("future", {2: {3, 4}, 3: {4}, 5: {6, 7}, 6: {7}, 10: {11, 12}, 11: {12}}),
        ("final", {2: {4}, 3: {4}, 5: {7}, 6: {7}, 10: {12}, 11: {12}}),
        ("episode", {2: {3, 4}, 3: {3, 4}, 5: {6, 7}, 6: {6, 7}, 10: {11, 12}, 11: {11, 12}}),
    ],
)
def test_no_goal_is_from_another_episode_beyond_a_gap_or_overwritten(strategy, expected):
    buffer = filled(walk([0, 1, 2, 3], "fragment"), capacity=6, strategy=strategy)
    buffer.sample(1)
    buffer.add(walk([10, 11], "fragment", episode=1))
    buffer.add(walk([3, 4], "fragment", start=3))
    buffer.add(walk([5, 6, 7], start=5))
    buffer.add(walk([11, 12], "fragment", start=1, episode=1))
    assert goals_by_position(buffer) == expected


def test_goals_are_equally_likely_and_as_frequent_as_asked():
    counts = outcomes(filled(walk([0, 1, 2, 3, 4]), probability=0.6), 40_000)
    from_start = {key[1]: count for key, count in counts.items() if key[0] == 0}
    assert from_start == pytest.approx({-1: 4000, 1: 1500, 2: 1500, 3: 1500, 4: 1500}, rel=0.08)
    assert goals_by_position(filled(walk([0, 1, 2]), probability=0)) == {0: {-1}, 1: {-1}}


def test_a_window_has_one_goal_and_ends_at_a_relabelled_terminal():
    def from_start(**options):
        return {
            key[1:]
            for key in outcomes(filled(walk([0, 1, 2, 3, 4]), n_step=3, **options))
            if not key[0]
        }

    assert from_start() == {
        (1, 1, 3, 1 / 8),
        (2, 0.5, 3, 1 / 8),
        (3, 0.25, 3, 1 / 8),
        (4, 0, 3, 1 / 8),
    }
    for function in (reached, lambda *arguments: bool(np.all(reached(*arguments)))):
        ended = from_start(compute_terminated=function)
        assert ended == {(1, 1, 1, 0), (2, 0.5, 2, 0), (3, 0.25, 3, 0), (4, 0, 3, 1 / 8)}


def test_a_window_longer_than_the_first_guess_is_whole():
    assert (0, 20, 0.5**19, 20, 0.5**20) in outcomes(
        filled(walk(range(21)), n_step=99, strategy="final")
    )


@pytest.mark.parametrize(("goal", "discount"), [(2, 0.5), (9, 0)], ids=["success", "fall"])
def test_only_an_ending_that_the_old_goal_caused_is_undone(goal, discount):
    batch = walk([0, 1, 2], "terminal", goal=goal)
    assert (1, 1, 0, 2, discount) in outcomes(
        filled(batch, strategy="episode", compute_terminated=reached)
    )
    assert (1, 1, 0, 2, 0) in outcomes(filled(batch, strategy="episode"))


def test_an_unknown_observation_is_no_goal():
    def lost(ending):
        batch = walk([1, 2, 3, 4], ending)
        zeros = columns.zeros(batch.last_observations, 1)
        return batch.replace(last_observations=zeros, last_observation_known=np.array([False]))

    assert goals_by_position(filled(lost("timeout"))) == {1: {2, 3}, 2: {3}}
    buffer = filled(lost("terminal"), n_step=3, strategy="final")
    sample = buffer.sample(50)
    rows = zip(
        sample.indices, sample.observations["desired_goal"], sample.rewards, sample.discounts
    )
    assert set(rows) == {(0, 3, 0.5, 0.25), (1, 3, 1, 0.5), (2, -1, -5, 0)}


def test_the_index_keeps_up_through_many_overwrites():
    buffer = filled(capacity=40, strategy="final")
    for tick in range(400):
        for lane, length in enumerate((7, 500, 1)):
            episode, step = divmod(tick, length)
            first = 1000 * lane + tick
            ending = "timeout" if step + 1 == length else "fragment"
            buffer.add(walk([first, first + 1], ending, start=step, episode=3 * episode + lane))
        sample = buffer.sample(8)
        lanes, ticks = np.divmod(sample.observations["achieved_goal"].astype(int), 1000)
        lengths = np.array([7, 500, 1])[lanes]
        expected = 1000 * lanes + np.minimum((ticks // lengths + 1) * lengths, tick + 1)
        assert np.array_equal(sample.observations["desired_goal"], expected)
    assert len(buffer._goal_index._lists) < 20 * 40


def test_the_functions_get_infos_and_may_overwrite_their_arguments():
    def spoil(result):
        def function(achieved, desired, infos):
            value = result(achieved, desired, infos["cost"])
            for array in (achieved, desired, infos["cost"]):
                array[...] = 99
            return value

        return function

    hindsight = Hindsight(
        spoil(lambda achieved, desired, cost: desired - achieved - cost),
        compute_terminated=spoil(lambda achieved, desired, cost: cost == 20),
        probability=1,
        strategy="final",
    )
    buffer = ReplayBuffer(LINE, 5, discount=0.5, env_infos=["cost"], hindsight=hindsight, seed=0)
    buffer.add(walk([0, 1, 2], env_infos={"cost": np.array([10, 20])}))
    assert set(outcomes(buffer)) == {(0, 2, -9, 1, 0.5), (1, 2, -20, 2, 0)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute_reward": lambda a, b, _: np.linalg.norm(a - b)}, r"shape \(\d+,\).*shape \(\)"),
        ({"compute_reward": lambda a, b, _: a - b}, r"compute_reward must.*shape \(\d+, 2\)"),
        ({"compute_reward": lambda a, b, _: None}, "compute_reward must give numbers"),
        ({"compute_reward": lambda a, b, _: a[:, 0] * np.nan}, "finite numbers, but gave nan"),
        ({"compute_terminated": lambda a, b, _: a == b}, r"compute_terminated must.*, 2\)"),
        ({"compute_terminated": lambda a, b, _: None}, "compute_terminated must give bools"),
    ],
)
def test_a_bad_function_is_named_and_changes_nothing(options, message):
    buffer = PrioritizedReplayBuffer(
        GOALS, 9, hindsight=Hindsight(**{"compute_reward": near, **options})
    )
    buffer.add(goal_episodes([5]))
    before = buffer._contents()
    with pytest.raises(ValueError, match=message):
        buffer.sample(30)
    assert columns.equal(buffer._contents(), before)


def test_bad_options_are_refused_at_once():
    unequal = EnvSpec(spaces.Dict(achieved_goal=POINT, desired_goal=NUMBER), spaces.Discrete(2))
    for make, error, message in [
        (lambda: Hindsight(near, strategy="last"), ValueError, "strategy must be one of"),
        (lambda: Hindsight(near, probability=4), ValueError, "probability must be"),
        (lambda: Hindsight(0.8), TypeError, "compute_reward must be a function"),
        (lambda: Hindsight(near, compute_terminated=True), TypeError, "compute_terminated must"),
        (lambda: Hindsight(near, achieved_key="desired_goal"), ValueError, "are both"),
        (lambda: ReplayBuffer(GOALS, 5, hindsight=near), TypeError, "hindsight must be"),
        (lambda: ReplayBuffer(SPEC, 5, hindsight=Hindsight(near)), ValueError, "needs Dict"),
        (lambda: ReplayBuffer(unequal, 5, hindsight=Hindsight(near)), ValueError, "one shape"),
    ]:
        with pytest.raises(error, match=message):
            make()
    buffer = ReplayBuffer(GOALS, 5, hindsight=Hindsight(near))
    with pytest.raises(ValueError, match=r"keys 'achieved_goal' and 'goal', but they have"):
        buffer.hindsight = Hindsight(near, desired_key="goal")
    batch = make_trajectory_batch([2], env_spec=GOALS)
    with pytest.raises(ValueError, match="these are flat"):
        buffer.add(batch.replace(observations=np.ones((2, 7)), last_observations=np.ones((1, 7))))
    assert len(buffer) == 0
    with pytest.warns(UserWarning, match="only its own outcome as a goal"):
        buffer.add(TimeStepBatch.from_trajectory_batch(batch))


@pytest.mark.parametrize("clone", [copy.copy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_lambdas_are_pickled(clone):
    buffer = filled(walk(range(9)), compute_terminated=lambda a, b, _: a > b - 2)
    buffer.sample(3)
    assert outcomes(clone(buffer)) == outcomes(buffer)


@pytest.mark.parametrize("continuing_task", [False, True])
def test_point_mazes_own_functions_agree_with_each_row(continuing_task):
    gymnasium.register_envs(pytest.importorskip("gymnasium_robotics"))
    env = gymnasium.make("PointMaze_UMaze-v3", continuing_task=continuing_task)
    maze, spec = env.unwrapped, EnvSpec(env.observation_space, env.action_space)
    hindsight = Hindsight(maze.compute_reward, compute_terminated=maze.compute_terminated)
    buffer = ReplayBuffer(spec, 500, hindsight=hindsight, seed=0)
    arguments = {"n_envs": 2, "timesteps_per_call": 50}
    factory = WorkerFactory(seed=0, n_workers=1, worker_class=FragmentWorker, worker_args=arguments)
    with LocalSampler.from_worker_factory(factory, RandomPolicy(spec), env) as sampler:
        for itr in range(7):
            buffer.add(sampler.obtain_samples(itr, 100, None))
    sample = pickle.loads(pickle.dumps(buffer)).sample(200)
    pairs = list(zip(*map(sample.next_observations.get, ("achieved_goal", "desired_goal"))))
    assert sample.rewards.tolist() == [maze.compute_reward(*pair, {}) for pair in pairs]
    assert sample.terminals.tolist() == [maze.compute_terminated(*pair, {}) for pair in pairs]
    assert 0.1 < sample.rewards.mean() < 0.9
    assert sample.terminals.any() != continuing_task
