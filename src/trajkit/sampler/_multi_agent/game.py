"""A PettingZoo game, turn-based or parallel, as one env whose parts are its agents.

An agent is *visited* in the step that brings its next turn, or its ending. Only then does its
observation change, and only then is it paid, for all that it earned since it last acted.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from trajkit.data import EnvSpec
from trajkit.data._shared import (
    MID,
    TERMINAL,
    TIMEOUT,
    Columns,
    Info,
    bounds_of,
    kind_of,
    map_space,
    same_spaces,
    snapshot_info,
)
from trajkit.spaces import to_akro, to_gymnasium

WAITS, BEGINS, ACTS, ENDS = range(4)
"""An agent's turn: none; the first of an episode; a later one; or its ending."""

Teams: TypeAlias = Mapping[Any, Sequence[Hashable]]
"""The agents of each team, by its name."""
GameObservations: TypeAlias = tuple[np.ndarray, tuple[Columns, ...]]
"""The `[rows, agents]` turns, and each agent's `[rows, ...]` observations."""

_MASK = "action_mask"


class Roster:
    """A game's agents, numbered team by team. An agent in no team is a team of its own.

    Attributes:
        names: Each agent's name.
        teams: The agents' numbers, by team.
        specs: Each team's EnvSpec.
        limit: The most moves in a game, or None. A parallel game's step is one move.
        mask_from_info: Whether observations are joined with the infos' action masks.
    """

    def __init__(self, game: Any, teams: Teams, limit: int | None, mask_from_info: bool) -> None:
        if not hasattr(game, "possible_agents"):
            raise TypeError(f"Expected a PettingZoo env, with possible_agents, but got {game!r}")
        self.limit, self.mask_from_info = limit, mask_from_info
        self.names: list[Hashable] = []
        self.teams: dict[Hashable, range] = {}
        self.specs: dict[Hashable, EnvSpec] = {}
        for team, names in _all_teams(list(game.possible_agents), teams).items():
            self.teams[team] = range(len(self.names), len(self.names) + len(names))
            self.names += names
            self.specs[team], *others = [self._spec_of(game, name) for name in names]
            if not all(same_spaces(self.specs[team], other) for other in others):
                raise ValueError(f"The agents of team {team!r} must all have the same spaces")

    def _spec_of(self, game: Any, name: Hashable) -> EnvSpec:
        seen, actions = game.observation_space(name), game.action_space(name)
        if self.mask_from_info:
            if kind_of(actions) != "discrete":
                raise ValueError(
                    f"mask_from_info needs Discrete actions, but {name!r} has {actions}"
                )
            mask = gymnasium.spaces.Box(0, 1, (int(actions.n),), np.int8)
            seen = gymnasium.spaces.Dict({"observation": to_gymnasium(seen), _MASK: mask})
        return EnvSpec(to_akro(seen), to_akro(actions), self.limit)


