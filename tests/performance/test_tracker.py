import math
import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st

from tests.data.naive import stack_infos
from tests.performance import naive
from trajkit import TrajectoryBatch, log_multitask_performance, log_performance
from trajkit.performance import EpisodeStatistics, EpisodeTracker
from trajkit.testing import make_env_spec, make_trajectory_batch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def pieces(length=2, **options):
    """An episode of the rewards 1, 2, 4, 8, 16 in lane 0, cut up, with no totals to go by."""
    options = {"rewards": [1, 2, 4, 8, 16], "lanes": 0, **options}
    return make_trajectory_batch(**options).chunk(length).replace(episode_totals=None).split()


def track(batches, discount=0.5, **options):
    tracker = EpisodeTracker(discount, **options)
    return EpisodeStatistics.concatenate(*map(tracker.update, batches))


def test_an_episode_is_unfinished_until_it_ends():
    tracker = EpisodeTracker(0.5)
    assert len(tracker.unfinished) == 0
    *early, last = pieces()
    for batch, so_far in zip(early, [3, 15]):
        assert len(tracker.update(batch)) == 0
        assert tracker.unfinished.returns.tolist() == [so_far]
    tracker = pickle.loads(pickle.dumps(tracker))
    finished = tracker.update(last)
    assert finished.returns.tolist() == [31]
    assert finished.discounted_returns.tolist() == finished.lengths.tolist() == [5]
    assert finished.terminated.tolist() == [True]
    assert finished.successes is None
    assert len(tracker.unfinished) == 0


@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([0, 0.9, 1]), st.booleans())
def test_any_cutting_gives_the_whole_episodes(seed, length, discount, has_totals):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 12, 9)
    whole = make_trajectory_batch(
        lengths,
        [*rng.choice(["terminal", "timeout"], 6), *["fragment"] * 3],
        make_env_spec(Dict({"a": Box(-1, 1, (2,)), "b": Discrete(5)})),
        tasks=range(9),
        lanes=np.arange(9) % 3,
        env_infos={"success": rng.random(lengths.sum()) < 0.1},
    )
    cut = whole.chunk(length) if has_totals else whole.chunk(length).replace(episode_totals=None)
    # The lanes take turns at random, and each keeps its own order.
    order = np.empty(len(cut), int)
    order[np.argsort(rng.permutation(cut.provenance["lane"]), kind="stable")] = np.argsort(
        cut.provenance["lane"], kind="stable"
    )
    calls = np.split(order, np.flatnonzero(rng.random(len(cut) - 1) < 0.3) + 1)
    tracker = EpisodeTracker(discount)
    finished = EpisodeStatistics.concatenate(*[tracker.update(cut[call]) for call in calls])

    has_ended = cut.step_types[np.cumsum(cut.lengths) - 1] > 1
    ending_order = cut.provenance["episode_id"][order][has_ended[order]]
    assert finished.episode_ids.tolist() == ending_order.tolist()
    assert tracker.unfinished.episode_ids.tolist() == [6, 7, 8]
    found = EpisodeStatistics.concatenate(finished, tracker.unfinished)
    found = found[np.argsort(found.episode_ids)]
    assert found.tasks() == [f"Task #{task}" for task in range(9)]
    expected = naive.episodes(whole, discount)
    for key, values in {
        "return": found.returns,
        "discounted": found.discounted_returns,
        "length": found.lengths,
        "terminated": found.terminated,
        "success": found.successes,
    }.items():
        assert values.tolist() == pytest.approx([episode[key] for episode in expected])


def test_logs_as_the_whole_episodes_would(performance_log):
    rewards = np.random.default_rng(0).normal(size=(12, 2))
    whole = make_trajectory_batch([5, 3, 4], rewards=rewards, tasks=list("aba"), lanes=0)
    for episodes in (whole, track(whole.chunk(2))):
        log_performance(0, episodes, 0.5)
        log_multitask_performance(0, episodes, 0.5)
        rows = performance_log.rows()
    assert rows[1] == pytest.approx(rows[0])


