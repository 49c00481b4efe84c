"""A Collector's workers use the very JAX arrays that the user's policy has."""

import numpy as np
import pytest

from trajkit import Collector

pytestmark = pytest.mark.outside


class Addressed:
    """Acts the sum of its params, and says where each of them lies."""

    def __init__(self, params):
        self.params = params

    def get_actions(self, observations):
        import jax

        leaves = jax.tree.leaves(self.params)
        addresses = np.array([[leaf.unsafe_buffer_pointer() for leaf in leaves]])
        return np.array(sum(leaves))[None], {"addresses": addresses}


@pytest.mark.parametrize("form", ["dicts", "tuples", "frozen", "bare", "many"])
def test_new_params_arrive_with_no_copy(form):
    import jax
    from flax.core import FrozenDict

    one, two = jax.numpy.ones(1), jax.numpy.full(1, 2.0)
    forms = {
        "dicts": {"params": {"first": {"w": one}, "second": {"w": two}}},
        "tuples": [(one, two)],
        "frozen": FrozenDict({"first": one, "second": two}),
        "bare": one,
        "many": [one * 0 for _ in range(20)],
    }
    with Collector("Pendulum-v1", policy := Addressed(forms[form]), steps=1, n_envs=1) as collector:
        for _ in range(12):
            policy.params = jax.tree.map(lambda leaf: leaf + 1, policy.params)
            batch, (actions, infos) = collector.collect(), policy.get_actions(None)
            assert np.array_equal(batch.actions, actions)
            assert np.array_equal(batch.agent_infos["addresses"], infos["addresses"])
