"""The records that pass between games and policies. The stepping loop stores them as objects.

Only the agents that something has happened to appear in it, so the absent ones take no memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from typing_extensions import Self

from trajkit.data import EnvSpec
from trajkit.data._shared import (
    Columns,
    Info,
    InfoColumns,
    columns,
    concatenate_infos,
    stack_samples,
    tidy_infos,
)
from trajkit.envs._shared import shape_error
from trajkit.policies._shared import BatchedPolicy


class Unchanging:
    """Never changed after it is passed on, so copying it returns the same object."""

    __slots__ = ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Visit(NamedTuple):
    """What an agent is shown at one of its turns, or at its ending.

    Attributes:
        agent: Its number in the roster.
        step_type: FIRST at an episode's first turn, MID at a later one, or TERMINAL or TIMEOUT.
        observation: A copy of its observation.
        reward: All that it has earned since it last acted.
        info: A copy of its info.
        state: A copy of the game's `state()`, if that is recorded.
        is_blind: Whether it is an ending for which the game gave no observation. `observation` is
            then the one before, for the policy's `final_info`, and does not reach the batch.
    """

    agent: int
    step_type: int
    observation: object
    reward: float
    info: Info
    state: object
    is_blind: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Position(Unchanging):
    """A game's observation: who has just ended, and who is to act. An agent may be in both."""

    endings: list[Visit]
    turns: list[Visit]
    is_over: bool


UNPLAYED = "unplayed"


@dataclasses.dataclass(eq=False, slots=True)
class Unplayed(Unchanging):
    """A game's one info: the endings of agents that never acted, with all that they were paid."""

    visits: list[Visit]


@dataclasses.dataclass(eq=False, slots=True)
class PolicyOutput:
    """The wanted rows of what a team's policy gave in one call.

    Attributes:
        size: The number of rows.
        values: The actions, or the policy's state. Empty for final infos.
        infos: The agent infos.
        n_frames: How many earlier observations the policy looks back on.
    """

    size: int
    values: Columns
    infos: InfoColumns
    n_frames: int = 0


Row: TypeAlias = tuple[PolicyOutput, int]
"""One agent's part of a PolicyOutput."""


@dataclasses.dataclass(eq=False, slots=True)
class Moves(Unchanging):
    """A game's action.

    Attributes:
        actions: By the number of each agent that acts.
        finals: The policy's `final_info`, by the number of each agent whose trajectory stops here.
    """

    actions: dict[int, Row] = dataclasses.field(default_factory=dict)
    finals: dict[int, Row] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(slots=True)
class Player:
    """An agent whose episode is under way.

    Attributes:
        lane: The lane of its game.
        row: Its row in the policy's inputs and state.
        visit: Its latest visit.
        move: Its latest action, while the outcome is not known.
        ended_a_step: Whether `move` was made at the end of a step that is in the present batch.
        state_before: The policy's state before `move`, from which to work out `final_info`.
        final_before: Or `final_info` itself, from a policy that shows no state.
        is_carried: Whether `move` was made for an earlier batch.
        is_stale: Whether the policy has also changed since.
    """

    lane: int
    row: int
    visit: Visit
    move: Row | None = None
    ended_a_step: bool = False
    state_before: Row | None = None
    final_before: Row | None = None
    is_carried: bool = False
    is_stale: bool = False


class Handover(NamedTuple):
    """A player, its `[1, ...]` policy state and that policy, for the policy that comes next."""

    player: Player
    state: Columns | None
    policy: BatchedPolicy


def as_column(records: Sequence[Unchanging]) -> np.ndarray:
    """An array of objects, with one for each lane."""
    return np.fromiter(records, object, len(records))


def gather(rows: Sequence[Row]) -> tuple[Columns, InfoColumns]:
    """The values and the infos of these rows, as columns."""
    starts: dict[PolicyOutput, int] = {}
    size = 0
    for output, _ in rows:
        if output not in starts:
            starts[output] = size
            size += output.size
    order = np.array([starts[output] + index for output, index in rows])
    values = columns.concatenate([output.values for output in starts], "actions")
    infos = concatenate_infos([each.infos for each in starts], [each.size for each in starts])
    return columns.take(values, order), tidy_infos(columns.take(infos, order))


def stack_observations(spec: EnvSpec, visits: Sequence[Visit]) -> Columns:
    """The observations of these visits, as columns."""
    try:
        return stack_samples(spec.observation_space, [visit.observation for visit in visits])
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise shape_error(spec, "observations", str(error)) from None
