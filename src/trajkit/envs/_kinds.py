"""Telling kinds of env apart, cheaply and without refusing any."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeGuard

import gymnasium

from trajkit.envs._layers import find_attribute, is_from, unwrapped

EnvConstructor: TypeAlias = str | Callable[..., object]
"""A Gymnasium id, or what makes an env when it is called: with nothing, or with `seed`."""


def is_constructor(value: object) -> TypeGuard[EnvConstructor]:
    """Whether `value` makes an env, as an id or a callable does, rather than being one."""
    return isinstance(value, str | type) or (callable(value) and not hasattr(value, "step"))


def is_game(env: object) -> bool:
    """Whether it is a PettingZoo env, not a constructor of one."""
    try:
        return not is_constructor(env) and hasattr(env, "possible_agents")
    except Exception:  # from the env's own `__getattr__`, say
        return False


def is_vector_env(value: object) -> bool:
    """Whether `value` is an env that steps a batch."""
    if isinstance(value, gymnasium.vector.VectorEnv):
        return True
    if isinstance(value, type) or not hasattr(value, "step"):
        return False
    if is_pool(value) or not isinstance(value, gymnasium.Env):
        return is_pool(value) or hasattr(value, "num_envs")
    # ManiSkill's single envs have the attributes of its batched ones, with `num_envs` 1.
    base = unwrapped(value)
    return is_simulator(value) and (is_isaac_lab(value) or getattr(base, "num_envs", 1) > 1)


def is_simulator(env: object) -> bool:
    """Whether a batched env is of Isaac Lab's or ManiSkill's kind, mjlab's or trajkit's JAX's."""
    base = unwrapped(env)
    has_lanes = isinstance(base, gymnasium.Env) and hasattr(base, "single_action_space")
    return (has_lanes and not is_pool(base)) or hasattr(base, "is_jax_env") or is_mjlab(base)


def is_isaac_lab(env: object) -> bool:
    return getattr(unwrapped(env), "is_vector_env", False)


def is_mjlab(env: object) -> bool:
    return is_from(unwrapped(env), "mjlab.envs")


def is_atari(env: object) -> bool:
    """Whether it is ale-py's vector env."""
    return is_from(unwrapped(env), "ale_py.vector_env")


def is_functional(env: object) -> bool:
    """Whether it is Gymnasium's FunctionalJaxVectorEnv."""
    return is_from(unwrapped(env), "gymnasium.envs.functional_jax_env")


def is_pool(env: object) -> bool:
    """Whether it is one of EnvPool's, which are `gymnasium.Env`s too."""
    return all(hasattr(type(env), name) for name in ("send", "recv", "__len__"))


def n_lanes_of(env: Any) -> int:
    return int(find_attribute(env, "num_envs") or len(env))
