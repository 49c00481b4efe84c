"""The generators among a script's globals and class variables, such as `rng = default_rng(0)`.

Those of a space there count too, and of an env's action space.
"""

import random
from collections.abc import Collection, Iterator
from typing import Any

import gymnasium
import numpy as np

from trajkit._live.kinds.generators import generator_state, set_generator_state
from trajkit._live.kinds.origins import origin
from trajkit._live.script import own_script, variables_in

States = dict[tuple[str, str], Any]
"""By each one's name and algorithm. It is stored."""


def script_generators() -> States:
    return {key: generator_state(generator) for key, generator in _found().items()}


def set_script_generators(states: States) -> None:
    """Those that this script has too go on from there."""
    for key, generator in _found({name for name, _ in states}).items():
        if key in states:
            set_generator_state(generator, states[key])


def _found(saved: Collection[str] = ()) -> dict[tuple[str, str], Any]:
    """A space that has no generator yet gets one only if its name is among the `saved`."""
    found = variables_in(own_script().namespace)
    for name, space in [each for item in found.items() for each in _spaces_in(*item)]:
        found[name] = space.np_random if name in saved else getattr(space, "_np_random", None)
    return {(name, kind): each for name, each in found.items() if (kind := _algorithm(each))}


def _spaces_in(name: str, value: object) -> Iterator[tuple[str, gymnasium.Space[object]]]:
    if isinstance(value, gymnasium.Env | gymnasium.vector.VectorEnv):
        for own in "action_space", "single_action_space":
            yield from _spaces_in(f"{name}.{own}", getattr(value, own, None))
    elif isinstance(value, gymnasium.Space):
        yield name, value
        parts = getattr(value, "spaces", ())
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from _spaces_in(f"{name}.{key}", part)


def _algorithm(value: Any) -> str | None:
    if type(value) in (np.random.Generator, np.random.RandomState):
        return f"{type(value).__name__} {type(value._bit_generator).__name__}"
    if origin(type(value)) == ("torch", "Generator"):
        return f"torch {value.device.type}"
    return "random" if type(value) is random.Random else None
