"""PufferLib's envs and vector envs, which declare no autoreset mode and list only some infos."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode

from tests.envs.everywhere import no_warning, open_sampler, refusal_of, sample
from trajkit import Collector

pytestmark = pytest.mark.outside
COUNT = Box(0, 9, (1,), np.float32)


def native(buf=None, seed=0):
    """Two agents, which count to 3 and to 4, are paid then, and reset in that step."""

    class Counting(pytest.importorskip("pufferlib").PufferEnv):
        single_observation_space, single_action_space, num_agents = COUNT, Discrete(2), 2

        def reset(self, seed=None):
            self.observations[:] = 0
            return self.observations, []

        def step(self, actions):
            self.observations += 1
            self.rewards[:] = self.terminals[:] = self.observations[:, 0] == [3, 4]
            self.observations[self.terminals] = 0
            return self.observations, self.rewards, self.terminals, self.truncations, []

        def close(self):
            pass

    return Counting(buf)


class Count(gymnasium.Env):
    observation_space, action_space = COUNT, Discrete(2)

    def __init__(self, length, info):
        self.length, self.info = length, info

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count = self.count + 1
        is_over = self.count[0] == self.length
        return self.count, 1.0, is_over, False, self.info if is_over else {}


def serial(make, n_envs, mode=None):
    vector = pytest.importorskip("pufferlib.vector")
    env = vector.make(make, backend=vector.Serial, num_envs=n_envs)
    if mode is not None:
        env.metadata = {"autoreset_mode": mode}
    return env


def emulated(info, mode=None):
    """Two lanes, which count to 3 and to 4."""
    wrap = pytest.importorskip("pufferlib.emulation").GymnasiumPufferEnv
    lengths = iter([3, 3, 4])  # the first env only shows the spaces
    return serial(lambda **options: wrap(Count(next(lengths), info), **options), 2, mode)


def test_without_a_declared_mode_they_are_refused():
    for env in (serial(native, 1), emulated({})):
        with pytest.raises(ValueError, match=r"does not declare.*allow_missing_final=True"):
            open_sampler(env, 12)
    assert "is a native PufferLib env" in refusal_of(native())


def test_a_native_env_loses_no_step_and_its_final_observations_are_marked_unknown():
    env = serial(native, 1, AutoresetMode.SAME_STEP)
    with pytest.raises(ValueError, match="allow_missing_final=True"):
        sample(env, 12)
    still = np.zeros(2, int)
    with Collector(env, lambda _: still, steps=24, allow_missing_final=True) as collector:
        batch = collector.collect()
    assert batch.lengths.tolist() == [3] * 4 + [4] * 3
    assert not batch.last_observation_known.any()


def test_a_native_env_that_is_declared_to_reset_in_the_next_step_is_refused():
    with pytest.raises(ValueError, match="resets itself in the same step"):
        sample(serial(native, 1, AutoresetMode.NEXT_STEP), 12)


def test_emulated_envs_reset_in_the_next_step():
    with no_warning():
        batch = sample(emulated({}, AutoresetMode.NEXT_STEP), 9)
    assert batch.last_observations[:, 0].tolist() == [3, 3, 1, 4, 4]


def test_infos_that_do_not_say_their_lane_are_refused():
    with pytest.raises(ValueError, match=r"a list of 1 for 2 lanes.*have its envs return none"):
        sample(emulated({"score": 1}, AutoresetMode.NEXT_STEP), 9)


def test_the_async_form_is_refused():
    vector = pytest.importorskip("pufferlib.vector")
    options = {"num_envs": 2, "num_workers": 2, "batch_size": 1, "overwork": True}
    env = vector.make(native, backend=vector.Multiprocessing, **options)
    try:
        assert "Leave batch_size out" in refusal_of(env)
    finally:
        env.close()
