"""What a batch fetches late from JAX is as it was when the batch was made."""
# ruff: noqa: E402

import numpy as np
import pytest

jax = pytest.importorskip("jax")

from tests.outside import jax_parts as parts
from trajkit import Collector
from trajkit.jax import JaxPolicy, to_jax

pytestmark = pytest.mark.outside


def test_a_batch_outlives_donated_data_and_a_change_to_apply():
    def apply(params, seen):
        return {"logits": seen[:, :2], "value": scale * seen[:, 2]}

    scale, policy = 1, JaxPolicy(apply, {}, parts.CHOICE)
    with Collector(parts.lanes_of(parts.Walk()), policy, steps=20, seed=0) as collector:
        batch = collector.collect()
    scale, data = 2, to_jax(batch.to_time_major())
    flipped = jax.jit(lambda data: jax.tree.map(jax.numpy.flipud, data), donate_argnums=0)(data)
    assert data.observations.is_deleted()
    np.testing.assert_array_equal(batch.to_time_major().observations[::-1], flipped.observations)
    np.testing.assert_array_equal(batch.agent_infos["value"], batch.observations[:, 2])
    np.testing.assert_array_equal(batch.last_agent_infos["value"], batch.last_observations[:, 2])
