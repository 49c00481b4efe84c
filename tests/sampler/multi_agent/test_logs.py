"""The logs of games, against each agent's pay as a plain loop adds it up."""

import pickle

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

pytest.importorskip("pettingzoo")

import trajkit
from tests.performance.stories import logged, mean
from tests.sampler.multi_agent.games import Scripted, Tavern, factory, ones, play
from trajkit import TrajectoryBatch
from trajkit.cli import main
from trajkit.performance import EpisodeTracker
from trajkit.sampler import LocalSampler

pytestmark = pytest.mark.filterwarnings("error::UserWarning:trajkit")


class Paying(Scripted):
    """Pays each agent from a list with an entry for each tick, and names its task at the start."""

    def __init__(self, pay, task="a", **scripts):
        super().__init__(**scripts)
        self._pay, self._task = pay, task

    def _results(self):
        observations, rewards, *endings, infos = super()._results()
        rewards = {name: self._pay.get(name, [1] * 99)[self._tick] for name in rewards}
        return observations, rewards, *endings, {"a": {"task_name": self._task}} if infos else {}


def rounds(games, count, ticks, update=None, **arguments):
    arguments |= {"n_envs": len(games), "timesteps_per_call": ticks}
    with LocalSampler(factory(**arguments), ones, [games]) as sampler:
        return [sampler.obtain_samples(0, 1, update) for _ in range(count)]


def joined(calls):
    names = dict.fromkeys(name for call in calls for name in call)
    return {n: TrajectoryBatch.concatenate(*[own[n] for own in calls if n in own]) for n in names}


def test_pay_before_the_first_turn_counts():
    game = Paying({"b": [0, 5, 0.5, 0.5]}, a="aaaT", b="waaT")
    batches = play(ones, game)
    assert batches["b"].returns.tolist() == [6]
    for source in (batches, EpisodeTracker(0.5).update(batches), rounds([game], 3, 1)[-1]):
        returns, row = logged(source, 0.5)
        assert (returns["b"], row["b/AverageTeamReturn"]) == ([6], 6)
        assert row["b/AverageDiscountedReturn"] == 5 + 0.5 + 0.25


@pytest.mark.parametrize("script", ["wT", "ww", ".T", "wa"])
def test_an_agent_that_never_acts_counts(script, tmp_path, capsys):
    games = [Paying({"b": [0, 5]}, "x", a="aT", b=script), Paying({"b": [0, -1]}, a="aT", b="aT")]
    batches = play(ones, [games], 2, n_envs=2, limit=1)
    trajkit.save(batches, tmp_path / "games")
    saved = trajkit.load(tmp_path / "games")
    for source in (batches, saved, EpisodeTracker(1).update(batches)):
        returns, row = logged(source)
        assert returns == {"a": [1, 1], "b": [-1, 5]}
        assert row["b/AverageReturn"] == row["b/AverageTeamReturn"] == row["b/NumGames"] == 2
        assert logged(source, by_task=True)[1]["b/x/AverageReturn"] == 5
    assert logged({"a": batches["a"][0]})[0] == {"a": [1], "b": [5]}
    assert logged(batches["a"])[0] == [1, 1]
    main(["inspect", str(tmp_path / "games")])
    assert "mean 2  std 3  min -1" in capsys.readouterr().out


@pytest.mark.parametrize(("script", "total"), [("aaT.", 6), ("aaaT", 9)])
def test_agents_batches_that_are_joined_count_as_one_team(script, total):
    batches = play(ones, Scripted(a=script, b="aaT."), 2)
    both = TrajectoryBatch.concatenate(*batches.values())
    for source in (both, EpisodeTracker(1).update(both)):
        row = logged(source)[1]
        assert (row["NumGames"], row["AverageTeamReturn"]) == (2, total)


def test_an_agent_that_is_listed_after_its_ending_is_not_counted_again():
    assert logged(play(ones, Scripted(a="aaaT", b="aTTT", c="wTTT")))[0] == {
        "a": [6],
        "b": [1],
        "c": [1],
    }


def test_a_game_that_ends_with_no_trajectory_is_reported_with_the_next():
    calls = rounds([Scripted(a="aT..", b="wwwT")], 3, 1)
    rows = [logged(call)[1] for call in calls]
    assert [row["NumGames"] for row in rows] == [0, 1, 1]
    assert (rows[1]["a/AverageTeamReturn"], rows[1]["b/AverageReturn"]) == (1, 6)


