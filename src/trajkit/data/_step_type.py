"""How a step's transition ended."""

import enum
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import ArrayLike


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


def step_types_of(
    lengths: ArrayLike, endings: ArrayLike, has_start: ArrayLike = True
) -> np.ndarray:
    """int8 `[S]`, for N trajectories. An ending other than TERMINAL or TIMEOUT is none.

    `endings` and `has_start` are `[N]`, or one value for all.
    """
    sizes, types = np.asarray(lengths, np.int64), np.asarray(endings)
    stops = sizes.cumsum()
    step_types = np.full(stops[-1], MID, np.int8)
    step_types[stops - sizes] = np.where(has_start, FIRST, MID)
    step_types[stops - 1] = np.where(types >= TERMINAL, types, step_types[stops - 1])
    return step_types