def test_logs_nan_until_an_episode_ends(performance_log):
    none = track(pieces()[:1])
    assert log_performance(0, none, 0.5) == []
    assert log_multitask_performance(0, none, 0.5, {0: "a"}) == []
    (row,) = performance_log.rows()
    for prefix in ("Evaluation", "a", "Average", "TaskAverage"):
        figures = naive.under(prefix, row)
        assert figures.pop("NumTrajs") == 0
        assert all(map(math.isnan, figures.values()))


def test_infos_that_only_one_fragment_has():
    first, middle, last = pieces()
    middle = middle.replace(env_infos=stack_infos([{}, {"success": 1.0, "task_name": "a"}]))
    last = last.replace(env_infos={"task_name": np.array(["b"])})
    finished = track([first, middle, last])
    assert finished.successes.tolist() == [True]
    assert finished.tasks() == ["a"]


def test_an_abandoned_episode_is_forgotten():
    tracker = EpisodeTracker(1)
    tracker.update(pieces()[0])
    tracker.update(pieces(lanes=1, provenance={"episode_id": 1})[0])
    again = pieces(rewards=[7, 7, 7], provenance={"episode_id": 2})
    assert len(tracker.update(again[0])) == 0
    assert tracker.unfinished.episode_ids.tolist() == [2, 1]
    assert tracker.update(again[1]).returns.tolist() == [21]


def test_a_second_run_may_repeat_the_ids():
    runs = [*pieces()[:2], *pieces(rewards=[1] * 5, seed=1)]
    assert track(runs).returns.tolist() == [5]
    assert track([TrajectoryBatch.concatenate(*runs)]).returns.tolist() == [5]


@pytest.mark.parametrize("fault", ["no start", "a gap", "another observation", "another id"])
def test_fragments_that_do_not_continue_are_refused_or_left_out(fault):
    first, middle, last = pieces()
    batches = {
        "no start": [middle, last],
        "a gap": [first.replace(last_observations=middle.last_observations), last],
        "another observation": [first, *pieces(seed=1)[1:]],
        "another id": [first, *pieces(provenance={"episode_id": 1})[1:]],
    }[fault]
    with pytest.raises(ValueError, match=r"has not seen them all.*allow_missing_start=True"):
        track(batches)
    assert len(track(batches, allow_missing_start=True)) == 0


def test_nan_observations_still_join():
    assert len(track(pieces(observations=np.full((5, 4, 3, 2), np.nan, np.float32)))) == 1


def test_agents_are_tracked_apart(performance_log):
    tracker = EpisodeTracker(1)
    hider, seeker = pieces(3), pieces(3, rewards=[1] * 5)
    tracker.update({"hider": hider[0], "seeker": seeker[0]})
    assert log_performance(0, tracker.update({"hider": hider[1]}), 1) == {"hider": [31]}
    assert tracker.unfinished["seeker"].returns.tolist() == [3]
    with pytest.raises(ValueError, match="for each sampler"):
        tracker.update(seeker[1])


def test_an_error_leaves_the_tracker_as_it_was():
    tracker = EpisodeTracker(1)
    first, last = pieces(3)
    tracker.update(first)
    with pytest.raises(ValueError, match="no provenance"):
        tracker.update(last.replace(provenance=None))
    with pytest.raises(ValueError, match="observations must have one structure"):
        tracker.update(pieces(env_spec=make_env_spec(Discrete(3)))[0])
    with pytest.raises(ValueError, match="returns must have one structure"):
        tracker.update(last.replace(rewards=np.ones((2, 3))))
    with pytest.raises(TypeError, match="got a list"):
        tracker.update([last])
    assert tracker.update(last).returns.tolist() == [31]


def test_whole_episodes_need_no_provenance():
    episodes = track([make_trajectory_batch(rewards=[[1, 2], [4]])] * 2)
    assert episodes.returns.tolist() == [3, 4, 3, 4]
    assert episodes[-3:].lengths.tolist() == [1, 2, 1]
    assert not pickle.loads(pickle.dumps(episodes)).returns.flags.writeable


def test_discounts_must_agree():
    with pytest.raises(ValueError, match=r"tracked with 0\.5"):
        log_performance(0, track(pieces()), 0.9)
    with pytest.raises(ValueError, match="discounts"):
        EpisodeStatistics.concatenate(track(pieces()), track(pieces(), 0.9))
