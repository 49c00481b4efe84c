"""Task samplers."""

import functools
import pickle
from collections import Counter

import gymnasium
import numpy as np
import pytest

from tests.sampler.parts import Constant, Counting
from trajkit.envs import PointEnv
from trajkit.sampler import ConstructEnvsSampler, EnvPoolSampler, SetTaskSampler


class Tasked(Counting):
    """Its tasks are rewards, from numpy's global generator."""

    num_tasks = 1000

    def sample_tasks(self, count):
        return np.random.randint(self.num_tasks, size=min(count, 10))


def constructing(**options):
    return ConstructEnvsSampler([functools.partial(Counting, 1, n) for n in range(5)], **options)


def pooling(**options):
    return EnvPoolSampler([Counting(1, n) for n in range(5)], **options)


def setting(**options):
    return SetTaskSampler(functools.partial(Tasked, 1), **options)


def rewards(updates):
    return [update().reward for update in updates]


each_kind = pytest.mark.parametrize("make", [constructing, pooling, setting])


@each_kind
def test_a_seed_repeats_and_leaves_the_global_generator_alone(make):
    before = pickle.dumps(np.random.get_state())
    tasks, twin = make(seed=1), make(seed=1)
    first = rewards(tasks.sample(5))
    assert rewards(twin.sample(5)) == first != rewards(make(seed=2).sample(5))
    restored = pickle.loads(pickle.dumps(tasks))
    assert rewards(restored.sample(5)) == rewards(tasks.sample(5)) != first
    assert pickle.dumps(np.random.get_state()) == before


@each_kind
def test_without_a_seed_the_global_generator_decides(make):
    def draw(seed):
        np.random.seed(seed)
        return rewards(make().sample(5))

    assert draw(0) == draw(0) != draw(1)


@each_kind
def test_each_worker_gets_its_task(make, make_sampler):
    updates = make(seed=0).sample(3)
    sampler = make_sampler(Constant(), Counting(1), n_workers=3)
    batch = sampler.obtain_exact_trajectories(1, None, updates)
    assert batch.rewards.tolist() == rewards(updates)


@each_kind
def test_a_bad_count(make):
    with pytest.raises(ValueError, match="n_tasks must be"):
        make().sample(0)


def test_no_task_comes_again_until_all_have_come():
    drawn = rewards(constructing(seed=0).sample(12))
    assert sorted(drawn[:5]) == sorted(drawn[5:10]) == [0, 1, 2, 3, 4]
    assert len(set(drawn[10:])) == 2


def test_with_replacement_tasks_repeat():
    tasks = constructing(seed=0)
    assert min(len(set(rewards(tasks.sample(5, with_replacement=True)))) for _ in range(5)) < 5
    assert set(rewards(tasks.sample(100, with_replacement=True))) == set(range(5))


def test_the_number_of_tasks():
    assert (constructing().n_tasks, pooling().n_tasks, setting().n_tasks) == (5, 5, 1000)
    assert SetTaskSampler(PointEnv).n_tasks is None


def test_an_env_s_own_generator_is_seeded_through_wrappers():
    def goals(seed):
        tasks = SetTaskSampler(lambda: gymnasium.wrappers.TimeLimit(PointEnv(), 5), seed=seed)
        return [update().reset()[1]["goal"].tolist() for update in tasks.sample(2)]

    assert goals(0) == goals(0) != goals(1)


def test_a_pool_gives_its_own_envs_and_grows_by_copies():
    envs = [Counting(1, 0), Counting(1, 1)]
    pool = EnvPoolSampler(envs)
    assert {id(update()) for update in pool.sample(2)} == set(map(id, envs))
    with pytest.raises(ValueError, match=r"5 envs from a pool of 2\. Call grow_pool"):
        pool.sample(5)
    with pytest.raises(ValueError, match="cannot sample with replacement"):
        pool.sample(1, with_replacement=True)
    pool.grow_pool(5)
    pool.grow_pool(3)
    updates = pool.sample(5)
    assert len({id(update()) for update in updates}) == pool.n_tasks == 5
    assert Counter(rewards(updates)) == {0: 3, 1: 2}
    assert len(envs) == 2


@pytest.mark.parametrize(
    ("call", "error", "phrase"),
    [
        (lambda: ConstructEnvsSampler([]), ValueError, "at least one task"),
        (lambda: ConstructEnvsSampler("CartPole-v1"), ValueError, "a list"),
        (lambda: ConstructEnvsSampler([Counting()]), TypeError, "a callable or a Gymnasium id"),
        (lambda: EnvPoolSampler(Counting()), ValueError, "a list"),
        (lambda: EnvPoolSampler([Counting]), TypeError, "use ConstructEnvsSampler"),
        (lambda: SetTaskSampler(Tasked()), TypeError, "a callable or a Gymnasium id"),
        (lambda: SetTaskSampler(Counting), TypeError, "an env with sample_tasks"),
        (lambda: setting().sample(11), ValueError, r"sample_tasks\(11\) gave 10"),
        (lambda: pooling(seed=-1), ValueError, "seed must be"),
    ],
)
def test_bad_arguments(call, error, phrase):
    with pytest.raises(error, match=phrase):
        call()
