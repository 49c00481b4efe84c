"""MuJoCo Playground on the CPU, with its default of MuJoCo Warp, against its own pure functions."""

import pickle

import numpy as np
import pytest

jax = pytest.importorskip("jax")
playground = pytest.importorskip("mujoco_playground")

from tests.envs.batched import sampler_of  # noqa: E402
from tests.outside.jax_by_hand import Seeded, assert_lanes_match  # noqa: E402
from tests.outside.jax_parts import assert_brax_compiles  # noqa: E402
from trajkit.envs import from_brax  # noqa: E402

pytestmark = [pytest.mark.outside, pytest.mark.timeout(600)]  # Warp compiles its kernels


class Falling(playground.wrapper.Wrapper):
    """The cartpole never ends by itself. Here a fast cart does, so that lanes end apart."""

    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(done=(abs(state.data.qvel[0]) > 0.25).astype(float))


def test_lanes_are_the_pure_functions_and_a_pickle_goes_on():
    overrides = {"action_repeat": 2}
    env = Falling(playground.registry.load("CartpoleBalance", config_overrides=overrides))
    assert env.mjx_model.impl.value == "warp"
    vector = Seeded(from_brax(env, 3, 5))
    pushes = np.array([[0], [1], [-0.7]], np.float32)
    with sampler_of(lambda seen: pushes, vector, 12) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
    jitted_reset, jitted_step = jax.jit(env.reset), jax.jit(env.step)

    def reset(key):
        state = jitted_reset(key)
        return state, state.obs

    def step(key, state, action):
        reward = 0
        for _ in range(2):
            state = jitted_step(state, action)
            reward += state.reward
            if state.done:
                break
        return state, state.obs, reward, bool(state.done), state.metrics

    assert_lanes_match(batch, reset, step, 5)
    assert batch.timeouts.any() and batch.terminals.any()
    assert set(batch.rewards.round()) == {1, 2}  # some end between two repeats

    twin = pickle.loads(pickle.dumps(vector.env))
    for _ in range(5):
        actions = vector.latest_actions
        np.testing.assert_equal(*(jax.device_get(each.step(actions)) for each in (twin, vector)))


def test_a_compiled_rollout_is_the_pure_functions():
    batch = assert_brax_compiles(Falling(playground.registry.load("CartpoleBalance")), 5)
    assert batch.timeouts.any() and batch.terminals.any()


def test_training_wrappers_are_refused():
    env = playground.wrapper.wrap_for_brax_training(playground.registry.load("CartpoleBalance"))
    with pytest.raises(ValueError, match=r"AutoResetWrapper.*registry\.load"):
        from_brax(env, 2, 10)
