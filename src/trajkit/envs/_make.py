"""Envs from ids, and specs from envs."""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import TypeAlias, TypeGuard

import gymnasium

from trajkit.data import EnvSpec
from trajkit.envs._list import EnvList
from trajkit.envs._single import SingleEnv
from trajkit.envs._vector import batched_vector_env
from trajkit.envs._vector_traits import is_vector_env

EnvConstructor: TypeAlias = str | Callable[[], object]
"""A Gymnasium id, or what makes an env when it is called."""


def make_env(env_id: str) -> gymnasium.Env:
    """`gymnasium.make`, which also finds Atari games. Any failure raises ValueError."""
    if env_id not in gymnasium.registry and ":" not in env_id:
        if importlib.util.find_spec("ale_py") is not None:
            # Importing it registers its games. It greets on stderr unless told not to.
            ale_py = importlib.import_module("ale_py")
            with contextlib.suppress(AttributeError):
                ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        elif env_id.startswith("ALE/"):
            raise ValueError(f"Cannot make the env {env_id!r}: Atari needs `pip install ale-py`")
    try:
        return gymnasium.make(env_id)
    except Exception as error:
        kind = "" if isinstance(error, gymnasium.error.Error) else f"{type(error).__name__}: "
        raise ValueError(f"Cannot make the env {env_id!r}: {kind}{error}") from error


def is_constructor(value: object) -> TypeGuard[EnvConstructor]:
    """Whether `value` makes an env, as an id or a callable does, rather than being one."""
    return isinstance(value, str | type) or (callable(value) and not hasattr(value, "step"))


def construct(constructor: EnvConstructor) -> object:
    """A new env from a Gymnasium id or a callable."""
    return make_env(constructor) if isinstance(constructor, str) else constructor()


def close(env: object) -> None:
    """Close an env, if it can be closed."""
    if hasattr(env, "close"):
        env.close()


def spec_of(env: object) -> EnvSpec:
    """The EnvSpec that batches from `env` have, unless a sampler sets a smaller limit.

    Args:
        env: An env, a VectorEnv (the spec is one lane's), a constructor or a Gymnasium id.
    """
    if is_constructor(env):
        made = construct(env)
        try:
            return spec_of(made)
        finally:
            close(made)
    if is_vector_env(env):
        return batched_vector_env(env, None, allow_missing_final=True).spec
    return EnvList([SingleEnv(env)], None).spec
