"""to_jax and gae."""
# ruff: noqa: E402

import pickle

import gymnasium
import numpy as np
import pytest

jax = pytest.importorskip("jax")

import trajkit
from tests.outside import jax_parts as parts
from trajkit import Collector, TrajectoryBatch, returns
from trajkit.data._shared import columns
from trajkit.jax import gae, to_jax
from trajkit.policies import RandomPolicy
from trajkit.replay import ReplayBuffer

pytestmark = pytest.mark.outside


@pytest.fixture(scope="module")
def collector():
    env, policy = parts.lanes_of(parts.Walk()), parts.policy_of(parts.recurrent)
    with Collector(env, policy, steps=32, seed=0) as collector:
        collector.collect()
        yield collector


def assert_converted(source):
    data = to_jax(source)
    jax.tree.leaves(data)
    for name in dir(data):
        got, expected = getattr(data, name), getattr(source, name)
        for (path, leaf), (_, wanted) in zip(
            *(sorted(columns.leaves(each)) for each in (got, expected)), strict=True
        ):
            is_id = name in ("provenance", "indices", "step_ids")
            assert leaf is wanted is None or isinstance(leaf, np.ndarray if is_id else jax.Array)
            np.testing.assert_equal(np.asarray(leaf), wanted, f"{name} {path}")
    return data


@pytest.mark.parametrize(
    "layout", [lambda batch: batch, TrajectoryBatch.to_padded, TrajectoryBatch.to_time_major]
)
def test_fields_equal_the_batchs_with_or_without_a_fetch(collector, layout):
    batch = collector.collect()
    assert_converted(layout(batch))
    assert_converted(layout(batch[1:]))


def test_large_columns_are_not_fetched(collector, monkeypatch):
    batch, fetched, as_array = collector.collect(), [], columns.as_array
    monkeypatch.setattr(
        columns, "as_array", lambda leaf: fetched.append(leaf.shape) or as_array(leaf)
    )
    trajkit.log_performance(0, batch, 0.9)
    for source in batch.to_time_major(), batch.to_padded(), batch:
        data = to_jax(source)
        assert data.observations.shape == data.next_observations.shape
    jax.tree.leaves(to_jax(batch.to_time_major()))
    assert (8, 4, 3) not in fetched
    assert type(batch.observations) is np.ndarray and (8, 4, 3) in fetched


def test_replay_samples_and_extra_columns(collector):
    batch, buffer = collector.collect(), ReplayBuffer(collector.sampler.env_spec, 100, seed=0)
    buffer.add(batch)
    data = assert_converted(sample := buffer.sample(5))
    assert jax.jit(lambda data: data.rewards.sum())(data) == pytest.approx(sample.rewards.sum())
    assert pickle.loads(pickle.dumps(data)).indices.tolist() == sample.indices.tolist()
    data = to_jax(batch.to_time_major(twice=2 * batch.rewards))
    first = jax.jit(lambda data: jax.tree.map(lambda column: column[0], data))(data)
    np.testing.assert_array_equal(first["twice"], 2 * data.rewards[0])


def test_arrays_are_copied_and_none_is_narrowed_wrongly():
    given = {"x": np.ones(1024, np.float32), "id": np.array([2**40]), "text": np.array(["a"])}
    data = to_jax(given)
    given["x"][:] = 0
    assert data["x"].all() and data["id"].tolist() == [2**40] and data["text"] is None
    with pytest.raises(TypeError, match="but got a list"):
        to_jax([1])


@pytest.mark.parametrize(("steps", "n_envs"), [(8, 2), (1, 1)])
def test_a_learner_compiles_once_though_infos_come_and_go(steps, n_envs):
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))

    learn, keys = jax.jit(lambda data: data.rewards.sum()), set()
    with Collector(
        make, RandomPolicy("CartPole-v1"), steps=steps, n_envs=n_envs, seed=0
    ) as collector:
        for _ in range(96 // steps):
            keys.add(frozenset((batch := collector.collect()).env_infos))
            assert learn(to_jax(batch.to_time_major())) == steps
    assert len(keys) > 1 and learn._cache_size() == 1


def test_gae_is_that_of_trajkit_returns(collector):
    rng = np.random.default_rng(0)
    whole = TrajectoryBatch.concatenate(collector.collect(), collector.collect()).join_fragments()
    for batch in whole, whole[:-1]:  # the second has padding
        weights = rng.normal(size=3)
        values, last = batch.observations @ weights, batch.last_observations @ weights
        advantages, targets = returns.gae(batch, values, last, 0.9, 0.8)
        data = to_jax(batch.to_time_major(advantages=advantages, targets=targets))
        after = np.where(data.terminals | ~data.valids, np.nan, data.next_observations @ weights)
        valids = None if batch is whole else data.valids
        got = jax.jit(gae)(
            data.rewards, data.observations @ weights, after, data.step_types, 0.9, 0.8, valids
        )
        np.testing.assert_allclose(got, [data.advantages, data.targets], atol=1e-4)
    assert not data.valids.all() and data.timeouts.any() and data.terminals.any()


def test_gae_refuses_what_would_broadcast_or_mislead():
    ones, types = np.ones((3, 2)), np.ones((3, 2), int)
    for arguments, message in [
        ((ones, ones[..., None], ones, types, 0.9, 1), r"values must be \[T, lanes\]"),
        ((ones[0], ones[0], ones[0], types[0], 0.9, 1), r"rewards must be \[T, lanes\]"),
        ((ones, ones, ones, types > 0, 0.9, 1), "TERMINAL from TIMEOUT"),
        ((ones, ones, ones, types, 99, 1), "discount must be a number from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            gae(*arguments)
