"""Figures that come from the infos: scores and successes."""

import math
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward, NormalizeReward, RecordEpisodeStatistics, TransformReward
from gymnasium.wrappers.vector import RecordEpisodeStatistics as VectorRecorder

from tests.data.naive import stack_infos
from tests.performance.stories import Count, logged
from tests.performance.test_tracker import track
from tests.sampler.parts import fragments
from trajkit import Collector, log_multitask_performance, log_performance
from trajkit.performance import EpisodeStatistics, EpisodeTracker
from trajkit.sampler import CentralSampler, FragmentWorker, VecSampler
from trajkit.testing import make_sampler, make_trajectory_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def push_left(observations):
    return np.zeros(len(observations), int)


def normalised():
    return NormalizeReward(RecordEpisodeStatistics(gymnasium.make("CartPole-v1")))


def vector(mode):
    def make():
        envs = gymnasium.make_vec(
            "CartPole-v1", 2, "sync", {"autoreset_mode": gymnasium.vector.AutoresetMode(mode)}
        )
        wrappers = gymnasium.wrappers.vector
        return wrappers.ClipReward(wrappers.RecordEpisodeStatistics(envs), 0, 0.25)

    return make


def wrapped_lanes():
    def make():
        return TransformReward(RecordEpisodeStatistics(gymnasium.make("CartPole-v1")), np.tanh)

    return gymnasium.vector.SyncVectorEnv([make] * 2, autoreset_mode="SameStep")


@pytest.mark.parametrize("env", [normalised, vector("NextStep"), vector("SameStep"), wrapped_lanes])
def test_a_cart_pole_s_score_is_its_length_whatever_its_rewards(env, performance_log):
    options = {
        "worker_class": FragmentWorker,
        "worker_args": {"n_envs": 2, "timesteps_per_call": 3},
    }
    tracker = EpisodeTracker(1)
    with make_sampler(push_left, env, VecSampler, n_workers=1, **options) as sampler:
        parts = [tracker.update(sampler.obtain_samples(itr, 1, None)) for itr in range(15)]
    episodes = EpisodeStatistics.concatenate(*parts)
    assert len(episodes) > 3
    assert episodes.scores.tolist() == episodes.lengths.tolist()
    log_performance(0, episodes, 1, "")
    (row,) = performance_log.rows()
    assert row["AverageScore"] == row["AverageLength"] != row["AverageReturn"]


@pytest.mark.parametrize("cut", [None, 1, 2])
@pytest.mark.parametrize(
    "infos",
    [
        {"reward": np.array([20, 0, 25, 275, 0, 7], np.float32)},
        stack_infos([{"episode": {"r": r}} if r else {} for r in (0, 0, 45, 0, 275, 7)]),
    ],
)
def test_scores_by_task(infos, cut, performance_log):
    batch = make_trajectory_batch(
        rewards=[[1, 0, 1], [1, 0], [1]], tasks=list("aab"), lanes=0, env_infos=infos
    )
    episodes = track(batch.chunk(cut), 1) if cut else batch
    log_multitask_performance(0, episodes, 1, {0: "absent"})
    (row,) = performance_log.rows()
    found = [row[f"{task}/AverageScore"] for task in ("a", "b", "Average", "TaskAverage")]
    assert found == [160, 7, 109, 83.5]
    assert row["a/AverageReturn"] == 1.5
    assert math.isnan(row["absent/AverageScore"])


def test_an_episode_without_a_score_is_left_out_of_the_average(performance_log):
    """As where each life is an episode, and only the game's last has the statistics."""
    infos = stack_infos([{}, {}, {"episode": {"r": 30.0}}])
    batch = make_trajectory_batch(rewards=[[1], [1], [1]], tasks=list("abb"), env_infos=infos)
    log_multitask_performance(0, batch, 1)
    (row,) = performance_log.rows()
    assert math.isnan(row["a/AverageScore"])
    assert [row[f"{task}/AverageScore"] for task in ("b", "Average", "TaskAverage")] == [30] * 3


class Lives(Count):
    """As EnvPool with `episodic_life`: life n takes three steps, and scores n before clipping."""

    life = 0

    def reset(self, *, seed=None, options=None):
        self.length, self.life = 3, self.life % 3 + 1
        return super().reset()

    def step(self, action):
        observation, _, lost, _, _ = super().step(action)
        info = {"reward": self.life * (self.t == 1), "terminated": int(lost and self.life == 3)}
        return observation, float(self.t == 1), lost, False, info


