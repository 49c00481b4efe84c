"""Envs from ids, and specs from envs."""

import contextlib
import contextvars
import importlib.util
import inspect
from collections.abc import Callable, Iterator

import gymnasium

from trajkit.data import EnvSpec
from trajkit.envs._adapters.env_list import adapt_singles
from trajkit.envs._adapters.single import SingleEnv
from trajkit.envs._description import describe, vector_lane_space, vector_spec
from trajkit.envs._kinds import EnvConstructor, is_constructor, is_vector_env
from trajkit.spaces import to_akro

# Constructors are called from inside env updates, whose signature has no place for a seed.
_draw_seed: contextvars.ContextVar[Callable[[], int]] = contextvars.ContextVar(
    "draw_seed", default=lambda: 0
)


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


def construct(constructor: EnvConstructor) -> object:
    """A new env from a Gymnasium id or a callable, which gets `seed` if it requires one."""
    if isinstance(constructor, str):
        return make_env(constructor)
    try:
        # A decorator may supply the seed that the function inside it requires.
        seed = inspect.signature(constructor, follow_wrapped=False).parameters.get("seed")
    except (ValueError, TypeError):  # built in
        seed = None
    if seed is None or seed.default is not seed.empty or seed.kind.name.startswith("VAR_"):
        return constructor()
    if seed.kind is seed.POSITIONAL_ONLY:
        return constructor(_draw_seed.get()())
    return constructor(seed=_draw_seed.get()())


@contextlib.contextmanager
def constructor_seeds(draw: Callable[[], int]) -> Iterator[None]:
    """Inside it, the seeds that constructors get come from `draw`. Elsewhere they are 0."""
    token = _draw_seed.set(draw)
    try:
        yield
    finally:
        _draw_seed.reset(token)


def close(env: object) -> None:
    """Close an env, if it can be closed."""
    if hasattr(env, "close"):
        env.close()


def spec_of(env: object) -> EnvSpec:
    """The EnvSpec of batches from `env`, unless a sampler sets a smaller episode limit.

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
        return vector_spec(env, describe(env).limit)
    return adapt_singles([SingleEnv(env)], None).spec


def lane_space(env: object, name: str) -> object:
    """One lane's `action_space` or `observation_space`, as the env has it where that can sample."""
    if is_constructor(env):
        return getattr(spec_of(env), name)
    if not is_vector_env(env):
        return getattr(env, f"single_{name}", getattr(env, name, None))
    space = vector_lane_space(env, name)
    return space if hasattr(space, "sample") else to_akro(space)
