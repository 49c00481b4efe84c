"""A tracker that is given one tick at a time, and puts off its work."""

import gc
import pickle
import weakref
from functools import partial

import gymnasium
import numpy as np
import pytest

from trajkit import Collector
from trajkit.performance import EpisodeStatistics, EpisodeTracker


class Counting(gymnasium.Env):
    """Pays 1, 2, 3 and so on, in episodes of random lengths."""

    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, info=None, longest=6, width=1):
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (width,))
        self.info, self.longest = info or {}, longest

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, self.np_random.integers(1, self.longest)
        return self.observe(), {"length": self.length}

    def step(self, action):
        self.t += 1
        return self.observe(), float(self.t), self.t == self.length, False, self.info

    def observe(self):
        return np.full(self.observation_space.shape, self.t, np.float32)


def ticks(count, n_envs, **options):
    def policy(observations):
        return np.zeros(len(observations), int)

    env = partial(Counting, **options)
    with Collector(env, policy, steps=n_envs, n_envs=n_envs, seed=0) as collector:
        yield from (collector.collect() for _ in range(count))


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(("n_envs", "info"), [(1, {}), (3, {}), (1, {"success": True})])
def test_each_tick_gives_the_episodes_that_end_in_it(n_envs, info, scale):
    tracker, so_far, parts = EpisodeTracker(0.5), {}, []
    for tick, batch in enumerate(ticks(40, n_envs, info=info)):
        given = batch if scale == 1 else batch.replace(rewards=scale * batch.rewards)
        parts.append(finished := tracker.update(given))
        for lane, reward in zip(batch.provenance["lane"], given.rewards):
            so_far.setdefault(lane, []).append(reward)
        ended = [so_far.pop(lane) for lane in batch.provenance["lane"][batch.terminals]]
        assert finished.returns.tolist() == list(map(sum, ended))
        discounted = [np.dot(own, 0.5 ** np.arange(len(own))) for own in ended]
        assert finished.discounted_returns.tolist() == discounted
        assert finished.lengths.tolist() == finished.episode_infos["length"].tolist()
        assert (finished.successes is None) == (not info)
        if tick % 13 == 12:
            tracker = pickle.loads(pickle.dumps(tracker))
        if tick % 9 == 8:
            assert tracker.unfinished.returns.tolist() == [sum(so_far[k]) for k in sorted(so_far)]
    finished = EpisodeStatistics.concatenate(*parts)
    assert finished.terminated.all()
    assert len(set(finished.episode_ids)) == len(finished) > 8 * n_envs


def test_a_long_episode_is_added_up_in_bounded_memory():
    tracker, held = EpisodeTracker(1), []
    for batch in ticks(60, 1, longest=10**9, width=2**15):  # 256 KB each
        tracker.update(batch)
        held.append(weakref.ref(batch))
    gc.collect()
    assert sum(each() is not None for each in held) <= 32
    assert tracker.unfinished.returns.tolist() == [sum(range(61))]
