"""How a step's transition ended."""

import enum
from typing import TYPE_CHECKING, ClassVar

import numpy as np


class StepType(enum.IntEnum):
    """How a step's transition ended. Where several apply, TERMINAL is used first, then TIMEOUT.

    - `FIRST`: the first step of an episode, which goes on.
    - `MID`: a later step of an episode that goes on.
    - `TERMINAL`: the episode terminated. Never bootstrap.
    - `TIMEOUT`: the episode was truncated, as by a time limit. Bootstrap from its last observation.

    `np.array([...], dtype=StepType)` is int8, as a batch's `step_types` are.
    """

    FIRST = 0
    MID = 1
    TERMINAL = 2
    TIMEOUT = 3

    if TYPE_CHECKING:
        dtype: ClassVar[np.dtype]


# Set here, since in the class body it would become a member.
StepType.dtype = np.dtype(np.int8)

# Comparing an array with an enum member is many times slower than with a plain int.
FIRST, MID, TERMINAL, TIMEOUT = (int(step_type) for step_type in StepType)
