"""Brax on JAX's CPU build, against its own pure functions stepped one lane at a time."""

import numpy as np
import pytest

pytest.importorskip("jax")
brax_envs = pytest.importorskip("brax.envs")

from tests.envs.batched import sampler_of  # noqa: E402
from tests.outside.jax_by_hand import (  # noqa: E402
    Seeded,
    assert_a_pickle_goes_on,
    assert_brax_lanes_match,
)
from trajkit import TrajectoryBatch  # noqa: E402
from trajkit.envs import from_brax  # noqa: E402

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]  # they compile for a long time


@pytest.mark.parametrize(
    ("name", "backend", "limit", "on_device"),
    [("inverted_pendulum", "spring", 15, True), ("reacher", "spring", 5, False)],
)
def test_lanes_are_the_pure_functions(name, backend, limit, on_device):
    env = brax_envs.get_environment(name, backend=backend)
    vector = Seeded(from_brax(env, 4, limit))
    pushes = np.outer([0, 0.1, 1, -1], np.ones(env.action_size)).astype(np.float32)
    with sampler_of(lambda seen: pushes, vector, 9, on_device=on_device) as sampler:
        batch = TrajectoryBatch.concatenate(*[sampler.obtain_samples(0, 1, None) for _ in range(2)])
    assert vector.got_only_jax_arrays
    assert_brax_lanes_match(batch, env, limit, tolerance=2e-3)
    assert batch.timeouts.any()
    assert batch.terminals.any() == (name == "inverted_pendulum")
    # Brax's own autoreset would start each of a lane's episodes from one state.
    starts = batch.observations[batch.step_types == 0]
    assert len(np.unique(starts, axis=0)) == len(starts) > 4


def test_a_pickle_goes_on_with_its_open_episodes():
    env = brax_envs.get_environment("inverted_pendulum", backend="spring")
    assert_a_pickle_goes_on(from_brax(env, 2, 3))


def test_training_wrappers_are_refused():
    with pytest.raises(ValueError, match=r"AutoResetWrapper.*get_environment"):
        from_brax(brax_envs.create("inverted_pendulum"), 2, 10)
    with pytest.raises(TypeError, match="not a Brax env"):
        from_brax("ant", 2, 10)
