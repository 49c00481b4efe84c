"""Looking through an env's wrappers."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gymnasium.vector import AsyncVectorEnv


def layers(env: object) -> Iterator[Any]:
    """The env, and each env that it wraps, outermost first."""
    while env is not None:
        yield env
        # Not through `__dict__`: once that is asked for, Python finds the env's attributes slower.
        inner = getattr(env, "env", None)
        env = inner if inner is not env and hasattr(inner, "step") else None


def innermost(env: object) -> Any:
    """The last of its `layers`, which unlike `unwrapped` needs no help from the wrappers."""
    return list(layers(env))[-1]


def unwrapped(env: object) -> Any:
    return getattr(env, "unwrapped", env)


def find_attribute(env: object, name: str) -> Any:
    """The outermost layer's attribute of that name, or None. Gymnasium's wrappers hide them."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def call_in_processes(
    env: AsyncVectorEnv, function: Callable[..., object], arguments: Sequence[Sequence[object]]
) -> Sequence[object]:
    """Call the function in each lane's process, with that lane's env and its `arguments`."""
    env.set_attr("_trajkit_call", [functools.partial(_call, function, *own) for own in arguments])
    return env.call("_trajkit_call")


def _call(function: Callable[..., object], *arguments: object) -> object:
    # Gymnasium's worker, which is the caller, has no way to pass its env.
    return function(sys._getframe(1).f_locals["env"], *arguments)


def name_of(env: object) -> str:
    """The class of the innermost env, for messages."""
    return type(innermost(env)).__name__


def step_module(env: object) -> str:
    """The module that defines the `step` of the env's class."""
    return getattr(getattr(type(env), "step", None), "__module__", None) or ""


def is_from(env: object, package: str) -> bool:
    """Whether the env's class, or one of its bases, is defined in that package or module."""
    return any(f"{base.__module__}.".startswith(f"{package}.") for base in type(env).__mro__)
