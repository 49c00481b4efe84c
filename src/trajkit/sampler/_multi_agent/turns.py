"""The agents' policies as one policy for a Game."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import (
    BatchedPolicy,
    Policy,
    PolicyGroup,
    Wrapper,
    batched,
    child_seeds,
    copy_policy,
)
from trajkit.sampler._multi_agent.game import (
    ACTS,
    BEGINS,
    ENDS,
    GameObservations,
    Roster,
    acts,
    blank,
)

FINAL = "final"
"""The agent info that has the final infos of the agents that have just left a game that goes on."""


class TurnTaker:
    """Asks each team's policy for the moves of its agents. Infos are under the agents' numbers.

    Args:
        policy: A PerAgentPolicy, or one policy that every team gets a copy of.
        get_roster: Gives the Roster of the games now in the lanes.
    """

    _takes_live = True

    def __init__(self, policy: Policy, get_roster: Callable[[], Roster]) -> None:
        self.policy = policy
        self.get_roster = get_roster
        self._roster: Roster | None = None
        self._teams: dict[Hashable, _Team] = {}
        self._seed = 0

    def seed(self, seed: int) -> None:
        self._seed, self._roster = seed, None

    def set_total_steps(self, steps: int) -> None:
        for team in self._current_teams():
            team.policy.set_total_steps(steps)

    def set_param_values(self, values: Any) -> None:
        batched(self.policy).set_param_values(values)
        shares = dict.fromkeys(self._teams, values)
        if isinstance(self.policy, PerAgentPolicy):
            shares = self.policy._shares(values)
        for name, team in self._teams.items():
            if name in shares and team.has_copies:
                team.policy.set_param_values(shares[name])

    def get_actions(
        self, observations: GameObservations, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        turns, seen = observations
        turns = turns if live is None else turns * live[:, None]
        actions: list[Columns] = []
        infos: InfoColumns = {}
        if (turns == ENDS).any() and (final := self._finish(turns, seen)):
            infos[FINAL] = final
        for team in self._current_teams():
            own_actions, own_infos = team.act(team.rows(turns), seen)
            actions += team.by_agent(own_actions).values()
            infos.update(team.by_agent(own_infos) if own_infos else {})
        return tuple(actions), infos

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        for team in self._teams.values():
            team.earned += team.rows(rewards)

    def final_info(self, observations: GameObservations, mask: np.ndarray) -> InfoColumns:
        turns, seen = observations
        return self._finish(turns * mask[:, None], seen)

    def _finish(self, turns: np.ndarray, seen: tuple[Columns, ...]) -> InfoColumns:
        infos: InfoColumns = {}
        for team in self._current_teams():
            if own := team.finish(team.rows(turns), seen):
                infos.update(team.by_agent(own))
        return infos

    def _current_teams(self) -> list["_Team"]:
        roster = self.get_roster()
        if roster is not self._roster:
            self._roster, self._teams = roster, self._form_teams(roster)
        return list(self._teams.values())

    def _form_teams(self, roster: Roster) -> dict[Hashable, "_Team"]:
        policies = dict.fromkeys(roster.teams, self.policy)
        if isinstance(self.policy, PerAgentPolicy):
            policies = self.policy.policies
            if missing := [name for name in roster.teams if name not in policies]:
                raise ValueError(f"PerAgentPolicy has {list(policies)}, but none for {missing}")
        teams = {}
        self._seed, *seeds = child_seeds(self._seed, len(roster.teams) + 1)
        for (name, numbers), seed in zip(roster.teams.items(), seeds):
            # Teams that share a policy need a copy each, for their own state.
            is_shared = sum(other is policies[name] for other in policies.values()) > 1
            teams[name] = _Team(policies[name], is_shared, numbers, roster.specs[name].action_space)
            teams[name].policy.seed(seed)
        return teams


class _Team:
    """One policy, and a row for each of its agents in each lane: agent by agent, then by lane."""

    def __init__(self, policy: Policy, is_shared: bool, numbers: range, action_space: Any) -> None:
        self.policy = batched(copy_policy(policy) if is_shared else policy)
        self.has_copies = is_shared or isinstance(self.policy, PolicyGroup)
        self.earned = np.zeros(0)  # since each row's last action
        self._is_playing = np.zeros(0, bool)
        self._actions: Columns = ()
        self._numbers = numbers
        self._blank = columns.map_leaves(lambda leaf: np.asarray(leaf)[None], blank(action_space))
        self._must_warn = _hides_state(self.policy)

    def rows(self, table: np.ndarray) -> np.ndarray:
        """`[rows]` from `[lanes, agents]`."""
        return table[:, self._numbers.start : self._numbers.stop].T.ravel()

    def by_agent(self, rows: Columns) -> dict[int, Columns]:
        """Each agent's `[lanes, ...]` from `[rows, ...]`."""
        width = len(self.earned) // len(self._numbers)
        return {
            number: columns.take(rows, slice(index * width, (index + 1) * width))
            for index, number in enumerate(self._numbers)
        }

    def act(self, turns: np.ndarray, seen: tuple[Columns, ...]) -> tuple[Columns, InfoColumns]:
        """Each row's latest action, which is new where a move is due, and the policy's infos."""
        self._fit(len(turns))
        acting = acts(turns)
        if not acting.any():
            return self._actions, {}
        self._observe(turns == ACTS)  # first, as it may disturb the rows that have not begun
        if (beginning := turns == BEGINS).any():
            self.policy.reset(beginning)
        with self._only(acting):
            actions, infos = self.policy.get_actions(self._observations_for(seen, acting), acting)
        expected, found = (columns.map_leaves(np.shape, each) for each in (self._actions, actions))
        if found != expected:
            raise ValueError(
                f"actions must conform to action_space: expected shape {expected}, but got {found}"
            )
        self._actions = _merged(acting, actions, self._actions)
        self._is_playing |= acting
        self.earned[acting] = 0
        return self._actions, infos

    def finish(self, turns: np.ndarray, seen: tuple[Columns, ...]) -> InfoColumns:
        """The policy's `final_info`, if some rows' episodes have just ended."""
        self._fit(len(turns))
        ending = turns == ENDS
        self._observe(ending)
        self._is_playing &= ~ending
        if not (ending.any() and self.policy.has("final_info")):
            return {}
        return self.policy.final_info(self._observations_for(seen, ending), ending)

    def _fit(self, n_rows: int) -> None:
        if len(self.earned) != n_rows:
            self.earned = np.zeros(n_rows)
            self._is_playing = np.zeros(n_rows, bool)
            self._actions = columns.take(self._blank, np.zeros(n_rows, int))
            self.policy.reset(np.ones(n_rows, bool))

    def _observations_for(self, seen: tuple[Columns, ...], wanted: np.ndarray) -> Columns:
        """The observations. Other rows repeat a wanted one, as their own may allow no action."""
        joined = columns.concatenate([seen[number] for number in self._numbers], "observations")
        return columns.take(joined, np.where(wanted, np.arange(len(wanted)), wanted.argmax()))

    def _observe(self, rows: np.ndarray) -> None:
        """Tell the policy what came of the last actions in `rows`."""
        if not (self.policy.has("observe") and rows.any()):
            return
        outcomes = columns.snapshot(self._actions), self.earned * rows
        if isinstance(self.policy, PolicyGroup):  # a copy in each row, which may show no state
            for row in rows.nonzero()[0]:
                self.policy.members[row].observe(*columns.take(outcomes, slice(row, row + 1)))
        else:
            with self._only(rows):
                self.policy.observe(*outcomes)

    @contextlib.contextmanager
    def _only(self, rows: np.ndarray) -> Iterator[None]:
        """Undo what happens to the policy's state in the other rows."""
        before = None
        if (self._is_playing & ~rows).any():
            before = self.policy.get_state()
            before = None if before is None else columns.snapshot(before)
            if self._must_warn:
                self._must_warn = False
                warnings.warn(
                    f"{self.policy.policy!r} has reset or observe, but no get_state and set_state, "
                    "so any state that it keeps also advances for agents that wait for their turn. "
                    "Add the two methods; get_state may return None.",
                    stacklevel=1,
                )
        yield
        if before is not None and (after := self.policy.get_state()) is not None:
            self.policy.set_state(_merged(rows, after, before))


def _hides_state(policy: BatchedPolicy) -> bool:
    """Whether the policy may have state that advances in all rows at once, and cannot be undone."""
    inner = policy
    while isinstance(inner.policy, Wrapper):
        inner = inner.policy._inner
    if inner.has("get_state") and inner.has("set_state"):
        return False
    if isinstance(inner, PolicyGroup):  # only the copies that are to act are asked
        return inner is not policy and inner.has("observe")
    return inner.has("reset") or inner.has("observe")


def _merged(rows: np.ndarray, new: Columns, old: Any) -> Columns:
    """A copy of `new`, with `old` outside `rows`. Parts that are only in `new` stay as they are."""
    if isinstance(new, Mapping):
        return {key: _merged(rows, new[key], old[key]) if key in old else new[key] for key in new}
    if isinstance(new, tuple):
        return tuple([_merged(rows, *pair) for pair in zip(new, old)])
    merged = columns.snapshot(new)
    merged[~rows] = old[~rows]
    return merged
