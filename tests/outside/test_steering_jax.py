"""set_attr on a JAX env, in compiled rollouts."""

import pickle

import numpy as np
import pytest

gymnax = pytest.importorskip("gymnax")

from trajkit import Collector  # noqa: E402
from trajkit.envs import from_gymnax  # noqa: E402
from trajkit.jax import JaxPolicy  # noqa: E402

pytestmark = pytest.mark.outside


def test_each_lane_gets_its_own_params_in_mid_episode():
    env = from_gymnax(*gymnax.make("CartPole-v1"), n_envs=4)
    policy = JaxPolicy(lambda weights, seen: {"logits": seen @ weights}, np.zeros((4, 2)), env)
    forces = [0.0, 10.0, 20.0, 40.0]
    with Collector(env, policy, steps=4, seed=0) as collector:
        collector.collect()
        collector.set_attr("force_mag", forces)
        with pytest.raises(AttributeError, match="forse_mag"):
            collector.set_attr("forse_mag", 1.0)
        batch = collector.collect()
        with pickle.loads(pickle.dumps(collector.sampler)) as copy:
            assert copy.get_attr("force_mag") == collector.get_attr("force_mag") == forces
    assert batch.provenance["start_step"].tolist() == [1] * 4
    pushes = np.abs(batch.next_observations - batch.observations)[:, 1]
    assert np.allclose(pushes, 0.0195 * np.array(forces), atol=0.01)
