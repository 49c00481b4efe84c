"""The one interface that the stepping loop sees, whatever kind of env is behind it."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._shared import Columns

NO_LIMIT = 2**62
NO_LANES = np.zeros(0, np.int64)

Infos = list[dict[Any, Any]] | dict[Any, Any]
"""One dict a lane, or columns in which Gymnasium's masks may stand."""


class BatchedEnv(abc.ABC):
    """Several lanes, which reset only when asked and always show their true next observation.

    Lanes are given as int arrays. What is returned shares no memory with the envs, and is never
    written again, except that `reset` may write into the observations of the last `step`.
    What is passed in is not changed.

    Attributes:
        spec: One lane's spaces, and the longest limit that applies.
        limits: `[lanes]`: the step at which the caller must cut an episode, or `NO_LIMIT`.
        resetting: The lanes that will spend the next `step` on their reset.
    """

    spec: EnvSpec
    limits: np.ndarray
    resetting = NO_LANES

    @abc.abstractmethod
    def seed(self, seeds: Sequence[int]) -> None:
        """Seed each lane's spaces now, and its env at its next reset."""

    @abc.abstractmethod
    def restart(self) -> None:
        """Drop the open episodes. The next `reset` comes before any `step`."""

    @abc.abstractmethod
    def reset(self, lanes: np.ndarray) -> tuple[Columns, np.ndarray, dict[Any, Any]]:
        """Ask for new episodes in `lanes`.

        Returns:
            The `[lanes, ...]` observations of all lanes; the lanes whose new episode is ready;
            and the columns of their reset infos. The others are in `resetting`, and are ready at
            the call that follows the next `step`.
        """

    @abc.abstractmethod
    def step(
        self, actions: Columns, lanes: np.ndarray | None
    ) -> tuple[Columns, np.ndarray, np.ndarray, Any, Infos]:
        """Step `lanes` (ascending; None for all) with their rows of `actions`.

        Returns:
            The next observations and the rewards of all lanes; those of `lanes` whose episode
            ended; for each of those, whether it terminated; and the infos of `lanes`.
        """


def smallest(*limits: int | None) -> int | None:
    """The tightest of the limits that are set."""
    return min((limit for limit in limits if limit is not None), default=None)
