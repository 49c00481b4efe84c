"""Ways to change the env in a lane."""

import contextlib
import uuid
import weakref
from typing import Any, TypeVar

from trajkit._live import deep_copy
from trajkit._state import Stateful
from trajkit.envs._shared import (
    EnvConstructor,
    construct,
    find_attribute,
    is_constructor,
    is_vector_env,
    layers,
)

T = TypeVar("T")

_SOURCE = "_trajkit_source"
_tokens: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


class EnvUpdate(Stateful):
    """A change to an env, applied in the worker. Each lane calls its own copy of the update.

    A subclass overrides `__call__`. If it returns another env, the old one is closed, unless the
    new one wraps it.

    To replace a worker, a sampler keeps each update of your own class since the lane last got a new
    env, and applies them again. An env from ExistingEnvUpdate then gets them a second time.
    """

    def __call__(self, old_env: Any = None) -> Any:
        """The env to use from now on. `old_env` is None in a lane that has none yet."""
        return old_env


class NewEnvUpdate(EnvUpdate):
    """Replaces the env with a new one.

    Args:
        env_constructor: A callable or a Gymnasium id.
    """

    _STORED = ("_constructor", "_source")

    def __init__(self, env_constructor: EnvConstructor) -> None:
        self._constructor = _checked(env_constructor)
        self._source = _token(env_constructor)

    def __call__(self, old_env: object = None) -> object:
        """A new env."""
        return construct_marked(self._constructor, self._source)


class SetTaskUpdate(EnvUpdate):
    """Calls `set_task(task)` on the env, through any wrappers.

    The env is made first if the lane has none, or one of another kind: one that is not an instance
    of `env_constructor` where that is a class, or that came from another constructor.

    Args:
        env_constructor: A callable or a Gymnasium id.
        task: Whatever the env's `set_task` takes.
    """

    _STORED = ("_constructor", "_source", "_task")

    def __init__(self, env_constructor: EnvConstructor, task: object) -> None:
        self._constructor = _checked(env_constructor)
        self._source = _token(env_constructor)
        self._task = task

    def __call__(self, old_env: object = None) -> object:
        """The old env or a new one, with the task set."""
        env = old_env
        if not self._suits(env):
            env = construct_marked(self._constructor, self._source)
        set_task = find_attribute(env, "set_task")
        if set_task is None:
            raise TypeError(f"SetTaskUpdate needs an env with set_task, but {env!r} has none")
        set_task(self._task)
        return env

    def _suits(self, env: object) -> bool:
        if find_attribute(env, "set_task") is None:
            return False
        if isinstance(self._constructor, type):
            return any(isinstance(layer, self._constructor) for layer in layers(env))
        sources = {getattr(layer, _SOURCE, None) for layer in layers(env)}
        if isinstance(self._constructor, str) and sources == {None}:
            sources = {getattr(getattr(env, "spec", None), "id", None)}
        return sources <= {None, self._source}


class ExistingEnvUpdate(EnvUpdate):
    """Uses this env object itself, not a copy. You must close it yourself.

    It is still copied if it goes to several lanes, or to another process.
    """

    _STORED = ("_env",)

    def __init__(self, env: object) -> None:
        self._env = env

    def __call__(self, old_env: object = None) -> object:
        """The env."""
        return self._env


def is_no_update(update: object) -> bool:
    """Whether an env update, or a list of them, changes no lane."""
    if isinstance(update, list | tuple) and update:
        return all(each is None for each in update)
    return update is None


def per_lane(update: object, n_lanes: int) -> list[object]:
    """An update for each of a worker's lanes, from one for all or a list with one each."""
    if not isinstance(update, list | tuple):
        return [update] * n_lanes
    if len(update) != n_lanes:
        raise ValueError(
            f"A worker's list of envs must have one for each of its {n_lanes} lanes, but has "
            f"{len(update)}"
        )
    return list(update)


def is_borrowed(update: object) -> bool:
    """Whether the update is, or holds, an env that is used as given and not copied."""
    return isinstance(update, ExistingEnvUpdate) or is_vector_env(update)


def copy_env(env: T) -> T:
    """A deep copy of an env or an update, or an error that names it."""
    try:
        return deep_copy(env)
    except Exception as error:
        raise TypeError(
            f"Cannot copy the env ({type(env).__name__}), and each lane needs its own: {error}. "
            "Give a function that makes it."
        ) from error


def construct_marked(constructor: EnvConstructor, source: str | None = None) -> object:
    """A new env, which tells SetTaskUpdate where it came from."""
    env = construct(constructor)
    if find_attribute(env, "set_task") is not None:
        with contextlib.suppress(AttributeError):
            setattr(env, _SOURCE, source or (constructor if isinstance(constructor, str) else "?"))
    return env


def _checked(constructor: object) -> EnvConstructor:
    if not is_constructor(constructor):
        raise TypeError(
            f"env_constructor must be a callable or a Gymnasium id, but got {constructor!r}"
        )
    return constructor


def _token(constructor: EnvConstructor) -> str:
    """A name for this constructor that its copies in other processes share."""
    if isinstance(constructor, str):
        return constructor
    token = uuid.uuid4().hex
    with contextlib.suppress(TypeError):  # it cannot be a key, so its envs are never reused
        token = _tokens.setdefault(constructor, token)
    return token
