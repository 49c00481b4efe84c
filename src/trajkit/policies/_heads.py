"""The outputs that choose an action, as TorchPolicy and JaxPolicy both take them."""

import math
from typing import Any, TypeAlias

import numpy as np

from trajkit.data._shared import Space, kind_of

Shape: TypeAlias = tuple[int, ...]

NAMES = frozenset({"logits", "mean", "log_std", "action", "mode", "log_prob", "state"})
"""A network with no other outputs, such as a value, has none for `final_info`."""

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def takes_logits(space: Space) -> bool:
    """Whether its actions are choices, or arrays of them."""
    return kind_of(space) in ("discrete", "multi_discrete", "multi_binary")


class Choices:
    """How logits map to the actions of a Discrete, MultiDiscrete or MultiBinary space.

    Attributes:
        shape, dtype: Those of an action. Each of its numbers is a *part*.
        is_binary: Whether each part has one logit, the log-odds of a 1.
        n_choices: The most that a part has.
        start: The first choice of each part. None for zeros.
        slots: For MultiDiscrete, `[*shape, n_choices]` positions in the logits. Those past a
            part's end are `n_logits`.
    """

    def __init__(self, space: Any) -> None:
        if not takes_logits(space):
            raise ValueError(
                "logits need a Discrete, MultiDiscrete or MultiBinary action space, but it is "
                f"{space}"
            )
        is_multi = kind_of(space) == "multi_discrete"
        self.shape: Shape = tuple(space.shape)
        self.dtype = np.dtype(space.dtype)
        self.is_binary = kind_of(space) == "multi_binary"
        sizes = np.ones(self.shape) if self.is_binary else space.nvec if is_multi else space.n
        counts = np.ravel(sizes).astype(np.int64)
        self.n_logits = int(counts.sum())
        self.n_choices = 2 if self.is_binary else int(counts.max())
        start = np.asarray(getattr(space, "start", 0), np.int64)
        self.start = start if start.any() else None
        self.slots = None
        if is_multi:
            offsets, firsts = np.arange(self.n_choices), (counts.cumsum() - counts)[:, None]
            slots = np.where(offsets < counts[:, None], firsts + offsets, self.n_logits)
            self.slots = slots.reshape(*self.shape, -1)

    def leading_axes(self, logits: Shape) -> Shape:
        """Those of `[..., n_logits]` logits. A MultiBinary's may have the shape of its actions."""
        if self.is_binary and logits[1:][-len(self.shape) :] == self.shape:
            return logits[: -len(self.shape)]
        if not logits or logits[-1] != self.n_logits:
            raise ValueError(
                f"logits must have shape [..., {self.n_logits}] for this action space, but got "
                f"{list(logits)}"
            )
        return logits[:-1]


def check_gaussian(mean: Shape, log_std: Shape, action: Shape, least_axes: int = 1) -> None:
    """Raise unless these shapes fit, and `mean` has at least so many leading axes."""
    if (n_axes := len(mean) - len(action)) < least_axes or mean[n_axes:] != action:
        raise ValueError(
            f"mean must be rows of the action space's shape, {list(action)}, but has shape "
            f"{list(mean)}"
        )
    if log_std not in (action, mean, (1, *action), (), (1,)):
        raise ValueError(
            f"log_std must be one number, or have the shape of an action, {list(action)}, or of "
            f"mean, {list(mean)}, but got {list(log_std)}"
        )


def check_actions(actions: Shape, expected: Shape) -> None:
    """Raise unless they are equal, since `log_prob` would broadcast."""
    if actions != expected:
        raise ValueError(f"actions must have shape {list(expected)}, but got {list(actions)}")
