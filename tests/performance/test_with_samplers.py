"""The tracker and the logs on real samplers' batches."""

import gymnasium
import numpy as np
import pytest

from trajkit import log_performance
from trajkit.performance import EpisodeStatistics, EpisodeTracker
from trajkit.sampler import FragmentWorker, LocalSampler, MultiprocessingSampler, VecSampler
from trajkit.testing import make_sampler


def open_sampler(sampler_class, env, steps):
    return make_sampler(
        lambda obs: np.zeros(len(obs), int),
        env,
        sampler_class,
        n_workers=2,
        worker_class=FragmentWorker,
        worker_args={"n_envs": 2, "timesteps_per_call": steps},
    )


def make_env():
    """Gymnasium's wrapper counts each episode for itself."""
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))


@pytest.mark.parametrize(
    ("sampler_class", "steps"),
    [(LocalSampler, 1), (LocalSampler, 25), (VecSampler, 4), (MultiprocessingSampler, 4)],
)
def test_the_tracker_and_the_log_agree_with_gymnasium(sampler_class, steps, performance_log):
    tracker, parts, expected = EpisodeTracker(1), [], []
    with open_sampler(sampler_class, make_env, steps) as sampler:
        # Two rounds a call, and an env update that abandons the episodes under way.
        batches = [
            sampler.obtain_samples(itr, 8 * steps, None, make_env if itr == 8 else None)
            for itr in range(16)
        ]
    for batch in batches:
        parts.append(tracker.update(batch))
        assert log_performance(0, batch, 1) == parts[-1].returns.tolist()
        if batch.terminals.any():
            expected += batch.env_infos["episode"]["r"][batch.terminals].tolist()
    assert len(expected) >= 8
    assert EpisodeStatistics.concatenate(*parts).returns.tolist() == expected


def test_every_step_of_a_vector_env_is_counted_once():
    tracker, n_steps = EpisodeTracker(1), 0
    env = gymnasium.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    with open_sampler(VecSampler, env, 3) as sampler:
        for itr in range(20):
            n_steps += tracker.update(sampler.obtain_samples(itr, 1, None)).lengths.sum()
        assert 0 < n_steps == sampler.total_env_steps - tracker.unfinished.lengths.sum()
