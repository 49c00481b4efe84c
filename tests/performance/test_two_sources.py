"""Samplers with one seed repeat one another's episode ids, steps and often observations."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest

from tests.performance.test_tracker import pieces, track
from tests.performance.threads import in_threads
from trajkit import StepType, TrajectoryBatch
from trajkit.cli import main
from trajkit.io import Dataset
from trajkit.io._fragments import join_fragments
from trajkit.performance import EpisodeStatistics, EpisodeTracker
from trajkit.sampler import FragmentWorker
from trajkit.testing import make_sampler

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Paid(gymnasium.Env):
    """Pays the action for 7 steps. It shows the step, and the last action if it is `visible`."""

    observation_space = gymnasium.spaces.Discrete(100)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, visible):
        self._visible = visible

    def reset(self, *, seed=None, options=None):
        self._step = 0
        return 0, {}

    def step(self, action):
        self._step += 1
        return self._step + 10 * action * self._visible, float(action), self._step == 7, False, {}


def in_turns(actions, visible, has_totals=False):
    """Batches of two samplers with one seed. Each pays 7 times its action in an episode."""
    runs = []
    for action in actions:
        with make_sampler(
            lambda observations, action=action: np.full(len(observations), action),
            partial(Paid, visible),
            n_workers=1,
            worker_class=FragmentWorker,
            worker_args={"n_envs": 2, "timesteps_per_call": 3},
        ) as sampler:
            runs.append([sampler.obtain_samples(itr, 1, None) for itr in range(7)])
    batches = [batch for pair in zip(*runs) for batch in pair]
    return batches if has_totals else [batch.replace(episode_totals=None) for batch in batches]


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    ("actions", "visible", "has_totals"),
    [((1, 2), True, False), ((1, 1), False, True), ((1, 2), False, True)],
)
def test_the_returns_are_true_where_the_data_settles_them(actions, visible, has_totals, joined):
    batches = in_turns(actions, visible, has_totals)
    returns = track([TrajectoryBatch.concatenate(*batches)] if joined else batches).returns
    assert sorted(returns) == [7 * action for action in actions for _ in range(6)]


def test_twins_with_the_same_figures_need_no_totals():
    assert track(in_turns((1, 1), False)).returns.tolist() == [7] * 12


def test_nothing_is_guessed_where_the_data_does_not():
    batches = in_turns((1, 2), False)
    with pytest.raises(ValueError, match="one sampler"):
        track(batches)
    assert len(track(batches, allow_missing_start=True)) == 0


def test_streams_tell_apart_what_nothing_else_does():
    def in_stream(batch, stream):
        more = {
            "stream_id": np.full(len(batch), stream),
            "lane_step": batch.provenance["start_step"],
        }
        fields = {**batch._fields(), "provenance": {**batch.provenance, **more}}
        return TrajectoryBatch._trusted(batch.env_spec, **fields)

    batches = [in_stream(batch, n % 2) for n, batch in enumerate(in_turns((1, 2), False))]
    assert sorted(track(batches).returns) == [7] * 6 + [14] * 6
    assert sorted(run.rewards.sum() for run in join_fragments(batches)) == [7] * 6 + [14] * 6

    tracker = EpisodeTracker(1)  # a worker that replaces another has its lanes and a new stream
    tracker.update(batches[0])
    tracker.update(batches[1])
    assert tracker.unfinished.stream_ids.tolist() == [1, 1]


def test_a_sampler_that_is_ahead_keeps_its_episodes():
    batches = in_turns((1, 2), True)
    ahead, behind = batches[::2], batches[1::2]
    mixed = [*ahead[:3], *behind[:2], ahead[3], *behind[2:], *ahead[4:]]
    assert sorted(track(mixed).returns) == [7] * 6 + [14] * 6


def test_an_abandoned_episode_does_not_come_back_as_unfinished():
    tracker = EpisodeTracker(1)
    for episode in range(20):
        tracker.update(pieces(provenance={"episode_id": episode})[0])
    tracker.update(pieces(5, provenance={"episode_id": 20})[0])
    tracker.update(pieces(lanes=1, provenance={"episode_id": 21})[0])
    assert tracker.unfinished.episode_ids.tolist() == [21]
    assert len(pickle.dumps(tracker)) < 4000


@pytest.mark.parametrize(("visible", "whole"), [(True, [7] * 6 + [14] * 6), (False, [])])
def test_a_dataset_s_fragments_are_joined_truly_or_not_at_all(tmp_path, capsys, visible, whole):
    dataset = Dataset(tmp_path / "data.traj", "a")
    batches = in_turns((1, 2), visible)
    for batch in [*batches[:2], batches[3], batches[2], *batches[4:]]:  # the second overtakes
        dataset.append(batch)
    runs = list(join_fragments(dataset.batches()))
    assert all(len(set(run.rewards)) == 1 for run in runs)
    assert sum(run.n_steps for run in runs) == dataset.n_steps
    complete = [run for run in runs if run.n_steps == 7 and run.step_types[0] == StepType.FIRST]
    assert sorted(run.rewards.sum() for run in complete) == whole
    main(["inspect", dataset.path])
    assert f"whole episodes     {len(whole)}" in capsys.readouterr().out


def test_threads_take_turns_at_one_tracker():
    tracker = EpisodeTracker(1)

    def feed(lane):
        own = pieces(1, rewards=[1] * 60, lanes=lane, provenance={"episode_id": lane})
        return lambda: EpisodeStatistics.concatenate(*map(tracker.update, own)).returns.tolist()

    assert in_threads(feed(0), feed(1), feed(2)) == [[60]] * 3
