"""What the scheduler knows of each worker, and the two forms in which that is stored."""

import dataclasses
import enum
from typing import NamedTuple, TypedDict

from trajkit.data import EnvSpec
from trajkit.sampler._batches import MultiAgentSpec
from trajkit.sampler._scheduling.dealing import Dealer
from trajkit.sampler._scheduling.journal import Effects, Update
from trajkit.sampler._scheduling.messages import Layout, Packed, SavedWorker


class SlotState(enum.Enum):
    """Only a READY worker is sent more work. In any other state, the next order replaces it."""

    EMPTY = enum.auto()
    """No worker has been created, or it was stopped or lost."""
    READY = enum.auto()
    """The worker has had just the updates in the journals."""
    BUSY = enum.auto()
    """It has not answered its order. So Ctrl-C leaves no worker in a state that is not known."""
    STALE = enum.auto()
    """It missed an update, or took one that was then withdrawn."""
    SAVED = enum.auto()
    """It was READY when a checkpoint was taken, and is brought back from there."""


@dataclasses.dataclass
class Slot:
    """What the parent knows of one worker, and of those that held its place before.

    Attributes:
        state: Whether the worker can go on.
        n_incarnations: How many workers have been created here.
        has_gap: Whether its last steps were lost with a failed call.
        envs: The journal of env updates.
        agents: The journal of agent updates.
        layout: As the worker last reported it.
        first_lane: Its first, among those of all workers.
        saved: The worker, while it is SAVED.
    """

    state: SlotState = SlotState.EMPTY
    n_incarnations: int = 0
    has_gap: bool = False
    envs: list[Update] = dataclasses.field(default_factory=list)
    agents: list[Update] = dataclasses.field(default_factory=list)
    layout: Layout = dataclasses.field(default_factory=Layout)
    first_lane: int = 0
    saved: SavedWorker | None = None


class _SavedSlot(TypedDict):
    n_lives: int
    envs: list[tuple[Packed, Effects]]
    agents: list[tuple[Packed, Effects]]
    spec: EnvSpec | MultiAgentSpec | None


class SavedScheduler(TypedDict):
    """What a pickled sampler keeps. Stored pickles hold these keys."""

    max_restarts: int
    total_steps: int
    policy_version: int
    slots: list[_SavedSlot]


class Checkpoint(NamedTuple):
    """What a checkpoint keeps of a scheduler."""

    max_restarts: int
    total_steps: int
    policy_version: int
    dealer: Dealer
    slots: list[Slot]