@pytest.mark.parametrize("ticks", [1, 2, 3, 7, 20])
def test_the_score_of_lives_is_that_of_their_game(ticks):
    with Collector(Lives, push_left, steps=2 * ticks, n_envs=2) as collector:
        batches = [collector.collect() for _ in range(20 // ticks + 1)]
    tracker = EpisodeTracker(1)
    for change in (
        lambda batch: batch,
        lambda batch: batch.chunk(1),
        lambda batch: tracker.update(batch.replace(rewards=2 * batch.rewards)),
    ):
        scores = [logged(change(batch))[1]["AverageScore"] for batch in batches]
        assert {score for score in scores if not math.isnan(score)} == {6}


def test_scores_without_provenance_stay_with_their_endings_when_cut():
    with Collector(Lives, push_left, steps=18, n_envs=1) as collector:
        batch = collector.collect().replace(provenance=None)
    pieces = batch.chunk(1)
    assert pieces.replace() == pieces  # which validates it
    assert logged(pieces[pieces.terminals])[1]["AverageScore"] == 6
    assert logged(batch.cut(2, 1, 3))[1]["AverageScore"] == 6


def test_a_game_with_a_dropped_life_has_no_score():
    with make_sampler(push_left, Lives, n_workers=1, **fragments(1, 4)) as sampler:
        sampler.obtain_samples(0, 1, None)  # stops in the second life, which is then dropped
        rest = sampler.obtain_exact_trajectories(4, None)
    assert math.isnan(logged(rest[:3])[1]["AverageScore"])
    assert logged(rest)[1]["AverageScore"] == 6


class Halve(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward / 2


def clipped_inside():
    return RecordEpisodeStatistics(ClipReward(Count(pay=5.0), -1, 1))


def in_vector(wrap, lane, **options):
    return wrap(gymnasium.vector.SyncVectorEnv([lane] * 2, **options))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (clipped_inside, {}),
        (clipped_inside, {"whole_episodes": True}),
        (clipped_inside, {"sampler_class": CentralSampler, "n_workers": 2}),
        (lambda: RecordEpisodeStatistics(Halve(Count())), {}),
        (partial(in_vector, lambda envs: envs, clipped_inside), {}),
        (partial(in_vector, VectorRecorder, lambda: ClipReward(Count(pay=5.0), -1, 1)), {}),
        (partial(gymnasium.vector.AsyncVectorEnv, [clipped_inside] * 2), {}),
    ],
)
def test_a_record_of_changed_rewards_is_no_score(env, options):
    warnings.filterwarnings("ignore", ".*returns are not scores")
    with Collector(env, push_left, steps=24, n_envs=2, **options) as collector:
        batch = collector.collect()
    assert "episode" in batch.env_infos
    for source in (
        batch,
        batch.chunk(3),
        batch.replace(provenance=None),
        EpisodeTracker(1).update(batch),
    ):
        returns, row = logged(source)
        assert returns and "AverageScore" not in row


def test_a_record_that_missed_steps_is_no_score():
    lanes = [partial(Count, 3), partial(Count, 7)]
    envs = VectorRecorder(gymnasium.vector.SyncVectorEnv(lanes, autoreset_mode="Disabled"))
    with Collector(envs, push_left, steps=60) as collector:
        episodes = EpisodeTracker(1).update(collector.collect())
    is_known = ~np.isnan(episodes.scores)
    assert is_known.any() and (episodes.scores == episodes.lengths)[is_known].all()
    infos = stack_infos([{}, {"episode": {"r": 1.0, "l": 1}}])
    assert "AverageScore" not in logged(make_trajectory_batch([2], env_infos=infos))[1]


def test_hand_built_lives_have_no_score(performance_log):
    infos = {"reward": np.array([1.0, 2, 3]), "terminated": np.array([0, 0, 1])}
    log_performance(0, make_trajectory_batch([1, 1, 1], "terminal", env_infos=infos), 1, "")
    assert math.isnan(performance_log.rows()[0]["AverageScore"])


@pytest.mark.parametrize(
    "infos",
    [
        {"episode": np.arange(2)},
        {"reward": {"run": np.ones(2)}},
        {"reward": np.ones((2, 3))},
        {"reward": np.array(["a", "b"])},
    ],
)
def test_infos_that_mean_something_else_give_no_score(infos, performance_log):
    log_performance(0, make_trajectory_batch([2], env_infos=infos), 1, "")
    assert "AverageScore" not in performance_log.rows()[0]


def test_is_success_counts_as_success_does(performance_log):
    steps = [{"is_success": 0.0}, {"is_success": 1.0}, {"is_success": 0.0}, {"success": True}]
    both = {"success": False, "is_success": True}
    batch = make_trajectory_batch(
        [2, 1, 1, 1], tasks=list("aabc"), lanes=0, env_infos=stack_infos([*steps, both])
    )
    for episodes in (batch, track(batch.chunk(1), 1)):
        log_multitask_performance(0, episodes, 1)
        row = performance_log.rows()[-1]
        assert [row[f"{task}/SuccessRate"] for task in "abc"] == [0.5, 1, 0]
    only = make_trajectory_batch([1, 1], env_infos={"is_success": np.array([True, False])})
    log_performance(0, only, 1, "")
    assert performance_log.rows()[-1]["SuccessRate"] == 0.5
