"""An agent in mid-episode, as its team's policy knows it."""

import dataclasses
from typing import NamedTuple

from trajkit._engine.games.records import Row, Visit
from trajkit.data._shared import Columns
from trajkit.policies._shared import BatchedPolicy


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
