"""gymnax from 1.0, whose envs truncate in `is_truncated`, and Craftax, which has its older API."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
gymnax = pytest.importorskip("gymnax")

from gymnax.environments import Pendulum  # noqa: E402

import trajkit  # noqa: E402
from tests.envs.batched import sampler_of  # noqa: E402
from trajkit.envs import from_gymnax, spec_of  # noqa: E402
from trajkit.policies import RandomPolicy  # noqa: E402

pytestmark = pytest.mark.outside


class ThreeSteps(Pendulum):
    def is_truncated(self, state, params):
        return state.time >= 3


@pytest.mark.parametrize("unused_limit", [200, 2])
def test_an_envs_own_truncation_is_a_timeout(unused_limit):
    params = ThreeSteps().default_params.replace(max_steps_in_episode=unused_limit)
    env = from_gymnax(ThreeSteps(), params, 2)
    with sampler_of(RandomPolicy(env), env, 9) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
    assert batch.lengths.tolist() == [3] * 6
    assert batch.timeouts.tolist() == [False, False, True] * 6
    assert trajkit.evaluate(RandomPolicy(env), env, 4, seed=0).lengths.tolist() == [3] * 4


def test_a_limit_of_one_step_is_the_specs():
    env = Pendulum()
    params = env.default_params.replace(max_steps_in_episode=1)
    assert spec_of(from_gymnax(env, params, 2)).max_episode_length == 1


@pytest.mark.timeout(600)  # it draws its textures when it is first imported
def test_craftax_times_out_at_its_limit_and_terminates_at_a_death():
    from craftax.craftax_classic.envs.craftax_symbolic_env import CraftaxClassicSymbolicEnv

    class Fatal(CraftaxClassicSymbolicEnv):
        """Action 1 takes all health. A game of five steps is too short to die in otherwise."""

        def step_env(self, key, state, action, params):
            state = state.replace(player_health=state.player_health - 99 * (action == 1))
            return super().step_env(key, state, action, params)

    game = Fatal()
    env = from_gymnax(game, game.default_params.replace(max_timesteps=5), 2)
    with sampler_of(lambda seen: np.array([0, 1]), env, 10) as sampler:
        batch = sampler.obtain_samples(0, 1, None)
    assert batch.env_spec.max_episode_length == 5
    assert batch.lengths[batch.provenance["lane"] == 0].tolist() == [5, 5]
    assert batch.timeouts.sum() == 2
    assert batch.terminals.tolist() == (batch.actions == 1).tolist()
