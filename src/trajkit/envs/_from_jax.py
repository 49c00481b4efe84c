"""VectorEnvs from libraries of pure JAX functions. JAX is imported at the first call."""

from collections.abc import Callable

import gymnasium

from trajkit._util.arguments import check_count, check_limit
from trajkit._util.extras import require
from trajkit.data import EnvSpec


def from_jax(
    reset: Callable[..., object], step: Callable[..., object], env_spec: EnvSpec, n_envs: int
) -> gymnasium.vector.VectorEnv:
    """`n_envs` lanes of your own pure JAX functions, with true final observations and timeouts.

    Both are written for one lane, and are vmapped and jitted. Neither resets a lane that has
    ended. The result pickles with its open episodes.

    Args:
        reset: `reset(key) -> state, observation`. The state is any pytree of arrays.
        step: `step(key, state, action) -> state, observation, reward, terminated, truncated, info`.
            The info is a dict of arrays.
        env_spec: One lane's spaces. An episode ends with TIMEOUT at its `max_episode_length`.
        n_envs: The number of lanes.
    """
    n_envs = check_count("n_envs", n_envs)
    if not (callable(reset) and callable(step) and isinstance(env_spec, EnvSpec)):
        given = ", ".join(type(each).__name__ for each in (reset, step, env_spec))
        raise TypeError(f"from_jax takes two functions and a trajkit.EnvSpec, but got {given}")
    require("jax", "jax")
    from trajkit.envs._jax.tasks import OwnTask
    from trajkit.envs._jax.vector_env import JaxVectorEnv

    return JaxVectorEnv(OwnTask(reset, step, env_spec), n_envs)


def from_gymnax(env: object, params: object, n_envs: int) -> gymnasium.vector.VectorEnv:
    """`n_envs` lanes of a gymnax or Craftax env, with true final observations and timeouts.

    The env's pure functions are jitted and stepped on JAX's default device. An ending is a TIMEOUT
    if only the env's `is_truncated`, `params.max_steps_in_episode` or `params.max_timesteps` caused
    it. If its observations do not have the shape that it declares, their space is an unbounded Box.
    The result pickles with its open episodes.

    Args:
        env: As `gymnax.make` gives it, with no wrapper.
        params: The env's parameters, for all lanes. None for its defaults.
        n_envs: The number of lanes.
    """
    n_envs = check_count("n_envs", n_envs)
    require("jax", "jax")
    from trajkit.envs._jax.tasks import gymnax_task
    from trajkit.envs._jax.vector_env import JaxVectorEnv

    return JaxVectorEnv(gymnax_task(env, params), n_envs)


def from_brax(
    env: object, n_envs: int, max_episode_length: int | None
) -> gymnasium.vector.VectorEnv:
    """`n_envs` lanes of a Brax or MuJoCo Playground env, with true final observations and timeouts.

    The env's pure functions are jitted and stepped on JAX's default device. Each episode starts
    from a new reset. Actions are from -1 to 1, and the env's `metrics` are the infos. `done` is
    TERMINAL. A step repeats its action as often as Playground's `action_repeat` says, and sums the
    rewards. The result pickles with its open episodes.

    Args:
        env: One lane with no training wrappers, as `brax.envs.get_environment` gives it.
        n_envs: The number of lanes.
        max_episode_length: The step at which an episode ends with TIMEOUT. None for no limit.
            Playground trains with its config's `episode_length // action_repeat`.
    """
    n_envs, limit = check_count("n_envs", n_envs), check_limit(max_episode_length)
    require("jax", "jax")
    from trajkit.envs._jax.tasks import brax_task
    from trajkit.envs._jax.vector_env import JaxVectorEnv

    return JaxVectorEnv(brax_task(env, limit), n_envs)
