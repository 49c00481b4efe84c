"""A batch is about as large as was asked, whatever has changed, with no bias towards a length."""

import functools
import tracemalloc

import gymnasium
import numpy as np
import pytest

from tests.sampler.parts import Constant, Counting, Obedient, Scheduled, fragments, value
from trajkit.sampler import (
    CentralSampler,
    LocalSampler,
    MultiprocessingSampler,
    VecSampler,
    VecWorker,
)
from trajkit.testing import make_sampler


def lanes(count, worker_class=VecWorker):
    return {"worker_class": worker_class, "worker_args": {"n_envs": count}}


class OwnRollout(VecWorker):
    def rollout(self):
        return super().rollout()


def assert_none_is_lost(batches):
    lane, number = (
        np.concatenate([getattr(batch, field)[key] for batch in batches])
        for field, key in [("provenance", "lane"), ("episode_infos", "number")]
    )
    for own in set(lane):
        assert number[lane == own].tolist() == list(range(1, sum(lane == own) + 1))


def test_cartpole_after_the_policy_has_learned():
    def good(observations):
        return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)

    with make_sampler(lambda rows: np.zeros(len(rows), int), "CartPole-v1", **lanes(8)) as sampler:
        assert sampler.obtain_samples(0, 4000, None).lengths.max() < 20
        batch = sampler.obtain_samples(0, 4000, good)
    assert batch.lengths.min() == 500 and 4000 <= batch.n_steps < 2 * 4000 + 8 * 500


@pytest.mark.slow
@pytest.mark.parametrize("kind", [LocalSampler, VecSampler, MultiprocessingSampler, CentralSampler])
@pytest.mark.parametrize("limit", [None, 100])
def test_lanes_of_short_and_of_long_episodes_play_equally_many(kind, limit):
    envs = [[functools.partial(Obedient, factor) for factor in own] for own in ([1, 1], [1, 10])]
    options = {"n_workers": 2, "max_episode_length": limit, **lanes(2)}
    with make_sampler(Constant(1), envs, kind, **options) as sampler:
        batches = [sampler.obtain_samples(0, 400, value(n)) for n in (1, 10, 2, 5)]
    for batch in batches:
        assert 400 <= batch.n_steps < 2 * 400 + 4 * 100
        assert np.ptp(np.bincount(batch.provenance["lane"])) <= 1
    assert_none_is_lost(batches)


@pytest.mark.parametrize("kind", [LocalSampler, VecSampler, CentralSampler])
def test_a_change_that_nobody_announces(kind):
    with make_sampler(Scheduled(), Obedient, kind, n_workers=2, **lanes(4)) as sampler:
        batches = [sampler.obtain_samples(0, 1000, None) for _ in range(4)]
    assert [set(batch.lengths) for batch in batches] == [{2}, {2}, {100}, {100}]
    assert all(1000 <= batch.n_steps < 2 * 1000 + 8 * 100 for batch in batches)
    assert_none_is_lost(batches)


def test_the_same_for_whole_rollouts_and_vector_envs():
    vector = functools.partial(gymnasium.vector.SyncVectorEnv, [Obedient] * 4)
    for env, worker in (Obedient, OwnRollout), (vector, VecWorker):
        with make_sampler(Scheduled(), env, n_workers=2, **lanes(4, worker)) as sampler:
            sizes = [sampler.obtain_samples(0, 1000, None).n_steps for _ in range(4)]
        assert min(sizes) >= 1000 and max(sizes) < 2 * 1000 + 8 * 100


@pytest.mark.slow
def test_a_large_request_in_one_tick_rounds_takes_about_twice_its_size():
    with make_sampler(Constant(), Counting(50), **fragments(8, 1)) as sampler:
        sampler.obtain_samples(0, 1, None)
        tracemalloc.start()
        try:
            batch = sampler.obtain_samples(0, 20_000, None)
            size, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert batch.n_steps == 20_000 and peak < 2.3 * size
