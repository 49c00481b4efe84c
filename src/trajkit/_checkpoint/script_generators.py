"""The generators among a script's globals and class variables, such as `rng = default_rng(0)`."""

import random
import sys
from typing import Any

import numpy as np

from trajkit._live.kinds.origins import origin
from trajkit._live.script import own_script, variables_in

States = dict[tuple[str, str], Any]
"""By each one's name and algorithm. It is stored."""


def script_generators() -> States:
    states: States = {}
    for key, generator in _found().items():
        if type(generator) is random.Random:
            states[key] = generator.getstate()
        elif type(generator) is np.random.RandomState:
            states[key] = generator.get_state(legacy=False)
        elif type(generator) is np.random.Generator:
            states[key] = generator.bit_generator.state
        else:
            states[key] = generator.get_state().tolist()
    return states


def set_script_generators(states: States) -> None:
    """Those that this script has too go on from there."""
    for key, generator in _found().items():
        if (state := states.get(key)) is None:
            continue
        if type(generator) is random.Random:
            generator.setstate(state)
        elif type(generator) is np.random.RandomState:
            generator.set_state(state)
        elif type(generator) is np.random.Generator:
            generator.bit_generator.state = state
        else:
            generator.set_state(sys.modules["torch"].ByteTensor(state))


def _found() -> dict[tuple[str, str], Any]:
    variables = variables_in(own_script().namespace).items()
    return {(name, kind): each for name, each in variables if (kind := _algorithm(each))}


def _algorithm(value: Any) -> str | None:
    if type(value) in (np.random.Generator, np.random.RandomState):
        return f"{type(value).__name__} {type(value._bit_generator).__name__}"
    if origin(type(value)) == ("torch", "Generator"):
        return f"torch {value.device.type}"
    return "random" if type(value) is random.Random else None
