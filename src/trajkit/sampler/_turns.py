"""The agents' policies as one policy for a Game."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from trajkit.data import _columns as columns
from trajkit.data._columns import Columns
from trajkit.envs._game import BEGINS, Game, blank
from trajkit.policies._batched import BatchedPolicy, batched, child_seeds, copy_policy
from trajkit.policies._per_agent import PerAgentPolicy


class TurnTaker:
    """Asks each team's policy for the moves of its agents. Infos are under the agents' numbers.

    Args:
        policy: A PerAgentPolicy, or one policy that every team gets a copy of.
        get_game: Gives a Game like those in the lanes.
    """

    _takes_live = True

    def __init__(self, policy: Any, get_game: Callable[[], Game]) -> None:
        self._policy = policy
        self._get_game = get_game
        self._game: Game | None = None
        self._teams: dict[Any, _Team] = {}
        self._seed = 0

    def seed(self, seed: int) -> None:
        self._seed, self._game = seed, None

    def set_total_steps(self, steps: int) -> None:
        for team in self._current_teams().values():
            team.policy.set_total_steps(steps)

    def set_param_values(self, values: Any) -> None:
        batched(self._policy).set_param_values(values)
        for name, team in self._teams.items():
            if team.is_copy:
                own = values.get(name) if isinstance(self._policy, PerAgentPolicy) else values
                if own is not None:
                    team.policy.set_param_values(own)

    def get_actions(self, observations: Columns, live: np.ndarray | None = None) -> tuple[Any, Any]:
        turns, seen = observations
        turns = turns if live is None else turns * live[:, None]
        actions: list[Columns] = []
        infos: dict[int, Any] = {}
        for team in self._current_teams().values():
            own_actions, own_infos = team.act(turns, seen)
            actions += team.by_agent(own_actions).values()
            infos.update(team.by_agent(own_infos) if own_infos else {})
        return tuple(actions), infos

    def observe(self, actions: Columns, rewards: np.ndarray) -> None:
        for team in self._teams.values():
            team.earned += rewards[:, team.numbers].T.ravel()

    def final_info(self, observations: Columns, mask: np.ndarray) -> dict[int, Any]:
        infos: dict[int, Any] = {}
        for team in self._teams.values():
            if own := team.finish(observations[1], mask):
                infos.update(team.by_agent(own))
        return infos

    def _current_teams(self) -> dict[Any, "_Team"]:
        game = self._get_game()
        if game is not self._game:
            self._game, self._teams = game, self._form_teams(game)
            self._seed += 1
        return self._teams

    def _form_teams(self, game: Game) -> dict[Any, "_Team"]:
        policies: Mapping[Any, Any] = dict.fromkeys(game.teams, self._policy)
        if isinstance(self._policy, PerAgentPolicy):
            policies = self._policy.policies
            if missing := [name for name in game.teams if name not in policies]:
                raise ValueError(f"PerAgentPolicy has {list(policies)}, but none for {missing}")
        teams = {}
        for name, seed in zip(game.teams, child_seeds(self._seed, len(game.teams))):
            # Each needs its own, for its own state.
            is_copy = sum(other is policies[name] for other in policies.values()) > 1
            policy = batched(copy_policy(policies[name]) if is_copy else policies[name])
            policy.seed(seed)
            teams[name] = _Team(policy, is_copy, game.teams[name], game.specs[name].action_space)
        return teams


class _Team:
    """One policy, and a row for each of its agents in each lane: agent by agent, then by lane."""

    def __init__(
        self, policy: BatchedPolicy, is_copy: bool, numbers: list[int], action_space: Any
    ) -> None:
        self.policy = policy
        self.is_copy = is_copy
        self.numbers = numbers
        self.earned = np.zeros(0)
        self._blank = columns.map_leaves(lambda leaf: np.asarray(leaf)[None], blank(action_space))

    def act(self, turns: np.ndarray, seen: tuple[Columns, ...]) -> tuple[Columns, dict[Any, Any]]:
        turns = turns[:, self.numbers].T.ravel()
        if len(self.earned) != len(turns):
            self.earned = np.zeros(len(turns))
            self._has_acted = np.zeros(len(turns), bool)
            self._actions = columns.take(self._blank, np.zeros(len(turns), int))
            self.policy.reset(~self._has_acted)
        acting, beginning = turns > 0, turns == BEGINS
        if not acting.any():
            return self._actions, {}
        if beginning.any():
            self.policy.reset(beginning)
        self._report(acting & ~beginning)
        with self._only(acting):
            actions, infos = self.policy.get_actions(self._shown(seen, acting), acting)
        if columns.describe(actions) != columns.describe(self._blank) or columns.n_rows(
            actions
        ) != len(turns):
            raise ValueError(
                f"actions must conform to action_space: expected {len(turns)} rows of "
                f"{columns.describe(self._blank)}, but got {columns.map_leaves(np.shape, actions)}"
            )
        self._actions = _merged(acting, actions, self._actions)
        self._has_acted |= acting
        self.earned[acting] = 0
        return self._actions, infos

    def finish(self, seen: tuple[Columns, ...], lanes: np.ndarray) -> dict[Any, Any]:
        """The policy's `final_info`, as the games in `lanes` end."""
        ending = self._has_acted & np.tile(lanes, len(self.numbers))
        self._has_acted &= ~ending
        if not ending.any():
            return {}
        self._report(ending)
        if not self.policy.has("final_info"):
            return {}
        return self.policy.final_info(self._shown(seen, ending), ending)

    def by_agent(self, rows: Columns) -> dict[int, Columns]:
        width = len(self.earned) // len(self.numbers)
        return {
            number: columns.take(rows, slice(index * width, (index + 1) * width))
            for index, number in enumerate(self.numbers)
        }

    def _shown(self, seen: tuple[Columns, ...], wanted: np.ndarray) -> Columns:
        """The observations. Other rows repeat a wanted one, as their own may allow no action."""
        joined = columns.concatenate([seen[number] for number in self.numbers])
        return columns.take(joined, np.where(wanted, np.arange(len(wanted)), wanted.argmax()))

    def _report(self, rows: np.ndarray) -> None:
        """Tell the policy what came of the last actions in `rows`."""
        if self.policy.has("observe") and rows.any():
            with self._only(rows):
                self.policy.observe(columns.snapshot(self._actions), self.earned * rows)

    @contextlib.contextmanager
    def _only(self, rows: np.ndarray) -> Iterator[None]:
        """Undo what happens to the policy's state in the other rows."""
        before = None if rows.all() else self.policy.get_state()
        before = None if before is None else columns.snapshot(before)
        yield
        if before is not None:
            self.policy.set_state(_merged(rows, self.policy.get_state(), before))


def _merged(rows: np.ndarray, new: Columns, old: Columns) -> Columns:
    """A copy of `new`, with `old` outside `rows`. Parts that are only in `new` stay as they are."""
    if isinstance(new, dict):
        return {key: _merged(rows, new[key], old[key]) if key in old else new[key] for key in new}
    if isinstance(new, tuple):
        return tuple([_merged(rows, *pair) for pair in zip(new, old)])
    merged = columns.snapshot(new)
    merged[~rows] = old[~rows]
    return merged
