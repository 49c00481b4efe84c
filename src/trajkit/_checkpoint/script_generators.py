"""The generators among a script's globals and class variables, such as `rng = default_rng(0)`."""

import random
from typing import Any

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
    for key, generator in _found().items():
        if key in states:
            set_generator_state(generator, states[key])


def _found() -> dict[tuple[str, str], Any]:
    variables = variables_in(own_script().namespace).items()
    return {(name, kind): each for name, each in variables if (kind := _algorithm(each))}


def _algorithm(value: Any) -> str | None:
    if type(value) in (np.random.Generator, np.random.RandomState):
        return f"{type(value).__name__} {type(value._bit_generator).__name__}"
    if origin(type(value)) == ("torch", "Generator"):
        return f"torch {value.device.type}"
    return "random" if type(value) is random.Random else None
