"""What an engine is: set up once, it takes updates and runs plans."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from trajkit._engine.games.roster import Teams
from trajkit._engine.samples import MultiAgentSpec, Samples
from trajkit._loop.destination import Destination
from trajkit._state import State
from trajkit.data import EnvSpec

Report = Callable[[int], None]
"""Is told now and then how many steps there are so far."""


class Packed(Protocol):
    """A snapshot of a policy, an env or a factory, in a form that can reach a worker."""

    def open(self) -> object:
        """A new copy."""


class GameOptions(NamedTuple):
    """MultiAgentWorker's arguments of these names."""

    teams: Teams
    mask_from_info: bool = False
    record_state: bool = False


class Setup(NamedTuple):
    """All that an engine is told when it is made. The first six are its worker's arguments.

    Attributes:
        seed: The factory's.
        limit: The factory's `max_episode_length`.
        worker_number: Its place in the sampler.
        n_envs: Its lanes, unless it gets a VectorEnv.
        n_ticks: Those of a rollout of fragments. None for whole episodes.
        games: How it plays games. None if it is for envs with one agent.
        takes_any_kind: Whether the first env decides that instead.
        n_merged: How many of the user's workers it stands in for, with `n_envs` lanes for each.
        first_id: Is added to its episode ids.
        on_device, allow_missing_final: The sampler's options.
    """

    seed: int | None
    limit: int | None
    worker_number: int
    n_envs: int = 1
    n_ticks: int | None = None
    games: GameOptions | None = None
    takes_any_kind: bool = False
    n_merged: int = 1
    first_id: int = 0
    on_device: bool = False
    allow_missing_final: bool = False


class Context(NamedTuple):
    """What only the sampler knows.

    Attributes:
        total_steps: The steps in all batches so far.
        first_lane: The worker's first, among those of all workers.
        policy_version: For provenance.
        has_gap: Whether steps that the worker took never reached the user.
    """

    total_steps: int
    first_lane: int
    policy_version: int
    has_gap: bool


class Seeds(NamedTuple):
    """What makes a plan's episodes independent of all earlier ones.

    Attributes:
        policy: The policy's seed.
        first: That of the first episode, in each of the first so many lanes.
        later: Those of these lanes' further episodes, which only separate envs here can take.
    """

    policy: int
    first: Sequence[int]
    later: Sequence[Iterator[int]]


class Plan(NamedTuple):
    """What to sample: fragments if it has `n_ticks`, and otherwise whole episodes.

    Attributes:
        quotas: `[lanes]`: the whole episodes of each lane. By default, one.
        n_ticks: Those of a rollout of fragments.
        n_rollouts: How many of those, or of a custom worker's own rollouts.
        budget: After so many steps, no further episode or rollout is begun.
        context: The sampler's.
        seeds: For whole episodes. Their ids then count from 0, and they are in no stream.
        watch: Is called with the first lane's env, at the start and each step of its first episode.
    """

    quotas: np.ndarray | None = None
    n_ticks: int | None = None
    n_rollouts: int = 1
    budget: int | None = None
    context: Context | None = None
    seeds: Seeds | None = None
    watch: Callable[[object], None] | None = None


class Capacity(NamedTuple):
    """What must be known of an engine to make plans for it.

    Attributes:
        n_lanes: 1 if unknown.
        spec: That of its batches. None if unknown.
        n_ticks: Those of a rollout. None unless it samples fragments.
        steps_per_tick: The most in one lane: the agents that can move together.
        takes_quotas: Whether it can be told each lane's episodes, rather than only to roll out.
        has_reset_ticks: Whether a rollout usually has fewer steps than `steps_per_rollout`.
        has_vector_env: Whether its lanes are those of a VectorEnv.
        ignores_seed: Whether an env of its says that it does so on purpose.
    """

    n_lanes: int = 1
    spec: EnvSpec | MultiAgentSpec | None = None
    n_ticks: int | None = None
    steps_per_tick: int = 1
    takes_quotas: bool = False
    has_reset_ticks: bool = False
    has_vector_env: bool = False
    ignores_seed: bool = False

    @property
    def steps_per_rollout(self) -> int:
        """The most in a rollout of fragments, or 0 for whole episodes."""
        return (self.n_ticks or 0) * self.steps_per_tick * self.n_lanes


Action = Literal["find", "get", "set", "keep", "undo", "call", "adopt"]


@dataclasses.dataclass(frozen=True)
class Command:
    """What to do with an attribute of a worker's envs. In a journal, it is also an env update.

    Attributes:
        action: "find" only sees whether it is there. Each "set" is followed by "keep" or "undo".
            "adopt" sets a setting of the script, once in each process, and has no results.
        name: The attribute's.
        values: One for all lanes, or one for each. That of a call is `(args, kwargs)`.
        is_remote: Whether the results go to another process.
        is_live: Whether it was carried out on the envs in this process that are used as given.
        gave_results: Whether it is a call that did, and so may have been made only for those.
    """

    action: Action
    name: str
    values: Sequence[Packed] = ()
    is_remote: bool = False
    is_live: bool = False
    gave_results: bool = False

    def for_lanes(self, start: int, stop: int) -> "Command":
        if len(self.values) < 2:
            return self
        return dataclasses.replace(self, values=self.values[start:stop])

    def open(self) -> "Command":
        """Each lane opens its value for itself."""
        return self

    def __str__(self) -> str:
        method = "call" if self.action == "call" else f"{self.action}_attr"
        return f"{method}({self.name!r})"


class Result(NamedTuple):
    """What a Command gave in one lane.

    Attributes:
        value: A copy; from another process, a Pickled.
        error: Why it was not carried out. Its text follows the lane's name.
        why_no_value: Why there is no copy, though it was.
        is_of_all: Whether it is a vector env's own, which each of its lanes repeats.
    """

    value: object = None
    error: Exception | None = None
    why_no_value: str | None = None
    is_of_all: bool = False


class Engine(Protocol):
    """The one interface through which a sampler reaches a worker."""

    def update(self, envs: Sequence[object] = (), agents: Sequence[object] = ()) -> None:
        """Take these env updates, and then these agent updates, in order."""

    def capacity(self) -> Capacity:
        """That with its present envs."""

    def run(
        self, plan: Plan, report: Report | None = None, destination: Destination | None = None
    ) -> Samples:
        """Sample. After an error, the open episodes have been dropped.

        `destination` is memory that it may use for the large columns of fragments.
        """

    def steer(self, command: Packed) -> list[list[Result]]:
        """Carry out a Command, and keep the episodes open. Gives a list for each process of envs.

        With several of those, it may be a ByWorker of Commands.
        """

    def capture(self) -> list[str]:
        """Get ready for `state`. Returns why the state of some envs will not be in it."""

    def state(self) -> State:
        """All that a new engine with this setup needs to go on from here."""

    def resume(self, is_exact: bool) -> None:
        """Go on from a checkpoint. If it is not exact, some envs are new, and not yet seeded."""

    def close(self) -> None:
        """Close the envs that were made or copied for it."""
