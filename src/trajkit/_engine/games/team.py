"""One policy that plays for some agents, in all of a worker's games."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from trajkit._engine.games.records import (
    Handover,
    Moves,
    Player,
    PolicyOutput,
    Row,
    Visit,
    gather,
    stack_observations,
)
from trajkit._state import State
from trajkit.data import EnvSpec
from trajkit.data._shared import (
    FIRST,
    MID,
    Columns,
    bounds_of,
    check_infos,
    check_samples,
    columns,
    kind_of,
    map_space,
    stack_samples,
)
from trajkit.policies._shared import (
    BatchedPolicy,
    PolicyGroup,
    RaggedCalls,
    Wrapper,
    has_ragged_parts,
)

LARGEST_FIXED_TEAM = 32
"""A larger team's policy gets rows only for as many agents as have played at once."""

Visits: TypeAlias = Sequence[tuple[int, Visit]]
"""Visits, each with the lane of its game."""

_NO_INFOS: Row = PolicyOutput(1, (), {}), 0


class Team:
    """The policy has a row for each agent in each lane: agent by agent, then by lane.

    Args:
        policy: The team's own copy.
        numbers: Its agents' numbers in the roster.
        spec: Their EnvSpec.
        n_lanes: The number of games.
        may_cut: Whether a batch may end while a step's outcome is not known.
    """

    def __init__(
        self, policy: BatchedPolicy, numbers: range, spec: EnvSpec, n_lanes: int, may_cut: bool
    ) -> None:
        self.policy = policy
        self._numbers = numbers
        self._spec = spec
        self._n_lanes = n_lanes
        abilities = policy.abilities
        self._n_frames = abilities.frame_stack - 1 if may_cut else 0
        self._has_hidden_state = _has_hidden_state(policy)
        self._has_fixed_rows = len(numbers) <= LARGEST_FIXED_TEAM or self._has_hidden_state
        has_state = abilities.resets or abilities.observes or abilities.gets_state
        self._must_save_for_cut = (
            may_cut and abilities.has_final_info and has_state and not abilities.is_stateless
        )
        self._players: dict[tuple[int, int], Player] = {}  # by lane and agent
        self._is_taken = np.zeros(0, bool)
        self._has_checked_observations = False
        self._has_ragged_actions = has_ragged_parts(self._spec.action_space)

    @functools.cached_property
    def _actions(self) -> Columns:
        """Each row's latest action."""
        placeholder = map_space(_placeholder, self._spec.action_space)
        if self._has_ragged_actions:
            return stack_samples(self._spec.action_space, [placeholder])
        return columns.map_leaves(lambda leaf: np.asarray(leaf)[None], placeholder)

    @property
    def width(self) -> int:
        """The rows that each of its policy's actors has."""
        return len(self._is_taken) // len(self.policy.actors())

    def state(self) -> State:
        """The policy, and the agents whose episodes are open."""
        return {
            "policy": self.policy.stored(),
            "players": list(self._players.values()),
            "is_taken": self._is_taken,
            "actions": self._actions,
        }

    def load(self, state: State) -> None:
        """Go on from a state, whose policy is the one that this was made with."""
        self._players = {(each.lane, each.visit.agent): each for each in state["players"]}
        self._is_taken, self._actions = state["is_taken"], state["actions"]

    def take_outcomes(self, endings: Visits, turns: Visits, moves: Sequence[Moves]) -> None:
        """Tell the policy what came of its actions, and let the agents that have ended leave."""
        if endings:
            players = self._observe(endings)
            _set_finals(moves, players, self._final_infos(players))
            self._remove_players(players)
        later_turns = [each for each in turns if each[1].step_type == MID]
        players = self._observe(later_turns) if later_turns else []
        # A fragment has one policy version, so a step of the old policy is one by itself.
        if stale := [player for player in players if player.is_stale]:
            _set_finals(moves, stale, self._final_infos(stale))

    def act(self, turns: Visits, moves: Sequence[Moves]) -> None:
        """Choose an action for each turn, and put it in the moves of its lane."""
        if first_turns := [each for each in turns if each[1].step_type == FIRST]:
            newcomers = self._add_players(first_turns)
            self.policy.reset(self._mask([player.row for player in newcomers]))
        players = [self._players[lane, visit.agent] for lane, visit in turns]
        if self._must_save_for_cut:
            self._save_for_cut([player for player in players if player.visit.step_type == MID])
        rows = np.array([player.row for player in players])
        acting = self._mask(rows)
        space = self._spec.action_space
        calls = RaggedCalls(self.policy, space) if self._has_ragged_actions else self.policy
        with self._advancing_only(acting):
            actions, infos = calls.get_actions(self._observations_for(players, rows), acting)
        expected, found = (columns.map_leaves(np.shape, each) for each in (self._actions, actions))
        if found != expected:
            raise ValueError(
                f"actions must conform to action_space: expected shape {expected}, but got {found}"
            )
        if infos:
            check_infos("agent_infos", infos, len(acting))
        if self.policy.abilities.observes:
            self._actions = _merged(acting, actions, self._actions)
        own = PolicyOutput(
            len(rows), columns.take(actions, rows), columns.take(infos, rows), self._n_frames
        )
        for index, player in enumerate(players):
            player.move = moves[player.lane].actions[player.visit.agent] = own, index
            player.ended_a_step = player.visit.step_type == MID
            player.is_carried = player.is_stale = False

    def cut(self, lanes: np.ndarray, moves: Sequence[Moves]) -> None:
        """Give the final infos of the fragments that stop in `lanes`, a mask, with the batch.

        That of an agent which waits for an outcome is for the observation that it has acted on.
        """
        players = [player for player in self._players.values() if lanes[player.lane]]
        asked = []
        for player in players:
            if player.move is None or (player.ended_a_step and player.final_before is None):
                asked.append(player)
            elif player.ended_a_step and player.final_before is not None:
                moves[player.lane].finals[player.visit.agent] = player.final_before
        if asked:
            with self._before_their_moves(asked):
                _set_finals(moves, asked, self._final_infos(asked))
        for player in players:
            player.ended_a_step, player.state_before, player.final_before = False, None, None
            player.is_carried = player.move is not None

    def note_update(self) -> None:
        """The policy has other parameters now."""
        for player in self._players.values():
            player.is_stale = player.is_carried

    def drop(self, lanes: np.ndarray | None) -> None:
        """Forget the agents in the games of this mask, or in all."""
        self._remove_players(
            [player for player in self._players.values() if lanes is None or lanes[player.lane]]
        )

    def hand_over(self) -> list[Handover]:
        """What another policy needs to go on with the open episodes."""
        state = self._state() if self._players else None
        return [
            Handover(
                player, None if state is None else columns.take(state, [player.row]), self.policy
            )
            for player in self._players.values()
        ]

    def take_over(self, handovers: Sequence[tuple[int, Handover]]) -> None:
        """Go on with these episodes, in these lanes."""
        players = self._add_players([(lane, each.player.visit) for lane, each in handovers])
        rows, states = [], []
        for player, (_, (old, state, policy)) in zip(players, handovers):
            player.move, player.ended_a_step = old.move, old.ended_a_step
            player.is_carried = player.is_stale = old.is_carried
            if state is not None and self.policy.can_take_over(policy, state):
                rows.append(player.row)
                states.append(state)
        if waiting := {player.row: player.move for player in players if player.move is not None}:
            actions, _ = gather(list(waiting.values()))
            self._actions = columns.put(self._actions, list(waiting), actions)
        if states:
            self._restore(rows, columns.concatenate(states, "get_state()"))

    def _add_players(self, visits: Visits) -> list[Player]:
        """Find a row for each agent."""
        width = self._n_lanes
        if self._has_fixed_rows:
            self._grow(len(self._numbers))
        else:
            counts = collections.Counter(lane for lane, _ in [*self._players, *visits])
            if (needed := max(counts.values())) > (size := len(self._is_taken) // width):
                self._grow(min(max(needed, 2 * size), len(self._numbers)))
        players = []
        for lane, visit in visits:
            if self._has_fixed_rows:
                row = (visit.agent - self._numbers.start) * width + lane
            else:
                row = int(self._is_taken[lane::width].argmin()) * width + lane
            self._is_taken[row] = True
            players.append(Player(lane, row, visit))
            self._players[lane, visit.agent] = players[-1]
        return players

    def _remove_players(self, players: Sequence[Player]) -> None:
        for player in players:
            del self._players[player.lane, player.visit.agent]
            self._is_taken[player.row] = False

    def _grow(self, n_agents: int) -> None:
        """Have rows for so many agents in each lane. Those so far keep their place and state."""
        n_old, n_rows = len(self._is_taken), n_agents * self._n_lanes
        if n_rows == n_old:
            return
        is_new = np.arange(n_rows) >= n_old
        state = self._state() if n_old else None
        self._is_taken = np.append(self._is_taken, np.zeros(n_rows - n_old, bool))
        self._actions = columns.take(self._actions, np.arange(n_rows) * ~is_new)
        # A policy with a copy in each row may show no state, and needs only the new ones reset.
        self.policy.reset(is_new if isinstance(self.policy, PolicyGroup) else np.ones(n_rows, bool))
        if state is not None:
            self._restore(list(range(n_old)), state)

    def _restore(self, rows: list[int], state: Columns) -> None:
        """Give `rows` this state, in a policy that has just been reset."""
        source = np.zeros(len(self._is_taken), int)
        source[rows] = np.arange(len(rows))
        restored, fresh = columns.take(state, source), self._state()
        self.policy.set_state(
            restored if fresh is None else _merged(self._mask(rows), restored, fresh)
        )

    def _observe(self, visits: Visits) -> list[Player]:
        """Tell the policy what came of these agents' last actions."""
        players = [self._players[lane, visit.agent] for lane, visit in visits]
        for player, (_, visit) in zip(players, visits):
            player.visit = visit
            player.move = player.state_before = player.final_before = None
        if self.policy.abilities.observes:
            rows, rewards = [player.row for player in players], np.zeros(len(self._is_taken))
            rewards[rows] = [visit.reward for _, visit in visits]
            outcomes = columns.snapshot(self._actions), rewards
            if isinstance(self.policy, PolicyGroup):  # a copy in each row, which may show no state
                for row in sorted(rows):
                    self.policy.members[row].observe(*columns.take(outcomes, slice(row, row + 1)))
            else:
                with self._advancing_only(self._mask(rows)):
                    self.policy.observe(*outcomes)
        return players

    def _final_infos(self, players: Sequence[Player]) -> list[Row]:
        """The policy's `final_info`, for each player's latest observation."""
        if not self.policy.abilities.has_final_info:
            return [_NO_INFOS] * len(players)
        rows = np.array([player.row for player in players])
        infos = self.policy.final_info(self._observations_for(players, rows), self._mask(rows))
        check_infos("final_info", infos, len(self._is_taken))
        output = PolicyOutput(len(rows), (), columns.take(infos, rows))
        return [(output, index) for index in range(len(rows))]

    def _save_for_cut(self, players: Sequence[Player]) -> None:
        """Keep what `cut` needs, in case the batch ends before these agents' next turns."""
        if not players:
            return
        if (state := self._state()) is None:
            for player, final in zip(players, self._final_infos(players)):
                player.final_before = final
        else:
            output = PolicyOutput(
                len(players), columns.take(state, [player.row for player in players]), {}
            )
            for index, player in enumerate(players):
                player.state_before = output, index

    @contextlib.contextmanager
    def _before_their_moves(self, players: Sequence[Player]) -> Iterator[None]:
        """For a while, put the policy's state back to what it was before the open steps."""
        earlier = {
            player.row: player.state_before for player in players if player.state_before is not None
        }
        present = self._state() if earlier else None
        if present is not None:
            states, _ = gather(list(earlier.values()))
            self.policy.set_state(columns.put(columns.snapshot(present), list(earlier), states))
        yield
        self.policy.set_state(present)

    @contextlib.contextmanager
    def _advancing_only(self, rows: np.ndarray) -> Iterator[None]:
        """Undo what happens to the policy's state in the other rows."""
        before = None
        if (self._is_taken & ~rows).any():
            before = self._state()
            if self._has_hidden_state:
                raise ValueError(
                    f"{self.policy.policy!r} has reset or observe, but no get_state and set_state, "
                    "so its state would also advance for the agents that wait in this tick. Add "
                    "the two methods; get_state may return None."
                )
        yield
        if before is not None and (after := self.policy.get_state()) is not None:
            self.policy.set_state(_merged(rows, after, before))

    def _observations_for(self, players: Sequence[Player], rows: np.ndarray) -> Columns:
        """The observations. Other rows repeat a wanted one, as their own may allow no action."""
        stacked = stack_observations(self._spec, [player.visit for player in players])
        if not self._has_checked_observations:
            check_samples("observations", stacked, self._spec, "observation_space", len(players))
            self._has_checked_observations = True
        source = np.full(len(self._is_taken), rows.argmin())
        source[rows] = np.arange(len(rows))
        return columns.take(stacked, source)

    def _state(self) -> Columns | None:
        state = self.policy.get_state()
        return None if state is None else columns.snapshot(state)

    def _mask(self, rows: np.ndarray | list[int]) -> np.ndarray:
        mask = np.zeros(len(self._is_taken), bool)
        mask[rows] = True
        return mask


def _set_finals(moves: Sequence[Moves], players: Sequence[Player], finals: Sequence[Row]) -> None:
    for player, final in zip(players, finals):
        moves[player.lane].finals.setdefault(player.visit.agent, final)


def _placeholder(space: Any) -> object:
    """A sample that stands in for an agent that has none."""
    if kind_of(space) == "other":
        return space.sample()
    return np.clip(np.zeros(space.shape), *bounds_of(space)).astype(space.dtype)  # type: ignore[misc]


def needs_copies(policy: BatchedPolicy, is_turn_based: bool) -> bool:
    """Whether each row needs a policy of its own, since some will be called while others wait."""
    return _has_hidden_state(policy) and (is_turn_based or _innermost(policy).abilities.observes)


def _has_hidden_state(policy: BatchedPolicy) -> bool:
    """Whether the policy may have state that advances in all rows at once, and cannot be undone."""
    inner = _innermost(policy)
    if isinstance(policy, PolicyGroup) or (
        inner.abilities.gets_state and inner.abilities.sets_state
    ):
        return False
    if isinstance(inner, PolicyGroup):  # only the copies that are to act are asked
        return inner.abilities.observes
    return inner.abilities.resets or inner.abilities.observes


def _innermost(policy: BatchedPolicy) -> BatchedPolicy:
    while isinstance(policy.policy, Wrapper):
        policy = policy.policy._inner
    return policy


def _merged(rows: np.ndarray, new: Columns, old: Any) -> Columns:
    """A copy of `new`, with `old` outside `rows`. Parts that are only in `new` stay as they are."""
    if isinstance(new, Mapping):
        return {key: _merged(rows, new[key], old[key]) if key in old else new[key] for key in new}
    if isinstance(new, tuple):
        return tuple([_merged(rows, *pair) for pair in zip(new, old)])
    merged = columns.snapshot(new)
    merged[~rows] = old[~rows]
    return merged
