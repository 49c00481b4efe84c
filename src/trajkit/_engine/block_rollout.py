"""A rollout of fragments that was taken as one block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trajkit._loop.blocks import Block
from trajkit.data._shared import Columns, InfoColumns


class Rollout(NamedTuple):
    """The env has reset every lane that ended in it, also in its last tick.

    Attributes:
        block: The ticks. It ends the episodes that reach the sampler's limit.
        shown: `[lanes, ...]`: the observations after it.
        reset_infos: Ticks, the lanes that ended in each, and the infos of their next episodes.
    """

    block: Block
    shown: Columns
    reset_infos: Sequence[tuple[int, np.ndarray, InfoColumns]] = ()


Roller = Callable[[Columns, int], Rollout]
"""From these `[lanes, ...]` observations, takes so many ticks. It may raise BadCell."""
