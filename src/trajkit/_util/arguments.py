"""Checks of arguments that several packages share."""

import math
import numbers
from collections.abc import Mapping

import numpy as np


def check_count(name: str, value: object, least: int = 1) -> int:
    """`value` as an int, or a ValueError if it is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but got {value!r}")
    return int(value)


def check_size(name: str, value: object) -> int:
    """`check_count` that also takes a whole float, since sizes such as 1e4 are common."""
    if type(value) is int and value > 0:
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return check_count(name, value)


def check_limit(value: object) -> int | None:
    """An episode limit as an int. None and infinity mean no limit."""
    if value is None or (isinstance(value, float) and value == math.inf):
        return None
    return check_size("max_episode_length", value)


def check_seed(seed: object) -> int | None:
    """`seed` as an int or None, or a ValueError."""
    if seed is not None and (not isinstance(seed, int | np.integer) or seed < 0):
        raise ValueError(f"seed must be None or an integer of at least 0, but got {seed!r}")
    return None if seed is None else int(seed)


def check_seconds(name: str, value: object) -> float | None:
    """A time above zero, or None."""
    if value is not None and (not isinstance(value, numbers.Real) or not float(value) > 0):
        raise ValueError(f"{name} must be None or a number of seconds above 0, but got {value!r}")
    return None if value is None else float(value)


def check_fraction(name: str, value: object) -> float:
    """A number from 0 to 1, or a 0-d array or tensor of one, as a float. Or else ValueError."""
    number = value.item() if hasattr(value, "item") and getattr(value, "ndim", 1) == 0 else value
    if type(number) is bool or not (isinstance(number, numbers.Real) and 0 <= float(number) <= 1):
        raise ValueError(f"{name} must be a number from 0 to 1, but got {value!r:.80}")
    return float(number)


def refuse_agents(batch: object, advice: str) -> None:
    """Raise TypeError if a multi-agent sampler's mapping came in place of one batch."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"Expected one batch, but got a mapping with the keys {list(batch)!r:.80}. {advice}"
        )
