"""Statistics over the ranks of a job, against one process that saw all the data."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from dowel import tabular

from tests.torch.jobs import results_of, run_job
from trajkit import Collector, TrajectoryBatch, evaluate, log_multitask_performance
from trajkit.envs import spec_of
from trajkit.policies import NormalizeObservations, RandomPolicy
from trajkit.returns import RewardScaler
from trajkit.testing import make_trajectory_batch
from trajkit.torch import gather_episodes, update_across_ranks

SPEC = spec_of("CartPole-v1")
slow = pytest.mark.slow


def batches(rank=None, steps=40):
    options = {"steps": steps, "n_envs": 2, "seed": 0, "rank": rank}
    with Collector("CartPole-v1", RandomPolicy(SPEC), **options) as collector:
        return [collector.collect() for _ in range(4)]


def statistics():
    return NormalizeObservations(RandomPolicy(SPEC), SPEC), RewardScaler(0.9)


def figures(normalizer, scaler):
    return np.hstack([normalizer.count, normalizer.mean, normalizer.std, scaler.count, scaler.std])


def row_of(episodes):
    log_multitask_performance(0, episodes, 0.9)
    row = dict(tabular.as_dict)
    tabular.mark_all()
    tabular.clear()
    return row


def assert_same_row(gathered, everything):
    assert row_of(gathered) == pytest.approx(row_of(everything), nan_ok=True, rel=1e-12)


@slow
@pytest.mark.parametrize("size", [2, 3])
def test_merged_statistics_equal_those_of_one_process_that_saw_all_the_data(size):
    def job(rank):
        both, gathered = statistics(), []
        for batch in batches(steps=40 + 20 * rank):
            with torch.inference_mode():
                gathered.append(gather_episodes(batch, 0.9))
            for each in both:
                update_across_ranks(each, batch)
        return figures(*both), gathered

    results, alone = results_of(job, size), statistics()
    everyones = [batches(rank, 40 + 20 * rank) for rank in range(size)]
    for own in everyones:
        for each in alone:
            each.update(TrajectoryBatch.concatenate(*own).join_fragments())
    assert len({merged.tobytes() for merged, _ in results}) == 1
    np.testing.assert_allclose(results[0][0], figures(*alone), rtol=1e-12)
    for _, gathered in results:
        for episodes, parts in zip(gathered, zip(*everyones), strict=True):
            assert_same_row(episodes, TrajectoryBatch.concatenate(*parts))


@slow
def test_tasks_success_and_ranks_in_which_no_episode_ended():
    def batch_of(rank):
        if rank == 0:
            return batches(steps=2)[0]
        infos = {"success": np.array([0, 1, 0], bool)} if rank == 2 else {}
        return make_trajectory_batch([2, 1], tasks=["reach", f"push {rank}"], env_infos=infos)

    for episodes in results_of(lambda rank: gather_episodes(batch_of(rank), 0.9), 3):
        assert episodes.tasks() == ["reach", "push 1", "reach", "push 2"]
        assert episodes.successes.tolist() == [False, False, True, False]
        assert row_of(episodes)["reach/SuccessRate"] == 0.5
    for episodes in results_of(lambda rank: gather_episodes(batch_of(0), 0.9)):
        assert row_of(episodes)["Average/NumTrajs"] == 0


@slow
def test_games_with_a_team_that_one_rank_lacks():
    pytest.importorskip("pettingzoo")
    from tests.sampler.multi_agent.games import Scripted, ones

    def games(rank):
        game = Scripted(ann="aaaT", bob="aT..", **({"cat": "aaT."} if rank else {}))
        teams = {"pair": ["ann", "bob"]} | ({"lone": ["cat"]} if rank else {})
        return evaluate(ones, game, 2 + rank, seed=rank, teams=teams, max_episode_length=9)

    for episodes in results_of(lambda rank: gather_episodes(games(rank), 0.9)):
        row = row_of(episodes)
        assert (row["NumGames"], row["pair/Average/NumTrajs"]) == (5, 10)
        assert (row["pair/Average/AverageTeamReturn"], row["lone/Average/NumGames"]) == (7, 3)


@slow
def test_ranks_that_played_the_same_episodes_all_count():
    def job(rank):
        played = evaluate(RandomPolicy(SPEC), "CartPole-v1", 3, seed=0)
        return gather_episodes(played, 1).returns.tolist(), played.returns.tolist()

    for gathered, own in results_of(job):
        assert gathered == own * 2


@slow
def test_vector_rewards_other_rewards_and_a_rank_with_nothing_to_add():
    batch = make_trajectory_batch([3, 2])
    rewards = np.arange(10.0).reshape(5, 2)

    def job(rank):
        scaler = RewardScaler(0.9)
        update_across_ranks(scaler, None)
        update_across_ranks(scaler, batch if rank == 1 else None, rewards=rewards)
        return scaler.std.tolist()

    (alone := RewardScaler(0.9)).update(batch, rewards=rewards)
    assert results_of(job, 3) == [alone.std.tolist()] * 3


@slow
def test_an_error_on_one_rank_is_raised_on_all_and_changes_nothing():
    def job(rank):
        (first, batch, *_), both, errors = batches(), statistics(), []
        normalizer, scaler = both
        for each in both:
            update_across_ranks(each, first)
        before, factor = pickle.dumps(both), np.nan if rank else 1
        for call in (
            lambda: update_across_ranks(normalizer, batch.observations * factor),
            lambda: update_across_ranks(scaler, batch, rewards=batch.rewards * factor),
            lambda: update_across_ranks("scaler" if rank else scaler, batch),
            lambda: gather_episodes([batch] if rank else batch, 1),
            lambda: gather_episodes(batch, 1) if rank else update_across_ranks(scaler, batch),
            lambda: gather_episodes(batch, rank),
        ):
            with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
                call()
            errors.append(f"{caught.typename}: {caught.value}")
        return errors, pickle.dumps(both) == before

    (first, is_unchanged), (second, is_unchanged_too) = results_of(job)
    assert is_unchanged and is_unchanged_too
    for told, own in zip(first[:4], second):
        assert "failed on rank 1" in told and own in told
    assert "rank 1 called gather_episodes" in first[4] and "rank 0 called update" in second[4]
    assert "discounts [0" in first[5] and first[5] == second[5]


@slow
def test_statistics_that_have_drifted_apart_are_refused():
    def job(rank):
        (normalizer := statistics()[0]).update(batch := batches()[0])
        update_across_ranks(normalizer, batch)

    assert all("different statistics already" in str(error) for error in run_job(job))


def test_outside_a_job_they_cover_this_process():
    spaces = gymnasium.spaces
    space = spaces.Dict(a=spaces.Box(-9, 9, (4,)), b=spaces.Discrete(2))
    normalizer, batch = NormalizeObservations(RandomPolicy(SPEC), space), batches()[1]
    update_across_ranks(normalizer, {"a": batch.observations, "b": batch.actions})
    np.testing.assert_allclose(normalizer.std["a"], batch.observations.std(0), rtol=1e-5)
    assert_same_row(gather_episodes(batch, 0.9), batch)


def test_ranks_that_are_not_connected_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        gather_episodes(make_trajectory_batch([1]), 1)
