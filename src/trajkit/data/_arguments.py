"""Checks of arguments that the consumers of batches share."""

import numbers
from collections.abc import Mapping
from typing import Any


def check_fraction(name: str, value: Any) -> float:
    """A number from 0 to 1, or a 0-d array or tensor of one, as a float. Or else ValueError."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not is_number or not 0 <= number <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, but got {value!r:.80}")
    return float(number)


def refuse_agents(batch: Any, advice: str) -> None:
    """Raise TypeError if a multi-agent sampler's mapping came in place of one batch."""
    if isinstance(batch, Mapping):
        raise TypeError(
            f"Expected one batch, but got a mapping with the keys {list(batch)!r:.80}. {advice}"
        )
