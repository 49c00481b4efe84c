"""One rule for joining fragments and one for following lanes, wherever they are applied."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import Discrete, Graph, Sequence, Text
from hypothesis import given
from hypothesis import strategies as st

from tests.performance.stories import Count, zeros
from trajkit import Collector, TrajectoryBatch
from trajkit.io._fragments import join_fragments
from trajkit.performance import EpisodeTracker
from trajkit.replay import ReplayBuffer
from trajkit.returns import RewardScaler, discounted_returns, gae
from trajkit.testing import (
    assert_batches_equal,
    make_env_spec,
    make_fragments,
    make_trajectory_batch,
)
from trajkit.testing.strategies import trajectory_batches

join = TrajectoryBatch.concatenate


def collect(count=1, steps=16, n_envs=2, seed=0, env=Count, **options):
    with Collector(env, zeros, steps=steps, n_envs=n_envs, seed=seed, **options) as collector:
        return [collector.collect() for _ in range(count)]


def test_is_whole_and_returns():
    batch = make_trajectory_batch(
        endings=["terminal", "timeout", "fragment", "terminal"],
        rewards=[[1, 2], [4], [8], [16, 1]],
        start_steps=[0, 0, 0, 3],
    )
    assert batch.is_whole.tolist() == [True, True, False, False]
    with pytest.raises(ValueError, match=r"Trajectory 2 .*join_fragments.*is_whole"):
        _ = batch.returns
    returns = batch[batch.is_whole].returns
    assert (returns.tolist(), returns.dtype, returns.flags.writeable) == ([3, 4], float, False)
    wide = make_trajectory_batch([2], rewards=np.full((2, 3), 100, np.int8))
    assert wide.returns.tolist() == [[200] * 3]


@given(trajectory_batches(), st.integers(1, 4), st.randoms(use_true_random=False))
def test_joining_undoes_cutting_in_any_order(batch, length, random):
    pieces = batch.chunk(length)
    if batch.provenance is None:
        assert pieces.join_fragments() == pieces
        return
    assert_batches_equal(pieces.join_fragments(), batch, dtypes=True, provenance=True)
    joined = pieces[random.sample(range(len(pieces)), len(pieces))].join_fragments()
    assert_batches_equal(joined[joined.provenance["episode_id"].argsort()], batch)


def test_a_cut_is_that_piece_of_a_chunk():
    batch = make_trajectory_batch([3, 9], frame_stack=3, start_steps=[0, 2], lanes=0)
    for index, piece in enumerate(batch[1].chunk(3)):
        assert_batches_equal(batch.cut(-1, 3 * index, 3 * index + 3), piece, provenance=True)
    assert_batches_equal(batch.cut(0, 0, 3), batch[0], provenance=True)
    for start, stop in ((-1, 2), (2, 2), (0, 4)):
        with pytest.raises(ValueError, match="has 3 steps"):
            batch.cut(0, start, stop)
    with pytest.raises(IndexError, match="No trajectory 2"):
        batch.cut(2, 0, 1)


def test_discounted_returns_refuse_a_samplers_cut():
    (batch,) = collect(steps=4, n_envs=1)
    mine = make_trajectory_batch(None, "fragment", batch.env_spec, [[1, 1]])
    listed = batch.from_trajectory_list(batch.env_spec, batch.to_trajectory_list())
    for source in (batch, join(mine, batch), listed):
        with pytest.raises(ValueError, match=r"cut in mid-episode.*last_values"):
            discounted_returns(source, 1)
    assert discounted_returns(batch, 1, [6]).tolist() == [10, 9, 8, 7]
    assert discounted_returns(join(mine, batch)[0], 1).tolist() == [2, 1]


@pytest.mark.parametrize("seeds", [(0, 1), (0, 0)])
def test_the_lanes_of_two_collectors_stay_apart(seeds):
    both = join(*[collect(seed=seed, max_episode_length=8)[0] for seed in seeds])
    assert both.to_time_major().rewards.shape == (8, 4)
    _, returns = gae(both, np.zeros(32), np.zeros(4), 1, 1, episodic=False)
    assert returns[::8].tolist() == [8] * 4

    first, second = (
        collect(3, seed=seed, env=partial(Count, pay=n)) for n, seed in enumerate(seeds)
    )
    view = join(*first, *second).to_time_major()
    assert view.valids.all() and view.rewards.sum(0).tolist() == [0, 0, 24, 24]


def test_a_gap_starts_another_lane():
    first, _, third = collect(3, steps=10, n_envs=1)
    both = join(first, third)
    assert both.to_time_major().rewards.shape == (10, 2)
    assert discounted_returns(both, 1, episodic=False)[0] == 10
    assert discounted_returns(join(*collect(3, steps=10, n_envs=1)), 1, episodic=False)[0] == 30


def test_a_lane_in_reverse_without_step_counts():
    pieces = make_trajectory_batch([4], lanes=0).chunk(2)[::-1]
    assert pieces.to_time_major().valids.sum() == 4


def test_replay_joins_fragments_that_came_with_hand_built_data():
    real = join(*collect(6, steps=2))
    mine = make_trajectory_batch([1, 2], env_spec=real.env_spec, rewards=0)
    at_once, in_turn = (ReplayBuffer(real.env_spec, 50, n_step=3, discount=1, seed=0) for _ in "ab")
    at_once.add(join(mine, real))
    in_turn.add(mine)
    in_turn.add(real)
    ours, theirs = at_once.sample(200), in_turn.sample(200)
    assert ours.rewards.max() == 3 and ours.rewards.tolist() == theirs.rewards.tolist()
    ours, theirs = (own.sample_sequences(50, 4, cross_episodes=True) for own in (at_once, in_turn))
    assert ours.step_ids.tolist() == theirs.step_ids.tolist()


def test_a_scaler_keeps_samplers_apart():
    (first, _), (_, other) = (collect(2, steps=2, n_envs=1, seed=seed) for seed in (0, 1))
    scaler = RewardScaler(1)
    scaler.update(first)
    scaler.update(other)
    assert scaler.std == np.std([1, 2, 1, 2])


@pytest.mark.parametrize("space", [Sequence(Discrete(3)), Graph(Discrete(2), None), Text(4)])
def test_a_scaler_follows_observations_of_no_fixed_shape(space):
    whole = make_trajectory_batch([6, 6], env_spec=make_env_spec(space), rewards=1)
    scaler = RewardScaler(1)
    for batch in make_fragments(whole, ticks=2):
        scaler.update(batch)
    assert scaler.std == pytest.approx(np.std(range(6)))


def tangle(seed):
    """Three made-up samplers' batches in turns, some lost. Two have one seed; little is seen."""
    rng, spec, runs = np.random.default_rng(seed), make_env_spec(Discrete(2), Discrete(2)), []
    for number, stream in enumerate([0, 0, 1]):
        lengths = rng.integers(1, 6, 6) if rng.random() < 0.5 else np.full(6, 4)
        names = 100 * number + np.arange(lengths.sum())  # each step's reward is its own
        whole = make_trajectory_batch(lengths, env_spec=spec, rewards=names, seed=rng.integers(2))
        runs.append(make_fragments(whole, ticks=2, stream_id=stream))
    batches = []
    while runs := [run for run in runs if run]:
        batch = runs[rng.integers(len(runs))].pop(0).replace(episode_totals=None)
        if rng.random() < 0.9:
            batches.append(batch)
    return batches


