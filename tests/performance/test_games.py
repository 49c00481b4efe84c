"""Counting games, and a team's return for a game."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trajkit import TrajectoryBatch, log_multitask_performance, log_performance
from trajkit.performance import EpisodeStatistics, EpisodeTracker
from trajkit.testing import make_trajectory_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def episode(game, lane, rewards, *, number=0, task="a"):
    return make_trajectory_batch(
        rewards=[rewards],
        lanes=lane,
        tasks=[task],
        provenance={"episode_id": 100 * game + 10 * lane + number},
        episode_infos={"game_id": np.array([game])},
    )


def test_real_games_directly_and_through_a_tracker(performance_log):
    pytest.importorskip("pettingzoo")
    from tests.sampler.multi_agent.games import Scripted, ones, play

    game = Scripted(ann="aaaT", bob="aT..", cat="aaT.")  # they earn 6, 1 and 3
    batches = play(ones, game, 4, teams={"pair": ["ann", "bob"], "lone": ["cat"]})
    for episodes in (batches, EpisodeTracker(1).update(batches)):
        log_performance(0, episodes, 1, "")
        row = performance_log.rows()[-1]
        assert row["NumGames"] == row["pair/NumGames"] == row["lone/NumTrajs"] == 4
        assert (row["pair/NumTrajs"], row["pair/AverageReturn"]) == (8, 3.5)
        assert (row["pair/AverageTeamReturn"], row["lone/AverageTeamReturn"]) == (7, 3)


def test_games_by_task(performance_log):
    join = TrajectoryBatch.concatenate
    red = join(episode(0, 0, [1]), episode(0, 1, [2]), episode(1, 0, [5], task="b"))
    log_multitask_performance(0, {"red": red, "blue": episode(2, 2, [4])}, 1)
    (row,) = performance_log.rows()
    assert (row["NumGames"], row["red/a/NumGames"], row["red/TaskAverage/NumGames"]) == (3, 1, 2)
    assert [row[f"red/{task}/AverageTeamReturn"] for task in ("a", "b", "Average")] == [3, 5, 4]


def test_a_game_counts_once_its_last_agent_has_ended(performance_log):
    tracker = EpisodeTracker(1)
    start, rest = episode(0, 1, [2, 4]).chunk(1)
    log_performance(0, tracker.update({"red": episode(0, 0, [1]), "blue": start}), 1, "")
    (first,) = performance_log.rows()
    log_performance(1, finished := tracker.update({"blue": rest}), 1, "")
    _, second = performance_log.rows()
    assert (first["NumGames"], first["red/NumTrajs"]) == (0, 1)
    assert math.isnan(first["red/AverageTeamReturn"])
    assert (second["NumGames"], second["red/NumTrajs"]) == (1, 0)
    assert (second["red/AverageTeamReturn"], second["blue/AverageTeamReturn"]) == (1, 6)
    assert len(finished["blue"][-1:].games) == 1
    assert len(finished["blue"][:0].games) == 0


def test_an_abandoned_game_is_not_counted():
    tracker = EpisodeTracker(1)
    tracker.update({"red": episode(0, 0, [1]), "blue": episode(0, 1, [2, 4]).chunk(1)[0]})
    for game in range(1, 12):
        finished = tracker.update({"red": episode(game, 0, [8]), "blue": episode(game, 1, [9])})
        assert [own.games.game_ids.tolist() for own in finished.values()] == [[game]] * 2


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_any_cutting_gives_each_team_s_return_once(seed, ticks):
    """Three games in a row, whose four agents come and go, with gaps in which nobody plays."""
    rng = np.random.default_rng(seed)
    steps, expected, now, ends = [], {}, 0, []  # a step is its tick, team, game and batch
    for game in range(3):
        for lane, team in enumerate(["red", "red", "red", "blue"]):
            tick = now
            for number in range(rng.integers(lane == 0, 3)):
                tick += rng.integers(4)
                rewards = rng.integers(9, size=rng.integers(1, 5)).tolist()
                expected[team, game] = expected.get((team, game), 0) + sum(rewards)
                for step in episode(game, lane, rewards, number=number).chunk(1):
                    steps.append((tick, team, game, step))
                    tick += 1
        now = max(step[0] for step in steps) + 1
        ends.append(now)

    tracker, found = EpisodeTracker(1), []
    for start in range(0, now, ticks):
        call = {}
        for tick, team, game, step in steps:
            if start <= tick < start + ticks:
                infos = {**step.episode_infos, "game_over": np.array([ends[game] <= start + ticks])}
                call.setdefault(team, []).append(step.replace(episode_infos=infos))
        batches = {team: TrajectoryBatch.concatenate(*own) for team, own in call.items()}
        for team, finished in tracker.update(batches).items():
            games = EpisodeStatistics.concatenate(finished).games
            found += [((team, game), total) for game, total in zip(games.game_ids, games.returns)]
    assert sorted(found) == sorted(expected.items())
