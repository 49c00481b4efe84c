"""The oracle for JAX envs: one lane at a time, with no vmap and a Python `if` for each reset."""

import pickle

import gymnasium
import jax
import numpy as np

from trajkit import StepType
from trajkit.data._shared import columns

SEED = 5


class Seeded(gymnasium.vector.VectorWrapper):
    """Fixes the seed, so that the keys are known, and looks at the actions."""

    got_only_jax_arrays = True

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=SEED)

    def step(self, actions):
        self.got_only_jax_arrays &= isinstance(actions, jax.Array)
        self.latest_actions = actions
        return self.env.step(actions)


def assert_lanes_match(batch, reset, step, limit, tolerance=1e-4):
    """Replay each lane's actions. `step` gives state, observation, reward, terminated and info."""

    def close(got, expected):
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)

    lanes = batch.provenance["lane"].repeat(batch.lengths)
    for lane in np.unique(lanes):
        key, state = jax.random.fold_in(jax.random.PRNGKey(SEED), lane), None
        for row in np.flatnonzero(lanes == lane):
            if state is None:
                key, used = jax.random.split(key)
                (state, observation), n_steps = reset(used), 0
            close(batch.observations[row], observation)
            key, used = jax.random.split(key)
            state, observation, reward, terminated, info = step(used, state, batch.actions[row])
            n_steps += 1
            close(batch.next_observations[row], observation)
            close(batch.rewards[row], reward)
            assert batch.env_infos.keys() == info.keys()
            for name, value in info.items():
                close(batch.env_infos[name][row], value)
            expected = StepType.FIRST if n_steps == 1 else StepType.MID
            if terminated or n_steps == limit:
                expected, state = StepType.TERMINAL if terminated else StepType.TIMEOUT, None
            assert batch.step_types[row] == expected


def assert_brax_lanes_match(batch, env, limit, tolerance):
    """`assert_lanes_match` for an env with Brax's interface."""
    jitted_reset, jitted_step = jax.jit(env.reset), jax.jit(env.step)

    def reset(key):
        state = jitted_reset(key)
        return state, state.obs

    def step(key, state, action):
        state = jitted_step(state, action)
        return state, state.obs, state.reward, bool(state.done), state.metrics

    assert_lanes_match(batch, reset, step, limit, tolerance)


def assert_a_pickle_goes_on(env):
    """`env` has two lanes, an action of one float, and a limit of 3 steps."""
    env.reset(seed=1)
    actions = np.full((2, 1), 0.1, np.float32)
    env.step(actions)
    twin = pickle.loads(pickle.dumps(env))
    for n_steps in range(2, 8):
        expected, got = env.step(actions), twin.step(actions)
        assert columns.equal(columns.snapshot(got), columns.snapshot(expected))
        assert got[3].all() == (n_steps % 3 == 0)