def naive_links(batches):
    """For each step's name: that of the next in its episode, and that of the next in its lane."""
    waiting, within, across = [], {}, {}
    for piece in (piece for batch in batches for piece in batch):
        own = {key: int(column[0]) for key, column in piece.provenance.items()}
        if own["start_step"]:
            key = own["stream_id"], own["episode_id"], own["start_step"], piece.observations[0]
        else:
            key = own["stream_id"], own["lane"], own["lane_step"]
        if len(fitting := [entry for entry in waiting if entry[0] == key]) == 1:
            waiting.remove(fitting[0])
            (within if own["start_step"] else across)[fitting[0][1]] = piece.rewards[0]
        within.update(zip(piece.rewards[:-1], piece.rewards[1:]))
        if piece.step_types[-1] < 2:
            step = own["start_step"] + piece.n_steps
            key = own["stream_id"], own["episode_id"], step, piece.last_observations[0]
        else:
            key = own["stream_id"], own["lane"], own["lane_step"] + piece.n_steps
        waiting.append((key, piece.rewards[-1]))
    return within, across


def links_in(runs):
    return {step: following for run in runs for step, following in pairwise(run)}


@given(st.integers(0, 10**6))
def test_every_consumer_joins_the_same_fragments(seed):
    batches = tangle(seed)
    within, across = naive_links(batches)
    assert links_in(run.rewards for run in join_fragments(batches)) == within

    buffer = ReplayBuffer(batches[0].env_spec, 200, seed=0)
    tracker, returns = EpisodeTracker(1, allow_missing_start=True), []
    for batch in batches:
        buffer.add(batch)
        returns += tracker.update(batch).returns.tolist()
    for crosses, expected in ((False, within), (True, within | across)):
        drawn = buffer.sample_sequences(3000, 2, cross_episodes=crosses)
        assert links_in(drawn.rewards[drawn.valids[:, 1]]) == expected
    whole = [run.returns[0] for run in join_fragments(batches) if run.is_whole[0]]
    assert sorted(returns) == sorted(whole)

    # Within one batch, a trajectory that nothing earlier fits may also take a later one.
    everything = join(*batches)
    assert links_in(run.rewards for run in everything.join_fragments()).items() >= within.items()
    lanes = everything.to_time_major()
    found = links_in(rewards[valid] for rewards, valid in zip(lanes.rewards.T, lanes.valids.T))
    assert found.items() >= across.items()
    assert all((step < 200) == (following < 200) for step, following in found.items())