def diary(seed, limit):
    """A Tavern game's episodes, as each one's agent, rewards and pay before its first turn."""
    game, episodes, playing, n_moves = Tavern(seed), [], {}, 0
    game.reset()

    def hear(name, reward):
        if name in playing:
            playing[name][1].append(reward)
        else:
            episodes.append((name, [], reward))
            playing[name] = episodes[-1]

    for name in game.agent_iter():
        _, reward, terminated, truncated, _ = game.last()
        if not (terminated or truncated) and n_moves == limit:
            for each in game.agents:
                hear(each, game._cumulative_rewards[each])
            break
        hear(name, reward)
        if terminated or truncated:
            del playing[name]
        n_moves += name in playing
        game.step(1 if name in playing else None)
    return episodes


@pytest.mark.slow
@given(
    st.integers(0, 999),
    st.integers(1, 9),
    st.sampled_from([None, {"pair": ["ann", "cat"]}]),
    st.sampled_from([None, 4]),
    st.sampled_from([None, ones]),
)
@example(362, 2, None, 4, None)  # the tracker misses an agent that never acts
def test_each_game_is_logged_once_and_whole(seed, ticks, teams, limit, update):
    def team_of(name):
        return "pair" if teams and name in teams["pair"] else name

    expected = {}
    for name, rewards, early in diary(seed, limit):
        discounted = early + sum(reward * 0.5**t for t, reward in enumerate(rewards))
        expected.setdefault(team_of(name), []).append(
            (early + sum(rewards), discounted, len(rewards))
        )
    whole = play(ones, Tavern(seed), teams=teams, limit=limit)
    calls = rounds([Tavern(seed)], 60 // ticks + 1, ticks, update, teams=teams, limit=limit)
    tracker, n_games = EpisodeTracker(0.5), 0

    # Every game is the same, so the first one's figures are those of any number of them.
    first_game = [
        {
            name: own[chosen]
            for name, own in call.items()
            if (chosen := own.episode_infos["game_id"] == 0).any()
        }
        for call in calls
    ]
    for source, count in ((whole, 1), (joined(first_game), 1), (joined([whole, whole]), 2)):
        _, row = logged(pickle.loads(pickle.dumps(source)), 0.5)
        assert row["NumGames"] == count
        for team, episodes in expected.items():
            totals = [sum(episode[0] for episode in episodes), *map(mean, zip(*episodes))]
            keys = "TeamReturn", "Return", "DiscountedReturn", "Length"
            assert [row[f"{team}/Average{key}"] for key in keys] == pytest.approx(totals)
            assert row[f"{team}/NumTrajs"] == count * len(episodes)
    for number, call in enumerate(calls):
        _, row = logged(call, 0.5)
        n_games += row["NumGames"]
        for team, episodes in expected.items():
            assert row.get(f"{team}/NumGames", 0) == row["NumGames"]
            if row["NumGames"]:
                total = sum(episode[0] for episode in episodes)
                assert row[f"{team}/AverageTeamReturn"] == pytest.approx(total)
        if seed % 2 or number % 3:  # a tracker agrees, also one that misses batches
            assert logged(tracker.update(call), 0.5)[1] == pytest.approx(row, nan_ok=True)
    over = [
        own.episode_infos["game_id"][own.episode_infos["game_over"]]
        for call in calls
        for own in call.values()
    ]
    assert n_games == len(np.unique(np.concatenate(over))) > 0


def test_replaced_rewards_are_summed_in_whole_games_and_refused_in_fragments():
    game, teams = Scripted(a="aT..", b="wwaT"), {"both": ["a", "b"]}
    whole, calls = play(ones, game, teams=teams), rounds([game], 2, 2, teams=teams)
    doubled = [
        {"both": own["both"].replace(rewards=2 * own["both"].rewards)} for own in (whole, *calls)
    ]
    assert logged(doubled[0])[1]["both/AverageTeamReturn"] == 2 * 1 + 3 + 2 * 3
    with pytest.raises(ValueError, match=r"A game ends.*EpisodeTracker"):
        logged(doubled[2])
    tracker = EpisodeTracker(1)
    tracker.update(doubled[1])
    assert tracker.update(doubled[2])["both"].games.returns.tolist() == [11]