class Game(gymnasium.Env):
    """The observation is `(turns, observations)`, each with an item for each agent in the roster.

    So have the action and the reward. The info has `visits`: for each agent 0, or MID, TERMINAL or
    TIMEOUT; and under each visited agent's number, its info. The game always ends by terminating.
    """

    def __init__(self, game: Any, roster: Roster) -> None:
        self._game = game
        self._is_turn_based = hasattr(game, "agent_iter")
        self._roster = roster
        self._numbers = {name: number for number, name in enumerate(roster.names)}
        specs = [roster.specs[team] for team, numbers in roster.teams.items() for _ in numbers]
        spaces = gymnasium.spaces
        self.observation_space = spaces.Tuple(
            [
                spaces.MultiDiscrete([ENDS + 1] * len(specs), np.int8),
                spaces.Tuple([to_gymnasium(spec.observation_space) for spec in specs]),
            ]
        )
        self.action_space = spaces.Tuple([to_gymnasium(spec.action_space) for spec in specs])
        self._blanks = [blank(spec.observation_space) for spec in specs]

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[object, dict[str, object]]:
        game = self._game
        if seed is not None:
            # The first two offsets are those of this env's own spaces.
            for offset, name in enumerate(self._numbers, 3):
                game.action_space(name).seed(seed + (offset << 32))
        result = game.reset(seed=seed)
        self._latest_observations = list(self._blanks)
        self._pending_rewards = np.zeros(len(self._numbers))
        self._observations: dict[Hashable, object] = {}
        self._infos: dict[Hashable, Info] = {}
        self._playing: set[Hashable] = set()  # those that have acted, and have had no ending since
        self._n_moves = 0
        self._begin_tick()
        if self._is_turn_based:
            self._next_turn()
        else:
            self._take_parallel_step(result[0], {}, {}, {}, result[1])
        return (self._turns, tuple(self._latest_observations)), self._info

    def step(self, actions: Sequence[object]) -> tuple[object, Any, bool, bool, dict[str, object]]:
        game, names = self._game, self._roster.names
        moves = {
            names[number]: actions[number] for number in np.flatnonzero(acts(self._turns)).tolist()
        }
        self._playing.update(moves)
        self._begin_tick()
        if self._is_turn_based:
            if moves:
                game.step(*moves.values())
            self._next_turn()
            is_over = not game.agents
        else:
            # Some games keep listing the agents that have ended.
            is_over = self._take_parallel_step(*game.step(moves)).issuperset(game.agents)
        self._n_moves += bool(moves) or not self._is_turn_based
        is_over = is_over or self._n_moves == self._roster.limit
        leaving = self._playing if is_over else self._playing.difference(game.agents)
        for name in sorted(leaving, key=self._number):
            self._cut(name)
        return (
            (self._turns, tuple(self._latest_observations)),
            self._rewards,
            is_over,
            False,
            self._info,
        )

    def _begin_tick(self) -> None:
        self._turns = np.zeros(len(self._numbers), np.int8)
        self._visits = np.zeros(len(self._numbers), np.int8)
        self._rewards = np.zeros(len(self._numbers))
        self._info: dict[Any, object] = {"visits": self._visits}

    def _next_turn(self) -> None:
        """Let the agents whose episodes have ended leave, up to one that has a move to make."""
        game = self._game
        while game.agents:
            name = game.agent_selection
            if self._visits[self._number(name)]:
                return  # it has just left and is back: its ending needs a tick to itself
            observation, reward, terminated, truncated, info = game.last()
            self._store_result(name, observation, reward, info)
            self._visit(name, TERMINAL if terminated else TIMEOUT if truncated else MID)
            if not (terminated or truncated):
                return
            game.step(None)

    def _take_parallel_step(
        self,
        observations: Mapping[Hashable, object],
        rewards: Mapping[Hashable, float],
        terminations: Mapping[Hashable, bool],
        truncations: Mapping[Hashable, bool],
        infos: Mapping[Hashable, Info],
    ) -> set[Hashable]:
        """Take a parallel step's results, and return who ended. Those not shown do not act."""
        ended, present = set(), set(self._game.agents)
        for name in dict.fromkeys([*observations, *rewards, *terminations, *truncations]):
            if name not in self._numbers and name not in present:
                continue  # such as the "common" or "__all__" of some games
            self._store_result(name, observations.get(name), rewards.get(name, 0), infos.get(name))
            if terminations.get(name) or truncations.get(name):
                self._visit(name, TERMINAL if terminations.get(name) else TIMEOUT)
                ended.add(name)
            elif name in observations and name in present:
                self._visit(name, MID)
        return ended

    def _cut(self, name: Hashable) -> None:
        """End the episode of an agent that the game has not given an ending."""
        game, ending = self._game, TIMEOUT
        if self._is_turn_based and name in game.agents and not self._visits[self._numbers[name]]:
            # What `last` would show at its turn.
            self._store_result(
                name, game.observe(name), game._cumulative_rewards[name], game.infos[name]
            )
            ending = TERMINAL if game.terminations[name] else TIMEOUT
        self._visit(name, ending)

    def _store_result(
        self, name: Hashable, observation: object, reward: float | np.ndarray, info: Info | None
    ) -> None:
        """Keep what the game says of an agent, for its next visit."""
        if not isinstance(reward, int | float):
            if np.size(reward) != 1:
                raise ValueError(f"An agent's reward must be one number, but {name!r} got {reward}")
            reward = np.ravel(reward)[0]
        self._pending_rewards[self._number(name)] += reward
        if observation is not None:
            self._observations[name] = snapshot_info(observation)
        if info is not None:
            self._infos[name] = snapshot_info(info)

    def _visit(self, name: Hashable, step_type: int) -> None:
        number = self._numbers[name]
        self._visits[number] = step_type
        if info := self._infos.pop(name, None):
            self._info[number] = info
        if name in self._observations:
            observation = self._observations.pop(name)
            if self._roster.mask_from_info:
                observation = {"observation": observation, _MASK: self._mask(name, info, step_type)}
            self._latest_observations[number] = observation
        self._rewards[number] += self._pending_rewards[number]
        self._pending_rewards[number] = 0
        if step_type == MID:
            self._turns[number] = ACTS if name in self._playing else BEGINS
        elif name in self._playing:
            self._turns[number] = ENDS
            self._playing.remove(name)

    def _mask(self, name: Hashable, info: Info | None, step_type: int) -> np.ndarray:
        if info and info.get(_MASK) is not None:
            return np.asarray(info[_MASK]).astype(bool).astype(np.int8)
        if step_type == MID:
            raise ValueError(
                f"mask_from_info needs {_MASK!r} in the info at each turn, but that of {name!r} "
                f"has {list(info or ())}"
            )
        return np.ones_like(self._blanks[self._numbers[name]][_MASK])

    def _number(self, name: Hashable) -> int:
        if name not in self._numbers:
            raise ValueError(f"The agent {name!r} is not in the env's possible_agents")
        return self._numbers[name]


def acts(turns: np.ndarray) -> np.ndarray:
    """bool: where a move is due."""
    return (turns == BEGINS) | (turns == ACTS)


def blank(space: Any) -> Any:
    """A sample that stands in for an agent that has none."""

    def leaf(own: Any) -> Any:
        if kind_of(own) == "other":
            return own.sample()
        return np.clip(np.zeros(own.shape), *bounds_of(own)).astype(own.dtype)  # type: ignore[misc]

    return map_space(leaf, space)


def _all_teams(agents: list[Hashable], teams: Teams) -> dict[Hashable, list[Hashable]]:
    listed = [name for names in teams.values() for name in names]
    alone = [name for name in agents if name not in listed]
    if (
        len(set(listed)) < len(listed)
        or not set(agents).issuperset(listed)
        or not all(teams.values())
        or not teams.keys().isdisjoint(alone)
    ):
        raise ValueError(
            f"teams must map names of their own to lists of the agents {agents}, each in at most "
            f"one, but got {dict(teams)}"
        )
    return {team: list(names) for team, names in teams.items()} | {name: [name] for name in alone}
