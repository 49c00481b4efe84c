"""The arguments that both kinds of model take."""

import math
import numbers

from trajkit.text._protocols import token_ids


def check_temperature(value: object) -> float:
    """vLLM raises a smaller temperature than 0.01 to that, and others take it as 0."""
    if not isinstance(value, numbers.Real) or not (value == 0 or 0.01 <= float(value) < math.inf):
        raise ValueError(f"temperature must be 0, or a number from 0.01 up, but got {value!r}")
    return float(value)


def check_prompt(tokens: object) -> list[int]:
    if not len(ids := token_ids("The prompt", tokens)):
        raise ValueError("The prompt is empty, but a model needs at least one token to go on from")
    return ids.tolist()
