"""What the supervisor knows of each worker."""

import dataclasses
import enum
from collections import Counter

from trajkit._engine.protocol import Capacity
from trajkit._live.script import Script, resuming
from trajkit._state import State
from trajkit.sampler._supervision import snapshots
from trajkit.sampler._supervision.journal import Update
from trajkit.sampler._supervision.messages import SavedWorker


class Status(enum.Enum):
    """Only a READY worker is sent more work. Any other is replaced by the next order."""

    EMPTY = enum.auto()
    """No worker has been created, or it was stopped or lost."""
    READY = enum.auto()
    """The worker has had just the updates in the journals."""
    BUSY = enum.auto()
    """It has not answered its order. So Ctrl-C leaves no worker in a state that is not known."""
    STALE = enum.auto()
    """It missed an update, or took one that was then withdrawn."""


READY, BUSY = Status.READY, Status.BUSY  # an enum is slow to look in


@dataclasses.dataclass
class Slot:
    """What the parent knows of one worker, and of those that held its place before.

    Attributes:
        status: Whether the worker can go on.
        n_incarnations: How many workers have been created here.
        env_incarnations: If its envs are in processes of their own: the same for each of those.
        has_gap: Whether its last steps were lost with a failed call.
        envs: The journal of env updates.
        agents: The journal of agent updates.
        capacity: As the worker last reported it.
        first_lane: Its first, among those of all workers.
        saved: A worker from a checkpoint, which the next order brings back.
        script: The one that loaded it, whose code the worker is to run.
    """

    status: Status = Status.EMPTY
    n_incarnations: int = 0
    env_incarnations: Counter[int] = dataclasses.field(default_factory=Counter)
    has_gap: bool = False
    envs: list[Update] = dataclasses.field(default_factory=list)
    agents: list[Update] = dataclasses.field(default_factory=list)
    capacity: Capacity = dataclasses.field(default_factory=Capacity)
    first_lane: int = 0
    saved: SavedWorker | None = None
    script: Script | None = None

    def state(self, saved: SavedWorker | None) -> State:
        """With no saved worker, a new one is made from the journals."""
        envs, agents = [
            [(snapshots.state_of(update.packed), update.effects) for update in journal]
            for journal in (self.envs, self.agents)
        ]
        return {
            "n_incarnations": self.n_incarnations,
            "env_incarnations": dict(self.env_incarnations),
            "has_gap": self.has_gap,
            "env_updates": envs,
            "agent_updates": agents,
            "capacity": self.capacity._asdict(),
            "first_lane": self.first_lane,
            "saved": saved and saved._asdict(),
        }

    @classmethod
    def from_state(cls, state: State) -> "Slot":
        """An EMPTY one."""
        envs, agents = [
            [Update(snapshots.from_state(packed), effects) for packed, effects in state[key]]
            for key in ("env_updates", "agent_updates")
        ]
        return cls(
            Status.EMPTY,
            state["n_incarnations"],
            Counter(state["env_incarnations"]),
            state["has_gap"],
            envs,
            agents,
            Capacity(**state["capacity"]),
            state["first_lane"],
            state["saved"] and SavedWorker(**state["saved"]),
            resuming.get(),
        )
