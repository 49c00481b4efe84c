"""The agents' policies as one policy for a Game."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from trajkit._engine.games.records import Handover, Moves, Position, Unchanging, Visit, as_column
from trajkit._engine.games.roster import Roster
from trajkit._engine.games.team import Team, needs_copies
from trajkit._state import State
from trajkit.data._shared import InfoColumns
from trajkit.policies import PerAgentPolicy
from trajkit.policies._shared import (
    BatchedPolicy,
    Changes,
    OwnPolicy,
    Policy,
    PolicyGroup,
    batched,
    child_seeds,
    copied_for_each_row,
    copy_in_worker,
    edit_policy,
    restore_policy,
)

FINAL = "final"
"""The one final info of a game: Moves without actions."""

_ByTeam = dict[Hashable, list[tuple[int, Visit]]]


@dataclasses.dataclass(eq=False, slots=True)
class KnownGame(Unchanging):
    """What a TurnTaker knows of one game: the position that it last saw, and the open episodes."""

    position: Position | None
    episodes: list[Handover]


class TurnTaker(OwnPolicy):
    """Asks each team's policy for the moves of its agents. A team is set up at its first turn.

    Args:
        policy: A PerAgentPolicy, or one policy that every team gets a copy of.
        get_roster: Gives the Roster of the games now in the lanes.
        may_cut: Whether batches may end in the middle of a game.
        state: To go on from.
    """

    _takes_live = True

    def __init__(
        self,
        policy: Policy,
        get_roster: Callable[[], Roster],
        may_cut: bool,
        state: State | None = None,
    ) -> None:
        self.policy = policy
        self._get_roster = get_roster
        self._may_cut = may_cut
        self._roster: Roster | None = None
        self._teams: dict[Hashable, Team] = {}
        self._seen: list[Position | None] = []  # each lane's latest, whose outcomes are taken
        self._seed = 0
        self._total_steps: int | None = None
        if state is not None:
            self._load(state)

    def state(self) -> State:
        """The policies, and what they know of the open games."""
        return {
            "policy": self.policy,
            "seed": self._seed,
            "total_steps": self._total_steps,
            "seen": self._seen,
            "roster": self._roster,
            "team_seeds": self._roster and self._seeds,
            "teams": {name: team.state() for name, team in self._teams.items()},
        }

    @property
    def frame_stack(self) -> int:
        """The most that any team looks back on, where a fragment's history must hold that."""
        given = self.policy
        policies = given.policies.values() if isinstance(given, PerAgentPolicy) else [given]
        stacks = (batched(each).abilities.frame_stack for each in policies)
        return max(stacks) if self._may_cut else 1

    def seed(self, seed: int) -> None:
        self._seed, self._roster = seed, None

    def set_total_steps(self, steps: int) -> None:
        self._current_roster()
        self._total_steps = steps
        for team in self._teams.values():
            team.policy.set_total_steps(steps)

    def set_param_values(self, values: Any) -> None:
        batched(self.policy).set_param_values(values)
        shares = dict.fromkeys(self._teams, values)
        if isinstance(self.policy, PerAgentPolicy):
            shares = self.policy._shares(values)
        for name, team in self._teams.items():
            team.note_update()
            has_copies = name in self._copied or isinstance(team.policy, PolicyGroup)
            if name in shares and has_copies:
                team.policy.set_param_values(shares[name])

    def take(self, changes: Changes, next_seed: Callable[[], int]) -> None:
        """Edit the policies. A team whose policy is replaced hands its episodes to the new one."""
        teams = self._teams
        for team in teams.values():
            team.note_update()
        if not (changes.edits or changes.parameters):
            return
        old = {name: self._policies[name] for name in teams}
        actors = [(name, each) for name, team in teams.items() for each in team.policy.actors()]
        copies = [(old[name], each) for name, each in actors if each is not old[name]]
        widths = {id(each): teams[name].width for name, each in actors if self._may_cut}
        edit_policy(changes, self.policy, copies, widths, next_seed)
        if self._roster is None:
            return
        self._assign_policies(self._roster)
        replaced = [name for name in old if self._policies[name] is not old[name]]
        handovers = {name: teams.pop(name).hand_over() for name in replaced}
        for team in teams.values():
            team.policy.forget()
        for name, own in handovers.items():
            self._seeds[name] = next_seed()
            if own:
                self._team(name).take_over([(each.player.lane, each) for each in own])

    def reset(self, do_resets: np.ndarray | None = None) -> None:
        """New games begin. Agents are left only from games that were dropped."""
        self._current_roster(1 if do_resets is None else len(do_resets))
        for team in self._teams.values():
            team.drop(do_resets)

    def get_actions(
        self, observations: np.ndarray, live: np.ndarray | None = None
    ) -> tuple[np.ndarray, InfoColumns]:
        lanes = range(len(observations)) if live is None else np.flatnonzero(live).tolist()
        moves = self._take_outcomes(observations, lanes)
        turns = self._by_team([(lane, each) for lane in lanes for each in observations[lane].turns])
        for name, own in turns.items():
            self._team(name).act(own, moves)
        return as_column(moves), {}

    def final_info(self, observations: np.ndarray, mask: np.ndarray) -> InfoColumns:
        lanes = np.flatnonzero(mask).tolist()
        moves = self._take_outcomes(observations, lanes)
        if not all(observations[lane].is_over for lane in lanes):
            for team in self._teams.values():
                team.cut(mask, moves)
        return {FINAL: as_column(moves)}

    def get_state(self) -> np.ndarray | None:
        if not self._seen:
            return None
        states = [KnownGame(position, []) for position in self._seen]
        for team in self._teams.values():
            for handover in team.hand_over():
                states[handover.player.lane].episodes.append(handover)
        return as_column(states)

    def set_state(self, state: np.ndarray) -> None:
        roster = self._current_roster(len(state))
        self._seen = [own.position for own in state]
        by_team = collections.defaultdict(list)
        for lane, own in enumerate(state):
            for handover in own.episodes:
                by_team[roster.team_of[handover.player.visit.agent]].append((lane, handover))
        for name, handovers in by_team.items():
            self._team(name).take_over(handovers)

    def _load(self, state: State) -> None:
        self._seen, self._total_steps = state["seen"], state["total_steps"]
        self._seed, self._seeds, self._roster = state["seed"], state["team_seeds"], state["roster"]
        if self._roster is not None:
            self._assign_policies(self._roster)
            for name, own in state["teams"].items():
                self._add_team(name, restore_policy(own["policy"]), self._roster).load(own)

    def _take_outcomes(self, positions: np.ndarray, lanes: Sequence[int]) -> list[Moves]:
        """Tell the teams, once: a position at the end of a batch is also the next one's first."""
        self._current_roster(len(positions))
        moves = [Moves() for _ in positions]
        new = [(lane, positions[lane]) for lane in lanes if positions[lane] is not self._seen[lane]]
        endings = self._by_team([(lane, visit) for lane, own in new for visit in own.endings])
        turns = self._by_team([(lane, visit) for lane, own in new for visit in own.turns])
        for name in endings | turns:
            self._team(name).take_outcomes(endings.get(name, ()), turns.get(name, ()), moves)
        for lane, position in new:
            self._seen[lane] = position
        return moves

    def _by_team(self, visits: list[tuple[int, Visit]]) -> _ByTeam:
        """In the order of the roster, since the policies may draw from one generator."""
        team_of = self._current_roster().team_of
        grouped: _ByTeam = {}
        for each in sorted(visits, key=lambda each: each[1].agent):
            grouped.setdefault(team_of[each[1].agent], []).append(each)
        return grouped

    def _team(self, name: Hashable) -> Team:
        if name not in self._teams:
            roster, policy = self._current_roster(), self._policies[name]
            own = batched(copy_in_worker(policy) if name in self._copied else policy)
            if needs_copies(own, roster.is_turn_based):
                own = copied_for_each_row(own.policy)
            own.seed(self._seeds[name])
            if self._total_steps is not None:
                own.set_total_steps(self._total_steps)
            self._add_team(name, own, roster)
        return self._teams[name]

    def _add_team(self, name: Hashable, policy: BatchedPolicy, roster: Roster) -> Team:
        team = Team(policy, roster.teams[name], roster.specs[name], len(self._seen), self._may_cut)
        return self._teams.setdefault(name, team)

    def _current_roster(self, n_lanes: int | None = None) -> Roster:
        """The roster. If it or the number of lanes is new, the teams start afresh."""
        roster = self._get_roster()
        if roster is not self._roster:
            self._assign_policies(roster)
            self._seed, *seeds = child_seeds(self._seed, len(roster.teams) + 1)
            self._roster, self._seeds, self._teams = roster, dict(zip(roster.teams, seeds)), {}
        if n_lanes is not None and n_lanes != len(self._seen):
            self._seen, self._teams = [None] * n_lanes, {}
        return roster

    def _assign_policies(self, roster: Roster) -> None:
        policies = dict.fromkeys(roster.teams, self.policy)
        if isinstance(self.policy, PerAgentPolicy):
            policies = dict(self.policy.policies)
            if missing := [name for name in roster.teams if name not in policies]:
                raise ValueError(f"PerAgentPolicy has {list(policies)}, but none for {missing}")
        self._policies = policies
        # Teams that share a policy need a copy each, for their own state.
        uses = collections.Counter(map(id, policies.values()))
        self._copied = {name for name in roster.teams if uses[id(policies[name])] > 1}
