"""Each method against a loop over rows."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from hypothesis import given
from hypothesis import strategies as st

from tests.data import naive
from trajkit import StepType, TimeStepBatch, TrajectoryBatch
from trajkit.testing import (
    assert_batches_equal,
    make_awkward_batch,
    make_env_spec,
    make_trajectory_batch,
)
from trajkit.testing.strategies import env_specs, trajectory_batches


def test_next_observations_cross_no_boundary():
    batch = make_trajectory_batch([10, 20])
    assert np.array_equal(batch.next_observations[9], batch.last_observations[0])
    assert np.array_equal(batch.next_observations[10], batch.observations[11])
    assert np.array_equal(batch.next_observations[29], batch.last_observations[1])


def test_next_observations_do_not_round_a_wider_last_observation():
    batch = make_trajectory_batch(
        [2],
        env_spec=make_env_spec(Box(0, 9, ())),
        observations=np.array([0, 1]),
        last_observations=np.array([1.5]),
    )
    assert batch.next_observations.tolist() == [1, 1.5]


PER_TRAJECTORY = {"episode_infos", "last_agent_infos", "history", "provenance", "episode_totals"}


@given(trajectory_batches())
def test_flat_columns_split_and_paths(batch):
    expected = naive.trajectories(batch)
    assert (len(batch), batch.n_steps) == (len(expected), sum(map(len, expected)))
    assert [naive.step_at(batch, row) for row in range(batch.n_steps)] == naive.steps(batch)

    assert [naive.trajectories(part) for part in batch.split()] == [[one] for one in expected]
    joined = TrajectoryBatch.concatenate(*batch.split())
    assert_batches_equal(joined, batch, dtypes=True, provenance=True)

    paths = batch.to_trajectory_list()
    assert len(paths) == len(expected)
    for path, steps in zip(paths, expected):
        assert path.keys() - PER_TRAJECTORY == steps[0].keys()
        rows = range(len(path["rewards"]))
        assert [naive.step_at(SimpleNamespace(**path), row) for row in rows] == steps
    rebuilt = TrajectoryBatch.from_trajectory_list(batch.env_spec, paths)
    assert_batches_equal(rebuilt, batch, dtypes=True, provenance=not batch.is_whole.all())


@given(env_specs().flatmap(lambda s: st.lists(trajectory_batches(s), min_size=1, max_size=3)))
def test_concatenate(parts):
    joined = TrajectoryBatch.concatenate(*parts)
    assert naive.trajectories(joined) == [one for part in parts for one in naive.trajectories(part)]
    assert joined.prev_rewards.tolist() == [r for part in parts for r in part.prev_rewards]
    assert (joined.provenance is None) == all(part.provenance is None for part in parts)
    assert joined.replace() == joined  # which validates it


def test_concatenate_ignores_the_limit_but_not_the_spaces():
    def batch(space, limit):
        return make_trajectory_batch([2], env_spec=make_env_spec(space, None, limit))

    joined = TrajectoryBatch.concatenate(batch(Discrete(3), 5), batch(Discrete(3), 9))
    assert joined.env_spec.max_episode_length == 9
    with pytest.raises(ValueError, match="env_spec must have the same spaces"):
        TrajectoryBatch.concatenate(batch(Discrete(3), 5), batch(Discrete(4), 5))


@pytest.mark.parametrize("order", [1, -1])
def test_concatenate_refuses_flat_beside_structured(order):
    # With two rows, the flat array is as long as the tuple.
    spec = make_env_spec(Tuple([Discrete(2), Discrete(3)]))
    batch = make_trajectory_batch([1, 1], env_spec=spec)
    flat = batch.replace(
        observations=spec.observation_space.flatten_n(batch.observations),
        last_observations=spec.observation_space.flatten_n(batch.last_observations),
    )
    with pytest.raises(ValueError, match="observations must have one structure"):
        TrajectoryBatch.concatenate(*[batch, flat][::order])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
def test_lengths_of_any_integer_dtype(dtype):
    expected = make_trajectory_batch([120, 100, 90], provenance=True)
    batch = expected.replace(lengths=expected.lengths.astype(dtype))
    for derive in (
        lambda batch: batch[[2, 0]],
        lambda batch: batch.chunk(200),
        lambda batch: batch.split()[2],
        lambda batch: TrajectoryBatch.concatenate(batch, expected).replace(),
    ):
        assert_batches_equal(derive(batch), derive(expected))
    assert np.array_equal(batch.to_time_major().rewards, expected.to_padded().rewards.T)


@given(trajectory_batches(), st.data())
def test_indexing(batch, data):
    count = len(batch)
    positions = st.integers(-count, count - 1)
    index = data.draw(
        positions
        | st.slices(count)
        | st.lists(positions, max_size=5)
        | st.lists(st.booleans(), min_size=count, max_size=count).map(np.array)
    )
    chosen = np.arange(count)[index].reshape(-1).tolist()
    if not chosen:
        with pytest.raises(ValueError, match="at least one trajectory"):
            batch[index]
        return
    expected = TrajectoryBatch.concatenate(*[batch.split()[number] for number in chosen])
    assert_batches_equal(batch[index], expected, dtypes=True, provenance=True)


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (8, IndexError),
        (-9, IndexError),
        ([0, 8], IndexError),
        (np.ones(3, bool), IndexError),
        (1.0, IndexError),
        ("rewards", TypeError),
        ((0, 1), TypeError),
        (True, TypeError),
        (np.True_, TypeError),
    ],
    ids=repr,
)
def test_bad_indices(trajectory_batch, index, error):
    with pytest.raises(error):
        trajectory_batch[index]


def path(n_observations, **fields):
    observations = np.arange(n_observations)
    return {"observations": observations, "actions": [1, 0, 1], "rewards": [1, 2, 3], **fields}


def from_paths(*paths):
    return TrajectoryBatch.from_trajectory_list(make_env_spec(Discrete(9), Discrete(2)), paths)


def test_paths_with_and_without_their_final_observation():
    batch = from_paths(
        path(4, dones=[0, 0, 0]),
        path(3, dones=[False, False, True]),
        path(3, step_types=[0, 1, 3], next_observations=[1, 2, 8]),
    )
    assert batch.observations.tolist() == [0, 1, 2] * 3
    assert batch.last_observations.tolist() == [3, 0, 8]
    assert batch.last_observation_known.tolist() == [True, False, True]
    assert batch.step_types.tolist() == [0, 1, 1, 0, 1, 2, 0, 1, 3]


def test_a_path_without_its_final_observation_is_not_bootstrapped_from():
    batch = from_paths(path(3, step_types=[0, 1, 3]))
    assert batch.last_observation_known.tolist() == [False]
    assert TimeStepBatch.from_trajectory_batch(batch).next_observations.tolist() == [1, 2]


def fragments():
    return make_trajectory_batch(
        [3, 1, 2],
        ["timeout", "terminal", "fragment"],
        start_steps=[0, 4, 2],
        frame_stack=3,
        episode_infos={"level": np.arange(3)},
        last_agent_infos={"value": np.arange(3.0)},
        last_observation_known=np.array([False, True, True]),
    )


def test_paths_keep_what_each_trajectory_has():
    batch = fragments()
    rebuilt = TrajectoryBatch.from_trajectory_list(batch.env_spec, batch.to_trajectory_list())
    assert rebuilt == batch
    assert rebuilt.last_agent_infos["value"].tolist() == [0, 1, 2]
    assert np.array_equal(rebuilt.history["observations"], batch.history["observations"])


def test_a_changed_path_loses_that_part_of_its_history():
    batch = fragments()
    paths = [{**path, "rewards": 2 * path["rewards"]} for path in batch.to_trajectory_list()]
    rebuilt = TrajectoryBatch.from_trajectory_list(batch.env_spec, paths)
    assert np.array_equal(rebuilt.prev_actions, batch.prev_actions)
    with pytest.raises(ValueError, match="prev_rewards is unknown"):
        rebuilt.prev_rewards  # noqa: B018


def test_paths_are_copied():
    given_path = path(4, dones=np.zeros(3, bool), env_infos={"a": np.zeros(3)})
    batch = from_paths(given_path)
    for array in naive.arrays(given_path):
        array[...] = 1
    assert batch.observations.tolist() == [0, 1, 2]
    assert not batch.env_infos["a"].any()


@pytest.mark.parametrize(
    ("bad", "phrase"),
    [
        (path(4), "step_types or dones"),
        (path(5, dones=[0, 0, 1]), "batch dimension of observations"),
        (path(3, dones=[0, 0, 1], next_observations=[1, 7, 3]), r"next_observations\[1\] is not"),
        ({"observations": [0]}, "actions, rewards"),
        (path(1, dones=[], rewards=[]), "at least one step"),
    ],
)
def test_a_bad_path_is_named(bad, phrase):
    with pytest.raises(ValueError, match=rf"paths\[1\].*{phrase}"):
        from_paths(path(4, dones=[0, 0, 1]), bad)


def test_replace(trajectory_batch):
    rewards = np.ones(trajectory_batch.n_steps)
    replaced = trajectory_batch.replace(rewards=rewards)
    assert replaced.rewards is rewards
    assert replaced.observations is trajectory_batch.observations
    assert replaced.replace(rewards=trajectory_batch.rewards) == trajectory_batch != replaced
    with pytest.raises(ValueError, match="Rewards tensor"):
        trajectory_batch.replace(rewards=rewards[1:])
    with pytest.raises(TypeError, match="no field reward"):
        trajectory_batch.replace(reward=rewards)


def test_replacing_terminals_keeps_timeouts_and_starts():
    batch = make_trajectory_batch([2, 2, 2], ["timeout", "terminal", "fragment"], start_steps=1)
    replaced = batch.replace(terminals=np.arange(6) == 5)
    assert replaced.step_types.tolist() == [1, 3, 1, 1, 1, 2]


def test_replace_does_not_keep_computed_columns(trajectory_batch):
    before = trajectory_batch.next_observations
    assert trajectory_batch.terminals.any()
    replaced = trajectory_batch.replace(
        observations=-trajectory_batch.observations,
        step_types=np.full(trajectory_batch.n_steps, StepType.MID),
    )
    assert np.array_equal(replaced.next_observations[0], -before[0])
    assert not replaced.terminals.any()


@given(trajectory_batches(), st.integers(1, 30), st.integers(0, 9))
def test_minibatches(batch, size, seed):
    expected = naive.steps(batch)
    minibatches = list(batch.minibatches(size, np.random.default_rng(seed)))
    assert sorted(row for rows, _ in minibatches for row in rows) == list(range(batch.n_steps))
    assert all(len(steps) == size for _, steps in minibatches[:-1])
    for rows, steps in minibatches:
        assert len(rows) == len(steps) <= size
        assert [naive.step_at(steps, i) for i in range(len(steps))] == [expected[r] for r in rows]


def test_minibatches_shuffle_by_the_generator_given(trajectory_batch):
    def order(rng):
        return next(trajectory_batch.minibatches(50, rng))[0].tolist()

    rng = np.random.default_rng(1)
    assert order(1) == order(rng) != order(rng)
    with pytest.raises(ValueError, match="size must be an integer of at least 1"):
        trajectory_batch.minibatches(0, rng)


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: {"observations": -batch.observations},
        lambda batch: {"last_observations": -batch.last_observations},
        lambda batch: {"actions": batch.actions + 1},
        lambda batch: {"rewards": batch.rewards + 1},
        lambda batch: {"step_types": np.array([0, 1, 1, 1])},
        lambda batch: {"lengths": np.array([1, 3])},
        lambda batch: {"env_infos": {}},
        lambda batch: {"agent_infos": {**batch.agent_infos, "hidden": np.zeros(4)}},
        lambda batch: {"episode_infos": {"a": np.zeros(2)}},
        lambda batch: {"last_agent_infos": {"a": np.zeros(2)}},
        lambda batch: {"history": {"reward": np.ones(2)}},
        lambda batch: {"env_spec": make_env_spec(max_episode_length=9)},
    ],
)
def test_every_column_counts_for_equality(change):
    batch = make_trajectory_batch([2, 2], step_types=np.ones(4, np.int8))
    changed = batch.replace(**change(batch))
    assert batch != changed
    assert changed != batch
    with pytest.raises(AssertionError, match=next(iter(change(batch)))):
        assert_batches_equal(changed, batch)


def test_equality_takes_nan_as_equal_and_ignores_provenance():
    def build(**options):
        infos = {"a": np.array([np.nan, 1]), "b": np.array([float("nan"), None])}
        return make_trajectory_batch([2], env_infos=infos, **options)

    assert build() == build(provenance=True) == build(history=True)
    assert build() != "a batch"


def test_repr_is_one_line():
    batch = make_trajectory_batch([1, 2, 3, 4], ["terminal", "timeout", "timeout", "fragment"])
    assert repr(batch) == (
        "TrajectoryBatch(4 trajectories, 10 steps; 1 terminal, 2 timeout, 1 unfinished)"
    )


def test_structure_and_dtypes_are_kept_everywhere():
    batch = make_awkward_batch("dict")
    for observations in (
        batch.next_observations,
        batch[[2, 0]].observations,
        batch.chunk(2).last_observations,
        TrajectoryBatch.concatenate(*batch.split()).observations,
        batch.to_trajectory_list()[0]["next_observations"],
        batch.to_padded().observations,
        batch.to_time_major().next_observations,
        next(batch.minibatches(3, 0))[1].observations,
    ):
        assert observations["arm"]["pos"].dtype == np.float64
        assert observations["img"].dtype == np.uint8


@pytest.mark.parametrize("enabled", [False, True])
def test_split_leaves_the_garbage_collector_as_it_was(trajectory_batch, enabled):
    gc.enable() if enabled else gc.disable()
    try:
        trajectory_batch.split()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
