"""Blocks of JAX arrays: their large columns are fetched only when they are read."""

import pickle

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from tests.envs.batched import WalkerVectorEnv  # noqa: E402
from tests.stepping.by_hand import HandLoop, assert_same_episodes  # noqa: E402
from trajkit import BatchBuilder, TrajectoryBatch, log_performance  # noqa: E402
from trajkit._loop.blocks import block_of  # noqa: E402
from trajkit.envs import spec_of  # noqa: E402
from trajkit.replay import ReplayBuffer  # noqa: E402

pytestmark = pytest.mark.outside


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_jax_arrays_give_the_batches_of_numpy_arrays(mode, nested, performance_log):
    env = WalkerVectorEnv(5, mode, nested=nested)
    autoreset, loop = "next_step" if mode == "NextStep" else None, HandLoop(env)
    builder, twin = (BatchBuilder(spec_of(env), autoreset=autoreset) for _ in range(2))
    buffer = ReplayBuffer(spec_of(env), 200)
    for itr in range(3):
        block = loop.block(4)
        infos = {"env_infos": {"success": block[2] > 3}, "agent_infos": {"value": block[2] * 2}}
        given, given_infos = jax.tree.map(jax.numpy.asarray, (block, infos))
        batch, expected = builder.add(*given, **given_infos), twin.add(*block, **infos)
        for leaf in jax.tree.leaves((given, given_infos)):
            leaf.delete()  # as donating it does
        assert np.array_equal(
            log_performance(itr, batch, 1, prefix="a"), log_performance(itr, expected, 1)
        )
        if autoreset is None:
            assert isinstance(block_of(batch).actions, jax.Array)
            assert "observations" not in batch._on_device._fetched
        buffer.add(batch)
        assert_same_episodes(batch, expected)
        assert_same_episodes(pickle.loads(pickle.dumps(batch)), expected)
        assert_same_episodes(
            TrajectoryBatch.concatenate(*batch.split()),
            TrajectoryBatch.concatenate(*expected.split()),
        )
        assert np.array_equal(
            batch.to_time_major().prev_actions, expected.to_time_major().prev_actions
        )
    assert len(buffer)
