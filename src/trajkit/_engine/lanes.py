"""What the tick engine needs of its envs, wherever they are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from trajkit._engine.games.roster import Roster
from trajkit._engine.protocol import Packed, Result
from trajkit._engine.samples import Samples
from trajkit._loop.assembly import Origin
from trajkit._loop.recording import Recording
from trajkit._state import State
from trajkit.envs._shared import BatchedEnv
from trajkit.policies._shared import BatchedPolicy


class Group(NamedTuple):
    """Lanes that step together, with one policy call a tick.

    Attributes:
        env: The lanes.
        lane_numbers: Their places among all the engine's.
        worker_numbers: Those of the user's workers that they belong to, in order.
    """

    env: BatchedEnv
    lane_numbers: np.ndarray
    worker_numbers: Sequence[int]


class Lanes(Protocol):
    """Makes, updates, seeds and closes an engine's envs.

    Attributes:
        n_groups: The most that there can be.
        groups: Empty before the first update.
        envs: The user's env in each lane, or the one VectorEnv, if they are in this process.
        roster: The games' agents. None for envs with one agent.
        worker_starts: For messages: each worker's first lane, if they are in several processes.
    """

    n_groups: int
    groups: list[Group]
    envs: list[object]
    roster: Roster | None
    worker_starts: tuple[int, ...]

    @property
    def has_vector_env(self) -> bool:
        """Whether any of them are those of a VectorEnv."""

    @property
    def ignores_seed(self) -> bool:
        """Whether any env says that it does so on purpose."""

    def update(self, update: object) -> None:
        """Apply an env update, which makes new groups. The envs that it changes are reseeded."""

    def seed(self, seeds: Sequence[int], later: Sequence[Iterator[int]] = ()) -> None:
        """Seed the next episodes of the first so many lanes, as `Seeds` says."""

    def begin(self) -> bool:
        """A batch begins. Returns whether the open episodes cannot go on."""

    def make_up(
        self,
        samples: Samples,
        n_ticks: int,
        origin: Origin,
        recording: Recording,
        policies: Sequence[Sequence[BatchedPolicy]],
    ) -> Samples:
        """A rollout of fragments, with new steps in place of any that were lost with a process.

        The other arguments are those that it was sampled with. They have a policy for each group.
        """

    def steer(self, command: Packed) -> list[list[Result]]:
        """As for an Engine."""

    def capture(self) -> list[str]:
        """As for an Engine."""

    def state(self) -> State:
        """What the constructor takes to go on from here."""

    def resume(self) -> bool:
        """Go on from a checkpoint. Returns whether envs that it lacks have been seen to."""

    def close(self) -> None:
        """Close the envs that were made here."""


def draw_seeds(rng: np.random.Generator, count: int) -> list[int]:
    """Seeds for envs. Some simulators take only an int32, and add the lane to it."""
    return rng.integers(2**31 - 2**20, size=count).tolist()
